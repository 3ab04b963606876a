/* Fences what a peer has in flight to us as we remove it, without harm to one that is alive.
 *
 * Each of its connections gets a new generation, and WRITE frames of an older one are rejected.
 * Only a live initiator learns the new one, and retransmits them. RMA knows no generations, so
 * there the initiator must answer a PROBE, or lose its connection. */
#include "conn/internal.h"

bool conns_fence_initiator(struct worker *worker, struct conn_query query)
{
    bool any = false;
    LIST_FOR_EACH (node, &worker->conns) {
        struct conn *conn = CONN_OF(node);
        if (!conn_is_from(conn, query.peer) || conn->in.admission != ADMISSION_GRANTED)
            continue;
        conn->in.generation++;
        conn_activate(conn);
        any = true;
    }
    return any;
}

static bool gpu_may_write(const struct conn *conn)
{
    return initiator_holds_leases(conn) || conn->gpu[QUEUE_STAGE_IN].count;
}

static bool may_be_dead(const struct conn *conn, const char *name)
{
    return conn_is_from(conn, name) && (initiator_may_use_rma(conn) || gpu_may_write(conn)) &&
           conn->in.alive_generation != conn->in.generation;
}

bool conns_await_initiator(struct worker *worker, struct conn_query query)
{
    LIST_FOR_EACH (node, &worker->conns) {
        if (may_be_dead(CONN_OF(node), query.peer))
            return true;
    }
    return false;
}

bool conns_abandon_initiator(struct worker *worker, struct conn_query query)
{
    bool may_still_write = false;
    LIST_FOR_EACH (node, &worker->conns) {
        struct conn *conn = CONN_OF(node);
        if (!may_be_dead(conn, query.peer))
            continue;
        if (gpu_may_write(conn)) {
            may_still_write = true;
            continue;
        }
        may_still_write |= conn_has_batches(conn); /* the connection stays until they end */
        kvf_port *port = conn->port;
        conn_fail(conn, KVF_ERR_STALLED, "it was removed, and does not answer");
        conn->failure.status =
            KVF_ERR_STALLED; /* even if it broke before, so that it is abandoned */
        conn->failure.peer_is_gone = true;
        conn_progress(&conn->task);
        /* UCX destroys its queue pairs only there. */
        if (port->transport.port_progress)
            port->transport.port_progress(port->state);
    }
    return may_still_write;
}
