/* Optional connections: those that only carry stripes, on a transport whose channels hold
 * descriptors. Either side may refuse one, and the initiator closes it once it is idle. */
#include "conn/internal.h"

#define IDLE_NS (5 * SECOND)

static void close_if_idle(struct timer *timer)
{
    struct conn *conn = CONTAINER_OF(timer, struct conn, idle);
    /* Mapping again would cost far more than connecting. */
    if (!conn_has_failed(conn) && initiator_is_idle(conn) && !conn->out.window.used &&
        !conn->held_leases && !peer_holds_leases(conn))
        conn_retire(conn, KVF_ERR_CLOSED, "the connection is idle");
}

void optional_restart_idle_timer(struct conn *conn)
{
    if (!conn->out.candidates.is_optional || !conn_is_established(conn) ||
        !conn->port->transport.fds_per_channel)
        return;
    conn->idle.expire = close_if_idle;
    timer_set(&conn->worker->timers, &conn->idle, conn->worker->now_ns + IDLE_NS);
}
