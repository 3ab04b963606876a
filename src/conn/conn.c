/* A connection's states. */
#include "conn/internal.h"

#include "conn/metrics.h"
#include "sys/spare_fds.h"

#include <stdio.h>
#include <stdlib.h>

#define TO(state) (1U << (state))

/* It goes back to CONNECTING to try its next candidate, or in place of a stale attempt. */
static const unsigned legal_moves[] = {
    [CONN_BACKOFF] = TO(CONN_CONNECTING) | TO(CONN_DRAINING),
    [CONN_CONNECTING] = TO(CONN_CONNECTING) | TO(CONN_HANDSHAKE) | TO(CONN_DRAINING),
    [CONN_HANDSHAKE] = TO(CONN_CONNECTING) | TO(CONN_ESTABLISHED) | TO(CONN_DRAINING),
    [CONN_ESTABLISHED] = TO(CONN_DRAINING),
    [CONN_DRAINING] = TO(CONN_CONNECTING) | TO(CONN_CLOSED),
    [CONN_CLOSED] = 0,
};

void conn_set_state(struct conn *conn, enum conn_state state)
{
    (void)legal_moves; /* a build without assertions has no other use of it */
    assert(legal_moves[conn->state] & TO(state));
    assert(state != CONN_CONNECTING || (!conn->proto_count && !conn->failure.teardown_ns));
    if (state == CONN_ESTABLISHED || conn_is_established(conn))
        metrics_count_connection(conn, state == CONN_ESTABLISHED);
    conn->state = state;
}

struct conn *conn_new(struct worker *worker, bool inbound)
{
    kvf_link *link = calloc(1, sizeof *link);
    if (!link)
        return NULL;
    struct conn *conn = &link->conn;
    conn->worker = worker;
    conn->agent = worker->config.agent;
    conn->inbound = inbound;
    conn->task.progress = conn->agent->progress_conn;
    conn->tick.expire = conn->agent->tick_conn;
    conn->rma.threshold = UINT64_MAX;
    list_init(&conn->task.node);
    for (size_t i = 0; i < QUEUES; i++)
        list_init(&conn->gpu[i].batches);
    for (size_t i = 0; i < LEASE_STATES; i++)
        list_init(&conn->leases[i]);
    list_init(&conn->arriving.batches);
    list_append(&worker->conns, &conn->node);
    conn_request_tick(conn); /* for the handshake's timeout */
    return conn;
}

void conn_free(struct conn *conn)
{
    conn_set_state(conn, CONN_CLOSED);
    conn_leave_port(conn);
    for (struct conn_proto *proto = conn->protos; proto < conn->protos + conn->proto_count;
         proto++) {
        assert(sched_is_empty(&proto->sched));
        if (proto->ops && proto->ops->close)
            proto->ops->close(proto->state);
        free(proto->state);
    }
    LIST_FOR_EACH (node, &conn->arriving.batches)
        copy_batch_release(CONTAINER_OF(node, struct copy_batch, node));
    filters_close(conn);
    if (conn->inbound)
        free(conn->in.replies);
    timer_cancel(&conn->trim);
    timer_cancel(&conn->tick);
    timer_cancel(&conn->idle);
    list_remove(&conn->node);
    list_remove(&conn->task.node);
    free(conn);
}

void conn_activate(struct conn *conn)
{
    if (!list_is_linked(&conn->task.node))
        list_append(&conn->worker->tasks, &conn->task.node);
    if (!conn->inbound)
        conn_request_tick(conn);
}

void conn_disconnect(struct conn *conn, bool abandon)
{
    if (conn->channel)
        conn->port->transport.disconnect(conn->channel, abandon);
    conn->channel = NULL;
}

kvf_status conn_take_spare_fds(struct conn *conn)
{
    unsigned count = conn_is_optional(conn) ? (unsigned)conn->port->transport.fds_per_channel : 0;
    kvf_status status = count ? spare_fds_take(count, conn->worker->wake_fd) : KVF_OK;
    conn->spare_fds = status ? 0 : count;
    return status;
}

void conn_leave_port(struct conn *conn)
{
    conn_disconnect(conn, false);
    if (conn->port)
        conn->port->conn_count--;
    spare_fds_return(conn->spare_fds);
    conn->spare_fds = 0;
}

void conn_append_tried(const struct conn *conn, char *text, size_t size)
{
    size_t used = strlen(text);
    if (!conn->inbound && conn->state < CONN_ESTABLISHED && conn->out.tried[0])
        snprintf(text + used, size - used, "; tried %s", conn->out.tried);
}

void conn_vfail(struct conn *conn, kvf_status status, const char *format, va_list arguments)
{
    conn->failure.peer_is_gone |= status == KVF_ERR_DISCONNECTED || status == KVF_ERR_CLOSED;
    /* Once the path is given up, only a failure of our own still matters. */
    if (conn_has_failed(conn) && (!conn->failure.is_reroute || status == KVF_ERR_DISCONNECTED))
        return;
    conn->failure.is_reroute = false;
    vsnprintf(conn->failure.text, sizeof conn->failure.text, format, arguments);
    if (status != KVF_ERR_CLOSED)
        conn_append_tried(conn, conn->failure.text, sizeof conn->failure.text);
    conn->failure.status = status < KVF_OK ? status : KVF_ERR_BACKEND; /* a plugin's may be wrong */
    if (!conn_has_failed(conn))
        conn_set_state(conn, CONN_DRAINING);
    conn_activate(conn);
}

void conn_fail(struct conn *conn, kvf_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    conn_vfail(conn, status, format, arguments);
    va_end(arguments);
}

void conn_fail_with_last_error(struct conn *conn, kvf_status status)
{
    conn_fail(conn, status, "%s", kvf_last_error());
}

void conn_malformed(struct conn *conn, const char *what)
{
    conn_fail(conn, KVF_ERR_MISMATCH, "the other side broke the protocol: %s", what);
}

bool conn_send_message(struct conn *conn, const struct header *header, const void *body,
                       size_t body_length)
{
    char *frame = conn_frame_begin(conn, HEADER_BYTES + body_length, true);
    if (!frame)
        return false;
    header_store(frame, header);
    if (body_length)
        memcpy(frame + HEADER_BYTES, body, body_length);
    conn_frame_send(conn, HEADER_BYTES + body_length);
    return true;
}

void conn_supersede(struct conn *conn)
{
    if (conn_has_failed(conn))
        return;
    conn_fail(conn, KVF_ERR_DISCONNECTED, "the initiator has connected anew");
    /* It may have yet to unmap our memory. */
    conn->failure.peer_is_gone = !initiator_holds_leases(conn);
}
