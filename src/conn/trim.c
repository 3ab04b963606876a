/* A connection on which nothing has arrived for a while gives its buffers back. No timer is left
 * after that, so an idle agent still sleeps. */
#include "conn/internal.h"

#define CONN_IDLE_NS (5 * SECOND)
/* Freeing a ring takes a millisecond, so connections that went idle together take turns. */
#define TRIM_INTERVAL_NS (5 * MILLISECOND)

static void trim(struct timer *timer)
{
    struct conn *conn = CONTAINER_OF(timer, struct conn, trim);
    struct worker *worker = conn->worker;
    uint64_t idle_ns = conn->received_ns + CONN_IDLE_NS;
    if (worker->now_ns >= idle_ns && conn->trim_ns < idle_ns) {
        conn->trim_ns = max_u64(worker->now_ns, worker->next_trim_ns);
        worker->next_trim_ns = conn->trim_ns + TRIM_INTERVAL_NS;
    }
    uint64_t due_ns = max_u64(idle_ns, conn->trim_ns);
    if (worker->now_ns < due_ns) {
        timer_set(&worker->timers, timer, due_ns);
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
