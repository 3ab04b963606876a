/* The initiator's side of a link: its start and end, and what to send next. */
#include "relay/gpu.h"

#include "sys/clock.h"

#include <stdio.h>

void initiator_begin(kvf_link *link)
{
    struct initiator *out = &link->out;
    link->state = LINK_READY;
    out->welcomed = true;
    fence_confirm_epoch(link);
    if (outbox_oldest_ns(link) == NEVER)
        retry_reset(link);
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
    if (link->out.dismissed)
        return;
    outbox_confirm(link, goodbye->value);
    link->out.fence.is_needless = goodbye->flags & FLAG_CANCELS;
    link->out.is_final |= (goodbye->flags & FLAG_FINAL) != 0;
    if (!(goodbye->flags & FLAG_HARDWARE) || !link->out.direct) {
        kvf_link_break(link, status, "%s", reason);
        return;
    }
    /* The target takes our closing as proof that no put is still on its way. */
    link->out.dismissed = true;
    link_hand_over(link, status, reason);
}

void initiator_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct initiator *out = &link->out;
    out->may_fall_back = false; /* it has been reached, and another route would answer the same */
    if (header->kind == MESSAGE_GOODBYE) {
        if (header->flags & FLAG_ALIVE)
            greeting_mark_answered(link);
        receive_goodbye(link, header, body);
    } else if (header->kind == MESSAGE_PROBE) {
        probe_take(link, header); /* it may overtake WELCOME */
    } else if (link->state == LINK_GREETED) {
        greeting_take_answer(link, header);
    } else if (header->kind == MESSAGE_ALLOW && out->allowance.is_asking) {
        allowance_take_answer(link, header);
    } else if (header->kind == MESSAGE_TALLY) {
        outbox_take_tally(link, header);
    } else if (header->kind == MESSAGE_FENCED && fence_is_out(link)) {
        fence_take_answer(link, header);
    } else if (header->kind == MESSAGE_GRANT || header->kind == MESSAGE_RECALL) {
        loans_receive(link, header, body);
    } else {
        packed_receive(link, header, body);
    }
    link_activate(link);
}

static bool has_work(const kvf_link *link)
{
    const struct initiator *out = &link->out;
    if (!list_is_empty(&out->jobs) || !list_is_empty(&out->notes) || outbox_is_resuming(link) ||
        loans_are_recalled(link))
        return true;
    if (!out->welcomed)
        return out->retry.attempts && fence_wants_connection(link);
    return !out->dismissed && (fence_is_out(link) || fence_is_due(link) || out->owes_alive);
}

bool initiator_is_idle(const kvf_link *link)
{
    return link->state != LINK_BACKOFF && !link_owes_greeting(link) && !link->out.retired &&
           !has_work(link);
}

bool initiator_progress(kvf_link *link)
{
    if ((link->out.retired || link->state == LINK_BACKOFF) && !has_work(link)) {
        kvf_link_break(link, KVF_ERR_CLOSED, "the connection is no longer needed");
        link_retire(link, link->failure, link->error); /* or it would fail the next request */
        return true;
    }
    if (link->state == LINK_BACKOFF)
        return backoff_progress(link);
    if (!link->port)
        return self_progress(link);
    if (link->state != LINK_READY)
        return greeting_progress(link);

    bool worked = direct_reap(link);
    worked |= probe_answer(link);
    worked |= fence_send(link);
    worked |= notes_progress(link);
    worked |= direct_post_next(link);
    worked |= loans_progress(link);
    worked |= copies_progress(link);
    if (!packed_progress(link))
        return worked;
    /* A WRITE's notification leaves right behind its last frame. */
    if (link_is_ready(link) && !list_is_empty(&link->out.notes))
        notes_progress(link);
    return true;
}
