/* The target's side of a connection: the messages that all protocols share, and its teardown. */
#include "conn/internal.h"

#include "conn/metrics.h"

#define GOODBYE_TIMEOUT_NS (5 * SECOND)

void target_acknowledge(struct conn *conn, struct header ack)
{
    uint64_t *landed = &conn->in.landed_tags[slot_of_tag(ack.tag)];
    *landed = max_u64(*landed, ack.tag);
    reply_queue(conn, ack, ack.flags & FLAG_MORE);
    if (conn->in.notifs.held_count)
        delivery_release(conn);
}

void target_reject(struct conn *conn, uint64_t tag, enum rejection why, uint64_t key)
{
    if (why == REJECT_MALFORMED) {
        conn_malformed(conn, "a table of blocks does not match its payload");
        return;
    }
    reply_rejection(conn, tag, why, key);
    delivery_release(conn);
}

static void take_fence(struct conn *conn, const struct header *fence, struct reader *body)
{
    (void)body;
    target_take_fence(conn, fence, fence->value);
    reply_when_landed(
        conn, (struct header){.kind = MESSAGE_FENCED, .value = conn->in.notifs.session.count});
}

static void take_alive(struct conn *conn, const struct header *alive, struct reader *body)
{
    (void)body;
    conn->in.alive_generation = alive->value;
}

message_handler *const target_handlers[MESSAGE_KINDS] = {
    [MESSAGE_NOTIF] = delivery_receive,     [MESSAGE_FENCE] = take_fence,
    [MESSAGE_LEASE] = leases_receive,       [MESSAGE_RETURNED] = leases_receive,
    [MESSAGE_RECALL] = held_leases_receive, [MESSAGE_CREDIT_REQUEST] = credit_take_request,
    [MESSAGE_RESUME] = session_take_resume, [MESSAGE_ALIVE] = take_alive,
    [MESSAGE_TOTALS] = metrics_take_totals,
};

static bool send_probe(struct conn *conn)
{
    struct target *in = &conn->in;
    if (in->probed_generation == in->generation || in->reply_count || !conn_had_handshake(conn))
        return false;
    in->probed_generation = in->generation;
    reply_queue(conn, (struct header){.kind = MESSAGE_PROBE, .value = in->generation}, false);
    return true;
}

bool target_progress(struct conn *conn)
{
    struct target *in = &conn->in;
    /* Waiting counts as work, so that the worker does not go to sleep on a reply. */
    bool worked =
        in->reply_count && (conn->worker->now_ns < in->replies_due_ns || replies_send(conn));
    if (in->held_fence.kind)
        worked |= reply_held_fence(conn);
    if (in->notifs.requested_bytes)
        worked |= credit_grant(conn);
    worked |= send_probe(conn);
    worked |= leases_progress(conn);
    worked |= held_leases_progress(conn);
    return conn_poll_protocols(conn) || worked;
}

bool target_is_idle(const struct conn *conn)
{
    const struct target *in = &conn->in;
    return !conn_has_busy_protocol(conn) && !in->reply_count && !in->held_fence.kind &&
           !in->notifs.requested_bytes && in->probed_generation == in->generation &&
           !in->lease_request.kind && !leases_have_work(conn);
}

/* Returns false when the channel is full. */
static bool say_goodbye(struct conn *conn)
{
    const struct target *in = &conn->in;
    if (in->reply_count && !replies_send(conn))
        return false;
    struct header goodbye = session_ack(&in->notifs.session);
    goodbye.kind = MESSAGE_GOODBYE;
    if (conn->worker->is_closing)
        goodbye.flags |= FLAG_FINAL;
    else if (in->hello.kind == MESSAGE_HELLO && in->admission != ADMISSION_GRANTED)
        goodbye.flags |= FLAG_ALIVE;
    if (initiator_may_use_rma(conn))
        goodbye.flags |= FLAG_RMA;
    else if (!conn->gpu[QUEUE_STAGE_IN].count)
        goodbye.flags |= FLAG_CANCELS;
    goodbye.code = (uint16_t)-conn->failure.status;
    return !conn->payload_bytes ||
           conn_send_message(conn, &goodbye, conn->failure.text, strlen(conn->failure.text));
}

/* Where the fault is not in its frames, the initiator gets time to read why, and to close first. */
static bool awaits_initiators_close(struct conn *conn)
{
    kvf_status status = conn->failure.status;
    bool is_owed =
        conn->in.is_owed_reason || status == KVF_ERR_BACKEND || status == KVF_ERR_NO_MEMORY;
    if (!is_owed || conn->failure.peer_is_gone ||
        clock_ns() - conn->failure.teardown_ns >= GOODBYE_TIMEOUT_NS)
        return false;
    conn_request_tick(conn);
    return true;
}

/* Whether the initiator can reach our memory without sending us a frame. */
static bool peer_may_dma(const struct conn *conn)
{
    return !conn->failure.peer_is_gone &&
           (initiator_holds_leases(conn) ||
            (initiator_may_use_rma(conn) && !conn->rma.is_stoppable));
}

bool target_close(struct conn *conn)
{
    struct target *in = &conn->in;
    kvf_status status = conn->failure.status;
    if (!conn->failure.teardown_ns) {
        conn->failure.teardown_ns = clock_ns();
        bool is_ordinary = status == KVF_ERR_DISCONNECTED || status == KVF_ERR_CLOSED ||
                           (status == KVF_ERR_LIMIT && conn_is_optional(conn));
        bool is_stray = !in->name[0] && (status == KVF_ERR_STALLED || status == KVF_ERR_LIMIT);
        kvf_log(is_ordinary || is_stray ? KVF_LOG_DEBUG : KVF_LOG_WARN,
                "dropped the connection from '%s': %s", in->name, conn->failure.text);
    }
    held_leases_close(conn);
    in->said_goodbye = in->said_goodbye || say_goodbye(conn);
    staging_progress(conn);
    if (awaits_initiators_close(conn) || conn_has_batches(conn) ||
        leases_outlast_connection(conn) || peer_may_dma(conn))
        return false;
    leases_close(conn);
    session_close(conn);
    delivery_close(conn);
    epoch_leave(conn);
    bool was_admitted = in->admission == ADMISSION_GRANTED;
    admission_depart(conn);
    conn_disconnect(conn, was_admitted && status == KVF_ERR_STALLED);
    return true;
}
