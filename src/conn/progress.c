/* The event loop's turn with a connection, and its ticks, which fail those that have stalled.
 *
 * A stall timer runs for as long as the same frame or handshake is the oldest unanswered one of its
 * kind, whether or not its request still runs. A slow link therefore passes, and a dead stream
 * beside live ones does not. */
#include "conn/internal.h"

#include "conn/metrics.h"

#include <inttypes.h>

#define SILENT_NS (500 * MILLISECOND)
#define RMA_HANDSHAKE_NS SECOND /* for which requests that could be staged wait */

bool conn_progress(struct task *task)
{
    struct conn *conn = CONTAINER_OF(task, struct conn, task);
    if (conn_has_failed(conn)) {
        if (!conn->inbound && conn_fall_back(conn))
            return true;
        bool is_drained = conn->inbound ? target_close(conn) : initiator_close(conn);
        if (is_drained)
            conn_free(conn);
        return is_drained;
    }
    bool worked = conn_has_batches(conn) && staging_progress(conn);
    if (!conn_has_failed(conn))
        worked |= conn->inbound ? target_progress(conn) : initiator_progress(conn);
    if (conn_has_failed(conn))
        return true;
    if (!conn_has_batches(conn) && !conn->arriving.frames &&
        (conn->inbound ? target_is_idle(conn) : initiator_is_idle(conn)))
        list_remove(&task->node);
    return worked;
}

bool conns_linger(struct worker *worker, struct conn_query query)
{
    (void)query;
    conns_recall_leases(worker, true);
    LIST_FOR_EACH (node, &worker->conns) {
        const struct conn *conn = CONN_OF(node);
        if (conn->inbound ? initiator_holds_leases(conn)
                          : conn_is_retired(conn) &&
                                (conn_had_handshake(conn) || retransmit_oldest_ns(conn) != NEVER))
            return true;
    }
    return false;
}

void conns_close_all(struct worker *worker)
{
    worker->is_closing = true;
    LIST_FOR_EACH (node, &worker->conns)
        conn_fail(CONN_OF(node), KVF_ERR_CLOSED, "the agent was closed");
}

static const char *const wait_names[WAIT_KINDS] = {
    [WAIT_HANDSHAKE] = " while connecting",
    [WAIT_FRAME] = " on the oldest frame",
    [WAIT_BATCH] = " on a put, a get or a GPU's copy",
    [WAIT_FENCE] = " on a fence",
    [WAIT_CREDIT] = " on a notification",
    [WAIT_ROOM_FOR_NOTIF] = " on a notification",
    [WAIT_NOTIF_ACK] = " on a notification",
    [WAIT_ANY_PROGRESS] = "",
};

static uint64_t oldest_tag(const struct window *window)
{
    uint64_t oldest = 0;
    for (size_t i = 0; window->used && i < window->capacity; i++) {
        uint64_t tag = window->frames[i].tag;
        if (tag && (!oldest || tag < oldest))
            oldest = tag;
    }
    return oldest;
}

/* Changes whenever the oldest request that has batches out posts one, or sees one end. */
static uint64_t oldest_batches(const struct initiator *out)
{
    LIST_FOR_EACH (node, &out->requests) {
        const struct request *request = CONTAINER_OF(node, struct request, node);
        const struct request *mover =
            request->child && request->child->is_running ? request->child : request;
        if (mover->batches_out)
            return mix_u64(mix_u64(request->serial) + mover->operations) + mover->batches_out;
    }
    return 0;
}

static void find_oldest_ids(struct conn *conn, uint64_t oldest_ids[WAIT_KINDS])
{
    const struct initiator *out = &conn->out;
    const struct notif_sender *notifs = &out->notifs;
    oldest_ids[WAIT_HANDSHAKE] = conn->state == CONN_CONNECTING || conn->state == CONN_HANDSHAKE;
    if (!conn_is_established(conn) || conn->inbound || !conn->port)
        return;
    oldest_ids[WAIT_FRAME] = out->got_goodbye ? 0 : oldest_tag(&out->window);
    oldest_ids[WAIT_BATCH] = oldest_batches(out);
    oldest_ids[WAIT_FENCE] = fence_is_out(conn) ? out->fence.sent : 0;
    oldest_ids[WAIT_CREDIT] = notifs->credit.is_requested ? notifs->credit.requests : 0;
    oldest_ids[WAIT_ROOM_FOR_NOTIF] = notifs->is_blocked ? notifs->frames_sent + 1 : 0;
    if (notifs_are_resuming(conn))
        oldest_ids[WAIT_NOTIF_ACK] = notifs->resume.buffer.session_id;
    else if (notifs->buffer.confirmed < notifs->buffer.sent)
        oldest_ids[WAIT_NOTIF_ACK] = notifs->buffer.confirmed + 1;
    /* For a peer that answers everything, and yet lets nothing through. */
    if (!initiator_is_idle(conn))
        oldest_ids[WAIT_ANY_PROGRESS] =
            max_u64(conn->stall.waits[WAIT_ANY_PROGRESS].oldest_id + conn->stall.advanced, 1);
    conn->stall.advanced = false;
}

void conn_tick(struct timer *timer)
{
    struct conn *conn = CONTAINER_OF(timer, struct conn, tick);
    struct stall_timers *stall = &conn->stall;
    uint64_t timeout_ns = conn->inbound ? conn->agent->handshake_ns : conn->agent->stall_ns;
    /* A long gap means that this process was not running, which is no fault of the peer's. */
    uint64_t elapsed_ns =
        min_u64(conn->worker->now_ns - stall->tick_ns, conn->agent->handshake_ns / 4);
    stall->tick_ns = conn->worker->now_ns;
    stats_tick(conn); /* before this tick sends anything */
    if (conn->inbound && conn_is_established(conn))
        session_acknowledge(conn);
    if (!conn->inbound) {
        optional_restart_idle_timer(conn);
        metrics_send_totals(conn);
    }

    uint64_t oldest_ids[WAIT_KINDS] = {0};
    uint64_t longest_ns = 0;
    find_oldest_ids(conn, oldest_ids);
    for (enum wait_kind kind = WAIT_HANDSHAKE; kind < WAIT_KINDS; kind++) {
        bool is_same = oldest_ids[kind] && stall->waits[kind].oldest_id == oldest_ids[kind];
        stall->waits[kind].waited_ns = is_same ? stall->waits[kind].waited_ns + elapsed_ns : 0;
        stall->waits[kind].oldest_id = oldest_ids[kind];
        if (!oldest_ids[kind])
            continue;
        longest_ns = max_u64(longest_ns, stall->waits[kind].waited_ns);
        conn_activate(conn); /* a fence may be due to another worker's connection */
        conn_request_tick(conn);
        if (timeout_ns && stall->waits[kind].waited_ns >= timeout_ns)
            conn_fail(conn, KVF_ERR_STALLED,
                      "no progress for %" PRIu64 " ms (KVFERRY_STALL_TIMEOUT_MS)%s",
                      timeout_ns / MILLISECOND, wait_names[kind]);
    }
    if (longest_ns >= OVERDUE_NS && !conn->inbound && conn->channel && !conn_has_failed(conn) &&
        conn->port->transport.overdue)
        conn->port->transport.overdue(conn->channel);
    if (stall->waits[WAIT_ANY_PROGRESS].waited_ns >= SILENT_NS)
        fence_bypass(conn);
    if (stall->waits[WAIT_HANDSHAKE].waited_ns >= RMA_HANDSHAKE_NS && !conn->inbound &&
        conn->out.candidates.role == ROLE_RMA)
        conn_return_requests(conn, "its handshake takes over a second");
}
