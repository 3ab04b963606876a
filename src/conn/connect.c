/* Opening an endpoint's connections, each over the first of its candidates that works. */
#include "conn/internal.h"

#include <stdio.h>

/* By then the kernel's own retransmits of a SYN are seconds apart. */
#define STALE_ATTEMPT_NS SECOND

const char agent_is_closed[] = "is out of reach, since the agent was closed";

kvf_status peer_check_present(const struct peer_state *peer)
{
    const char *gone = atomic_load(&peer->gone);
    if (!gone)
        return KVF_OK;
    return KVF_FAIL(gone == agent_is_closed ? KVF_ERR_CLOSED : KVF_ERR_NOT_FOUND, "peer '%s' %s",
                    peer->name, gone);
}

struct conn *conn_new_outbound(struct worker *worker, struct peer_state *peer,
                               const struct candidates *candidates, struct endpoint *endpoint)
{
    struct conn *conn = conn_new(worker, false);
    if (!conn)
        return NULL;
    struct initiator *out = &conn->out;
    list_init(&out->requests);
    list_init(&out->notifs.queue);
    list_init(&out->fence.node);
    peer_hold(peer);
    out->peer = peer;
    out->endpoint = endpoint;
    out->candidates = *candidates;
    conn->follows_another = candidates->is_first_endpoint;
    if (endpoint)
        endpoint->conns[candidates->role] = conn;
    return conn;
}

static void connect_to(struct conn *conn, struct transport_address to)
{
    conn_leave_port(conn);
    conn_set_state(conn, CONN_CONNECTING);
    conn->port = to.port;
    conn->reader_is_distant = false;
    conn->failure.status = KVF_OK;
    conn->out.tried[0] = '\0';
    conn->handshake.step = HANDSHAKE_HELLO;
    conn_activate(conn);
    if (!to.port) {
        snprintf(conn->out.reason, sizeof conn->out.reason, "the peer is this agent");
        conn_set_state(conn, CONN_HANDSHAKE);
        return;
    }
    to.port->conn_count++;
    kvf_status status = conn_take_spare_fds(conn);
    if (status)
        conn->out.may_fall_back = false;
    else
        status = to.port->transport.connect(to.port->state, to.address,
                                            CONTAINER_OF(conn, kvf_link, conn), &conn->channel);
    if (status)
        conn_fail_with_last_error(conn, status);
}

void conn_connect(struct conn *conn)
{
    struct initiator *out = &conn->out;
    out->may_fall_back = out->candidates.fallback.port;
    out->owes_alive = false;
    out->generation = 0;
    out->retry.connect_ns = clock_ns();
    out->reason[0] = '\0';
    if (out->candidates.why_not_shared)
        snprintf(out->reason, sizeof out->reason, "%s; ", out->candidates.why_not_shared);
    connect_to(conn, out->candidates.first);
}

bool conn_fall_back(struct conn *conn)
{
    struct initiator *out = &conn->out;
    if (!out->may_fall_back || conn->failure.status == KVF_ERR_STALLED ||
        conn->failure.status == KVF_ERR_CLOSED || conn->worker->is_closing ||
        conn->failure.teardown_ns)
        return false;
    snprintf(out->reason, sizeof out->reason, "shared memory failed (%.70s); ", conn->failure.text);
    out->may_fall_back = false;
    connect_to(conn, out->candidates.fallback);
    return true;
}

/* A connection that is reconnecting by itself stops backing off once a caller waits for it. */
static void skip_backoff(struct conn *conn)
{
    struct retry *retry = &conn->out.retry;
    if (!retry->is_background || conn->state >= CONN_ESTABLISHED)
        return;
    retry->is_background = false;
    conn->stall.waits[WAIT_HANDSHAKE].waited_ns = 0;
    if (conn->state == CONN_BACKOFF || clock_ns() - retry->connect_ns >= STALE_ATTEMPT_NS)
        conn_connect(conn);
}

/* The backend's own transport, or the library's TCP in its place. */
static kvf_status choose_network(const struct endpoint *endpoint, bool is_fallback,
                                 struct transport_address *chosen_out)
{
    struct worker *worker = endpoint->worker;
    struct transport_address own = {&worker->ports[PORT_NETWORK], endpoint->network_address};
    if (!worker->config.has_two_addresses) {
        *chosen_out = own;
        return KVF_OK;
    }
    struct reader both = {.data = own.address.data, .left = own.address.length};
    own.address = read_bytes(&both);
    struct transport_address tcp = {&worker->ports[PORT_OWN_TCP], read_bytes(&both)};
    if (both.failed || both.left)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the address of peer '%s' is malformed",
                        endpoint->peer->name);

    bool has_tcp = tcp.port->state && tcp.address.length;
    if (!has_tcp && !(own.port->address.length && own.address.length))
        return KVF_FAIL(KVF_ERR_DISCONNECTED,
                        "backend %s has no network in common with peer '%s': %s has no RDMA NIC, "
                        "and %s no TCP. Check the lists of transports and devices on both",
                        worker->config.backend_name, endpoint->peer->name,
                        own.address.length ? "this agent" : "the peer",
                        tcp.port->state ? "the peer has" : "this agent has");
    const struct kvf_carrier_ops *transport = &own.port->transport;
    bool takes_tcp = has_tcp && !(transport->reaches &&
                                  transport->reaches(own.port->state, own.address, is_fallback));
    *chosen_out = takes_tcp ? tcp : own;
    return KVF_OK;
}

static kvf_status list_candidates(const struct endpoint *endpoint, struct candidates *candidates)
{
    bool is_main = candidates->role == ROLE_MAIN;
    bool tries_shared = is_main && !endpoint->why_not_shared;
    candidates->why_not_shared = endpoint->why_not_shared;
    kvf_status status = choose_network(endpoint, tries_shared, &candidates->first);
    if (tries_shared) {
        candidates->fallback = candidates->first;
        candidates->first = (struct transport_address){&endpoint->worker->ports[PORT_SAME_HOST],
                                                       endpoint->same_host_address};
        return KVF_OK;
    }
    if (!status && !is_main && !candidates->first.port->transport.direct_post)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "no NIC of ours reaches one of the peer's");
    return status;
}

kvf_status endpoint_open(struct endpoint *endpoint, enum conn_role role)
{
    if (endpoint->retired || atomic_load(&endpoint->worker->closed)) {
        kvf_status status = peer_check_present(endpoint->peer);
        return status ? status : KVF_FAIL(KVF_ERR_CLOSED, "the agent has been closed");
    }
    if (endpoint->conns[role])
        return KVF_OK;
    struct candidates candidates = {.role = role,
                                    .is_first_endpoint = endpoint->is_first && role == ROLE_MAIN,
                                    .is_optional = endpoint->is_optional && role == ROLE_MAIN &&
                                                   !endpoint->peer->is_self};
    kvf_status status = endpoint->peer->is_self ? KVF_OK : list_candidates(endpoint, &candidates);
    if (status)
        return status;
    struct conn *conn = conn_new_outbound(endpoint->worker, endpoint->peer, &candidates, endpoint);
    if (!conn)
        return FAIL_NO_MEMORY("a connection");
    conn_connect(conn);
    return KVF_OK;
}

kvf_status endpoint_connect(struct endpoint *endpoint, enum conn_role role)
{
    kvf_status status = endpoint_open(endpoint, role);
    if (!status)
        skip_backoff(endpoint->conns[role]);
    return status;
}
