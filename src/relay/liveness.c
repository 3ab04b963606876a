/* Breaking the links that have stalled.
 *
 * A timer runs for as long as the same frame or handshake is the oldest unanswered one of its kind,
 * whether or not its request still runs. A slow link therefore passes, and a dead stream beside
 * live ones does not. */
#include "relay/link.h"

#include "sys/clock.h"

#include <inttypes.h>

#define SILENT_NS (500 * MILLISECOND)

static const char *const wait_names[WAIT_KINDS] = {
    [WAIT_HANDSHAKE] = " while connecting",
    [WAIT_FRAME] = " on the oldest frame",
    [WAIT_HARDWARE] = " on a put, a get or a GPU's copy",
    [WAIT_FENCE] = " on a fence",
    [WAIT_ALLOWANCE] = " on a notification",
    [WAIT_ROOM_FOR_NOTE] = " on a notification",
    [WAIT_TALLY] = " on a notification",
    [WAIT_ANY_PROGRESS] = "",
};

static uint64_t oldest_tag(const struct initiator *out)
{
    uint64_t oldest = 0;
    for (size_t i = 0; out->flights_out && i < KVF_MAX_WINDOW; i++) {
        uint64_t tag = out->flights[i].tag;
        if (tag && (!oldest || tag < oldest))
            oldest = tag;
    }
    return oldest;
}

/* Changes whenever the oldest job that has batches out posts one, or sees one end. */
static uint64_t oldest_batches(const struct initiator *out)
{
    LIST_FOR_EACH (node, &out->jobs) {
        const struct job *job = CONTAINER_OF(node, struct job, node);
        if (job->batches_out)
            return mix_u64(mix_u64(job->serial) + job->operations) + job->batches_out;
    }
    return 0;
}

static void find_subjects(kvf_link *link, uint64_t subjects[WAIT_KINDS])
{
    const struct initiator *out = &link->out;
    if (link->state == LINK_BROKEN || link->state == LINK_BACKOFF)
        return;
    subjects[WAIT_HANDSHAKE] = !link_is_ready(link);
    if (!link_is_ready(link) || link->inbound || !link->port)
        return;
    subjects[WAIT_FRAME] = out->dismissed ? 0 : oldest_tag(out);
    subjects[WAIT_HARDWARE] = oldest_batches(out);
    subjects[WAIT_FENCE] = fence_is_out(link) ? out->fence.sent : 0;
    subjects[WAIT_ALLOWANCE] = out->allowance.is_asking ? out->allowance.asks : 0;
    subjects[WAIT_ROOM_FOR_NOTE] = out->note_is_blocked ? out->note_frames_sent + 1 : 0;
    if (outbox_is_resuming(link))
        subjects[WAIT_TALLY] = out->inheritance.outbox.ticket;
    else if (out->outbox.confirmed < out->outbox.sent)
        subjects[WAIT_TALLY] = out->outbox.confirmed + 1;
    /* For a peer that answers everything, and yet lets nothing through. */
    if (!initiator_is_idle(link))
        subjects[WAIT_ANY_PROGRESS] =
            max_u64(link->waits[WAIT_ANY_PROGRESS].subject + link->advanced, 1);
    link->advanced = false;
}

static void check_link(kvf_link *link, uint64_t elapsed_ns)
{
    const struct relay_agent *agent = link->relay->agent;
    uint64_t timeout_ns = link->inbound ? agent->greeting_ns : agent->stall_ns;
    uint64_t subjects[WAIT_KINDS] = {0};
    find_subjects(link, subjects);
    for (enum wait_kind kind = WAIT_HANDSHAKE; kind < WAIT_KINDS; kind++) {
        struct wait *wait = &link->waits[kind];
        bool is_same = wait->subject && wait->subject == subjects[kind];
        wait->waited_ns = is_same ? wait->waited_ns + elapsed_ns : 0;
        wait->subject = subjects[kind];
        if (!wait->subject)
            continue;
        link_activate(link); /* a fence may be due to another worker's link */
        link->relay->tick_wanted = true;
        if (timeout_ns && wait->waited_ns >= timeout_ns)
            kvf_link_break(link, KVF_ERR_STALLED,
                           "no progress for %" PRIu64 " ms (KVFERRY_STALL_TIMEOUT_MS)%s",
                           timeout_ns / MILLISECOND, wait_names[kind]);
    }
    if (link->waits[WAIT_ANY_PROGRESS].waited_ns >= SILENT_NS)
        fence_go_round(link);
}

void relay_tick(struct relay *relay)
{
    /* A long gap means that this process was not running, which is no fault of the peer's. */
    uint64_t elapsed = min_u64(relay->now_ns - relay->last_tick_ns, relay->agent->greeting_ns / 4);
    relay->last_tick_ns = relay->now_ns;

    LIST_FOR_EACH (node, &relay->links) {
        kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (link->inbound && link_is_ready(link))
            tally_report(link);
        check_link(link, elapsed);
    }
}
