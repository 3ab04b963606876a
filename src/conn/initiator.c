/* The initiator's side of a connection: what it sends next, the answers that all protocols share,
 * and its teardown. */
#include "conn/internal.h"

#include "conn/metrics.h"

#include <stdio.h>

static void take_goodbye(struct conn *conn, const struct header *goodbye, struct reader *body)
{
    kvf_status status = -(kvf_status)goodbye->code;
    if (status != KVF_ERR_MISMATCH && status != KVF_ERR_LIMIT)
        status = KVF_ERR_DISCONNECTED;
    char why[ERROR_TEXT_BYTES];
    int length = (int)min_u64(body->left, 200);
    snprintf(why, sizeof why, "the peer says: %.*s", length,
             (const char *)read_raw(body, body->left));
    if (goodbye->flags & FLAG_ALIVE)
        handshake_mark_answered(conn);
    if (conn->out.got_goodbye)
        return;
    retransmit_confirm(conn, goodbye->value);
    conn->out.fence.target_has_quiesced = goodbye->flags & FLAG_CANCELS;
    conn->out.notifs.is_final |= (goodbye->flags & FLAG_FINAL) != 0;
    if (!(goodbye->flags & FLAG_RMA) || !conn_has_rma(conn) || !conn_is_established(conn)) {
        conn_fail(conn, status, "%s", why);
        return;
    }
    /* The target takes our closing as proof that no put is still on its way. */
    conn->out.got_goodbye = true;
    conn_hand_over(conn, status, why);
}

static void take_probe(struct conn *conn, const struct header *probe, struct reader *body)
{
    (void)body;
    conn->out.generation = max_u64(conn->out.generation, probe->value);
    conn->out.owes_alive = true;
}

static void take_fenced(struct conn *conn, const struct header *fenced, struct reader *body)
{
    (void)body;
    if (!fence_is_out(conn)) {
        conn_malformed(conn, "a message answers nothing that was sent");
        return;
    }
    conn->stall.advanced = true;
    conn->out.fence.answered++;
    fence_confirm_epoch(conn);
    retransmit_confirm(conn, fenced->value);
}

static void take_ack(struct conn *conn, const struct header *ack, struct reader *body)
{
    (void)body;
    struct slot slot;
    if (!window_release(conn, ack, &slot))
        return;
    conn->out.notifs.buffer.notif_parity ^= (uint64_t)!slot.bytes << slot_of_tag(ack->tag);
    if (!slot.request)
        return;
    /* A notification's ACK stands for those of the data, and the target may be gone before long. */
    if (!slot.bytes)
        window_detach(slot.request);
    request_update(slot.request);
}

/* A frame that a fence has overtaken, or that named a stale key, is sent again, with whatever
 * followed it. That counts as no progress. */
static void take_reject(struct conn *conn, const struct header *reject, struct reader *body)
{
    (void)body;
    struct initiator *out = &conn->out;
    struct slot slot;
    if (!window_release(conn, reject, &slot) || !slot.request)
        return;
    if (reject->code == REJECT_UNKNOWN_KEY) {
        conn->stall.advanced |= region_map_hide(out->peer->regions, reject->value);
    } else if (reject->code == REJECT_FENCED) {
        /* The epoch may be that of a connection from before the peer was removed and added again.
         */
        raise_to(&out->peer->epoch, min_u64(reject->epoch, atomic_load(&conn->agent->last_epoch)));
        out->generation = max_u64(out->generation, reject->value);
    } else {
        request_set_error(slot.request, KVF_ERR_INVALID, "the peer refused a block that %s",
                          reject->code == REJECT_READ_ONLY ? "is read-only" : "is out of range");
    }
    if (slot.bytes)
        request_rewind(slot.request, slot.start);
    else
        slot.request->notif_is_sent = false;
    request_update(slot.request);
}

message_handler *const initiator_handlers[MESSAGE_KINDS] = {
    [MESSAGE_ACK] = take_ack,
    [MESSAGE_REJECT] = take_reject,
    [MESSAGE_FENCED] = take_fenced,
    [MESSAGE_GOODBYE] = take_goodbye,
    [MESSAGE_GRANT] = held_leases_receive,
    [MESSAGE_RECALL] = held_leases_receive,
    [MESSAGE_MAPPED] = leases_take_mapped,
    [MESSAGE_RETURNED] = leases_receive,
    [MESSAGE_CREDIT] = credit_take_grant,
    [MESSAGE_NOTIF_ACK] = retransmit_take_ack,
    [MESSAGE_PROBE] = take_probe,
    [MESSAGE_STATS] = stats_take_figures,
};

static bool has_work(const struct conn *conn)
{
    const struct initiator *out = &conn->out;
    if (!list_is_empty(&out->requests) || !list_is_empty(&out->notifs.queue) ||
        notifs_are_resuming(conn) || leases_have_work(conn) || out->rma_ops)
        return true;
    if (!conn_had_handshake(conn))
        return out->retry.attempts && fence_wants_connection(conn);
    return !out->got_goodbye && (fence_is_out(conn) || fence_is_due(conn) || out->owes_alive);
}

