/* The initiator's side of a link: its start and end, fences, and what to send next. */
#include "relay/gpu.h"

#include <stdio.h>

void initiator_begin(kvf_link *link)
{
    struct initiator *out = &link->out;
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
    char reason[ERROR_TEXT_BYTES];
    int length = (int)min_u64(body->left, 200);
    snprintf(reason, sizeof reason, "the peer says: %.*s", length,
             (const char *)read_raw(body, body->left));
    outbox_confirm(link, goodbye->value);
    link->out.is_final |= (goodbye->flags & FLAG_FINAL) != 0;
    if (!(goodbye->flags & FLAG_HARDWARE) || !link->out.direct) {
        kvf_link_break(link, status, "%s", reason);
        return;
    }
    /* The target takes our closing as proof that no put is still on its way. */
    link->out.dismissed = true;
    atomic_store(&link->out.peer->broken, true);
    link_retire(link, status, reason);
    notes_drop(link, reason);
    outbox_close(link, reason);
}

void initiator_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct initiator *out = &link->out;
    out->may_fall_back = false; /* it has been reached, and another route would answer the same */
    if (header->kind == MESSAGE_GOODBYE) {
        receive_goodbye(link, header, body);
    } else if (link->state == LINK_GREETED) {
        greeting_take_answer(link, header);
    } else if (header->kind == MESSAGE_ALLOW && out->allowance.is_asking) {
        allowance_take_answer(link, header);
    } else if (header->kind == MESSAGE_TALLY) {
        outbox_take_tally(link, header);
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
    if (!list_is_empty(&out->jobs) || !list_is_empty(&out->notes) || outbox_is_resuming(link) ||
        loans_are_recalled(link))
        return true;
    return out->welcomed && !out->dismissed && (out->fence_out || wants_fence(link));
}

bool initiator_is_idle(const kvf_link *link)
{
    return !link_owes_greeting(link) && !link->out.retired && !has_work(link);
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
        return greeting_progress(link);

    bool worked = direct_reap(link);
    worked |= send_fence(link);
    worked |= notes_progress(link);
    worked |= direct_post_next(link);
    worked |= loans_progress(link);
    worked |= copies_progress(link);
    worked |= packed_progress(link);
    return worked;
}
