/* Who may connect to an agent, and how many. */
#include "conn/internal.h"

#include "sys/identity.h"
#include "sys/listener.h"

#include <inttypes.h>

#define MAX_PENDING_ON_NETWORK 4096
#define MAX_HANDSHAKE_NS (60 * SECOND)

kvf_status admission_configure(struct agent_state *agent)
{
    uint64_t inbox_mib = 0;
    agent->handshake_ns =
        agent->stall_ns ? min_u64(agent->stall_ns, MAX_HANDSHAKE_NS) : MAX_HANDSHAKE_NS;
    kvf_status status = kvf_setting_number("KVFERRY_MAX_CONNECTIONS", &agent->max_connections);
    if (!status)
        status = kvf_setting_number("KVFERRY_INBOX_MIB", &inbox_mib);
    agent->inbox.limit = inbox_mib * MIB;
    if (!status)
        status = random_id(&agent->alias);
    return status ? status : secret_load(&agent->secret);
}

static void stop_pending(struct conn *conn, enum admission outcome)
{
    conn->port->pending_count -= conn->in.admission == ADMISSION_PENDING;
    conn->in.admission = outcome;
}

/* Anyone can reach the local socket, and each connection there holds descriptors. On the network
 * the transport keeps unauthenticated peers out, and a whole fleet may connect at once. */
static size_t max_pending(const kvf_port *port)
{
    return port->transport.send_fd ? max_pending_conns() : MAX_PENDING_ON_NETWORK;
}

/* The oldest makes way, so that silent connections cannot keep a peer out. */
static void drop_oldest_pending(const kvf_port *port)
{
    LIST_FOR_EACH (node, &port->worker->conns) {
        struct conn *conn = CONN_OF(node);
        if (conn->port != port || !conn->inbound || conn->in.admission != ADMISSION_PENDING)
            continue;
        stop_pending(conn, ADMISSION_DROPPED);
        conn_fail(conn, KVF_ERR_LIMIT, "over %zu connections have yet to finish their handshake",
                  max_pending(port));
        conn->failure.peer_is_gone = true; /* so that nothing waits for it */
        return;
    }
}

void admission_arrive(struct conn *conn)
{
    if (conn->port->pending_count++ >= max_pending(conn->port))
        drop_oldest_pending(conn->port);
}

void admission_depart(struct conn *conn)
{
    if (conn->in.admission == ADMISSION_GRANTED)
        atomic_fetch_sub(&conn->agent->connections, 1);
    stop_pending(conn, ADMISSION_DROPPED);
}

static kvf_status fail_revoked(const char *name)
{
    return KVF_FAIL(KVF_ERR_DISCONNECTED, "the access of '%s' has been revoked", name);
}

kvf_status admission_admit(struct conn *conn)
{
    struct agent_state *agent = conn->agent;
    bool revoked = peer_counts_add(&agent->revoked, conn->in.name, 0);
    conn->in.notifs.session.is_final = revoked;
    if (revoked)
        return fail_revoked(conn->in.name);
    kvf_status status = conn_take_spare_fds(conn);
    if (status)
        return status;
    if (atomic_fetch_add(&agent->connections, 1) >= agent->max_connections) {
        atomic_fetch_sub(&agent->connections, 1);
        return KVF_FAIL(KVF_ERR_LIMIT,
                        "the target already has %" PRIu64 " connections (KVFERRY_MAX_CONNECTIONS)",
                        agent->max_connections);
    }
    stop_pending(conn, ADMISSION_GRANTED);
    return KVF_OK;
}

bool conns_dismiss(struct worker *worker, struct conn_query query)
{
    bool may_still_write = false;
    sessions_finalise(worker, query.peer);
    LIST_FOR_EACH (node, &worker->conns) {
        struct conn *conn = CONN_OF(node);
        if (!conn->inbound && strcmp(conn->out.peer->name, query.peer) == 0) {
            leases_recall(conn, true);
            may_still_write |= peer_holds_leases(conn);
        }
        if (!conn_is_from(conn, query.peer))
            continue;
        conn->in.is_owed_reason = conn->in.notifs.session.is_final = true;
        kvf_status status = fail_revoked(query.peer);
        bool was_gone = conn->failure.peer_is_gone;
        conn_fail_with_last_error(conn, status);
        conn->failure.peer_is_gone = was_gone;
        may_still_write |=
            conn_has_batches(conn) || initiator_holds_leases(conn) || initiator_may_use_rma(conn);
    }
    return may_still_write;
}
