/* A connection on which nothing has arrived for a while gives its buffers back. That takes one
 * timer after its last frame, so an idle agent still sleeps. */
#include "conn/internal.h"

static void trim(struct timer *timer)
{
    struct conn *conn = CONTAINER_OF(timer, struct conn, trim);
    if (conn->worker->now_ns < conn->received_ns + CONN_IDLE_NS) {
        timer_set(&conn->worker->timers, timer, conn->received_ns + CONN_IDLE_NS);
        return;
    }
    for (unsigned i = 0; conn_is_established(conn) && i < conn->proto_count; i++) {
        const struct conn_proto *proto = &conn->protos[i];
        if (proto->ops && proto->ops->trim)
            proto->ops->trim(conn, proto->state);
    }
    if (conn_is_established(conn))
        conn->port->transport.trim(conn->channel);
}

void conn_postpone_trim(struct conn *conn)
{
    conn->received_ns = conn->worker->now_ns;
    if (timer_is_set(&conn->trim) || !conn->port->transport.trim)
        return;
    conn->trim.expire = trim;
    timer_set(&conn->worker->timers, &conn->trim, conn->received_ns + CONN_IDLE_NS);
}