bool initiator_is_idle(const struct conn *conn)
{
    enum handshake_step step = conn->handshake.step;
    bool must_send =
        conn->state == CONN_HANDSHAKE && (step == HANDSHAKE_HELLO || step == HANDSHAKE_PROOF);
    return conn->state != CONN_BACKOFF && !must_send && !conn_is_retired(conn) && !has_work(conn) &&
           !conn_has_busy_protocol(conn);
}

static bool answer_probe(struct conn *conn)
{
    struct initiator *out = &conn->out;
    if (!out->owes_alive ||
        !conn_send_message(conn, &(struct header){.kind = MESSAGE_ALIVE, .value = out->generation},
                           NULL, 0))
        return false;
    out->owes_alive = false;
    return true;
}

/* Unless the GPU has no room for it, it waits for the peer's lease or fence. */
static void count_blocked(struct request *request)
{
    struct request_stats *stats = &request_accountant(request)->stats;
    if (stats->phase == PHASE_QUEUED && !conn_has_batches(request->conn))
        stats_enter(stats, PHASE_PEER, request->conn->worker->now_ns);
}

/* Gives one step to the request whose turn it is with that protocol. */
static bool run_scheduler(struct conn *conn, unsigned row)
{
    struct conn_proto *proto = &conn->protos[row];
    struct sched_entry *entry = sched_next(&proto->sched, NULL);
    if (!entry)
        conn->queued_rows &= ~(1U << row);
    size_t blocked = 0;
    size_t limit = scan_limit(&proto->scan, conn->worker->now_ns);
    for (; entry && blocked < limit; entry = sched_next(&proto->sched, entry), blocked++) {
        struct request *request = CONTAINER_OF(entry, struct request, entry);
        uint64_t bytes = 0;
        struct request *owner = request_accountant(request);
        bool was_waiting = owner->stats.phase != PHASE_WIRE && owner->stats.phase != PHASE_GPU;
        uint64_t began_ns = conn->worker->now_ns;
        if (was_waiting)
            owner->service_before = conn->service;
        enum step step = proto->ops->progress(request, &bytes);
        if (step == STEP_FULL && !request->status)
            return false;
        if (step == STEP_BLOCKED && !request->status) {
            count_blocked(request);
            continue;
        }
        if (was_waiting) /* what the step copied itself counts as time in flight */
            stats_enter(&owner->stats, PHASE_WIRE, began_ns);
        request->was_declined = step == STEP_DECLINED;
        if (request->was_declined || request->cursor.index == request->plan.count)
            list_remove(&entry->node);
        sched_charge(&proto->sched, entry, bytes);
        request_update(request);
        return true;
    }
    scan_passed_over(&proto->scan, conn->worker->now_ns, blocked);
    conn->worker->must_poll |= entry != NULL;
    return false;
}

bool initiator_progress(struct conn *conn)
{
    if ((conn_is_retired(conn) || conn->state == CONN_BACKOFF) && !has_work(conn)) {
        metrics_send_totals(conn);
        conn_fail(conn, KVF_ERR_CLOSED, "the connection is no longer needed");
        conn_retire(conn, KVF_ERR_CLOSED, conn->failure.text); /* so that no new request joins it */
        return true;
    }
    if (conn->state == CONN_BACKOFF) {
        bool is_due = clock_ns() >= conn->out.retry.connect_ns;
        conn_request_tick(conn);
        if (is_due)
            conn_connect(conn);
        return is_due;
    }
    if (!conn_is_established(conn))
        return handshake_progress(conn);

    bool worked = conn_poll_protocols(conn);
    if (conn->port) {
        worked |= answer_probe(conn);
        worked |= fence_send(conn);
        worked |= leases_progress(conn);
        worked |= held_leases_progress(conn);
    }
    worked |= notifs_progress(conn);
    bool moved = false;
    for (unsigned rows = conn->queued_rows; rows && conn_is_established(conn); rows &= rows - 1)
        moved |= run_scheduler(conn, (unsigned)__builtin_ctz(rows));
    /* A WRITE's notification leaves right behind its last frame. */
    if (moved && conn_is_established(conn) && !list_is_empty(&conn->out.notifs.queue))
        notifs_progress(conn);
    return worked || moved;
}

bool initiator_close(struct conn *conn)
{
    struct initiator *out = &conn->out;
    if (conn->failure.is_reroute)
        staging_progress(conn);
    if (conn->failure.is_reroute && conn_has_batches(conn))
        return false;
    if (!conn->failure.teardown_ns) {
        conn->failure.teardown_ns = clock_ns();
        if (out->got_goodbye)
            conn_fail_requests(conn, conn->failure.status, conn->failure.text);
        else
            conn_hand_over(conn, conn->failure.status, conn->failure.text);
    }
    staging_progress(conn);
    if (conn_has_batches(conn))
        return false;
    /* Leases first, since the target takes the connection's end as proof of their end. */
    held_leases_close(conn);
    conn_disconnect(conn, conn->failure.status == KVF_ERR_STALLED || out->rma_ops);
    conn_poll_protocols(conn);
    if (!list_is_empty(&out->requests) || out->rma_ops)
        return false;
    leases_end(conn); /* each COPY has been stopped */
    window_close(&out->window);
    peer_state_drop(out->peer);
    return true;
}
