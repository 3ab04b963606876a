/* The initiator's side of a link: the greeting, fences, and what to send next. */
#include "relay/gpu.h"

static bool send_hello(kvf_link *link)
{
    const struct relay_agent *agent = link->relay->agent;
    struct header hello = {.kind = MESSAGE_HELLO,
                           .code = RELAY_VERSION,
                           .count = link->payload_bytes,
                           .tag = agent->instance,
                           .epoch = atomic_load(&link->out.peer->epoch),
                           .value = link->out.peer->instance};
    if (!link_send_message(link, &hello, agent->name, strlen(agent->name)))
        return false;
    link->out.announced_epoch = hello.epoch;
    if (link->state == LINK_GREETING)
        link->state = LINK_GREETED;
    return true;
}

static void receive_welcome(kvf_link *link, const struct header *welcome)
{
    struct initiator *out = &link->out;
    if (welcome->code != RELAY_VERSION || welcome->count < KVF_MIN_PAYLOAD ||
        welcome->count > link->payload_bytes) {
        link_malformed(link, "its version or frame size is not one that we offered");
        return;
    }
    if (link->direct_threshold != UINT64_MAX && direct_open(link) != KVF_OK) {
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "%s", kvf_last_error());
        return;
    }
    link->payload_bytes = welcome->count;
    link->state = LINK_READY;
    out->welcomed = true;
    raise_to(&out->peer->fenced_epoch, out->announced_epoch);
    atomic_store(&out->peer->broken, false);
    if (out->fell_back && !atomic_exchange(&link->relay->agent->warned_of_fallback, true))
        kvf_log(KVF_LOG_WARN,
                "peer '%s' is on this host, but takes the slower network route: %s. Put both in "
                "one network namespace, or set KVFERRY_SAME_HOST=0 to accept this",
                out->peer->name, out->reason);
    LIST_FOR_EACH (node, &out->jobs)
        job_divide(CONTAINER_OF(node, struct job, node));
}

static void receive_goodbye(kvf_link *link, const struct header *goodbye, struct reader *body)
{
    kvf_status status = -(kvf_status)goodbye->code;
    if (status != KVF_ERR_MISMATCH && status != KVF_ERR_LIMIT)
        status = KVF_ERR_DISCONNECTED;
    kvf_link_break(link, status, "the peer says: %.*s", (int)min_u64(body->left, 200),
                   (const char *)body->data);
}

void initiator_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct initiator *out = &link->out;
    if (header->kind == MESSAGE_GOODBYE) {
        receive_goodbye(link, header, body);
    } else if (header->kind == MESSAGE_WELCOME && link->state == LINK_GREETED) {
        link->advanced = true;
        receive_welcome(link, header);
    } else if (header->kind == MESSAGE_FENCED && out->fence_out) {
        link->advanced = true;
        out->fence_out = false;
        raise_to(&out->peer->fenced_epoch, out->announced_epoch);
    } else if (header->kind == MESSAGE_GRANT || header->kind == MESSAGE_RECALL) {
        loans_receive(link, header, body);
    } else {
        packed_receive(link, header, body);
    }
    link_activate(link);
}

/* FENCE is ordered, so its answer also proves that all earlier notifications have arrived. */
static bool wants_fence(const kvf_link *link)
{
    const struct initiator *out = &link->out;
    if (out->retired && out->notes_unconfirmed && list_is_empty(&out->notes))
        return true;
    return atomic_load(&out->peer->fenced_epoch) < atomic_load(&out->peer->epoch);
}

static bool send_fence(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (out->fence_out || !wants_fence(link))
        return false;
    struct header fence = {.kind = MESSAGE_FENCE, .epoch = atomic_load(&out->peer->epoch)};
    if (!link_send_message(link, &fence, NULL, 0))
        return false;
    out->announced_epoch = fence.epoch;
    out->fence_out = true;
    out->notes_unconfirmed = false;
    return true;
}

static bool has_work(const kvf_link *link)
{
    const struct initiator *out = &link->out;
    if (!list_is_empty(&out->jobs) || !list_is_empty(&out->notes) || loans_are_recalled(link))
        return true;
    return out->welcomed && (out->fence_out || wants_fence(link));
}

bool initiator_is_idle(const kvf_link *link)
{
    return link->state != LINK_GREETING && !link->out.retired && !has_work(link);
}

bool initiator_progress(kvf_link *link)
{
    if (link->out.retired && !has_work(link)) {
        kvf_link_break(link, KVF_ERR_CLOSED, "the peer was removed");
        return true;
    }
    if (!link->port)
        return self_progress(link);
    if (link->state != LINK_READY)
        return link->state == LINK_GREETING && send_hello(link);

    bool worked = direct_reap(link);
    worked |= send_fence(link);
    worked |= notes_progress(link);
    worked |= direct_post_next(link);
    worked |= loans_progress(link);
    worked |= copies_progress(link);
    worked |= packed_progress(link);
    return worked;
}
