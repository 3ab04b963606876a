/* What a failed connection still owes its peer passes to a successor: notifications, for the stall
 * timeout, and a fence, for as long as a request's owner may ask about it. For its requests, see
 * reroute.c. */
#include "conn/internal.h"

#include "base/backoff.h"

#define FIRST_BACKOFF_NS (50 * MILLISECOND)
#define MAX_BACKOFF_NS SECOND
#define MAX_ATTEMPTS_AFTER_REMOVAL 32 /* for a fence alone */

void conn_retire(struct conn *conn, kvf_status status, const char *why)
{
    if (conn->out.endpoint)
        conn->out.endpoint->conns[conn->out.candidates.role] = NULL;
    conn->out.endpoint = NULL;
    conn_fail_requests(conn, status, why);
    conn_activate(conn);
}

void endpoint_retire(struct endpoint *endpoint, kvf_status status, const char *why)
{
    endpoint->retired = true;
    for (enum conn_role role = ROLE_MAIN; role < ROLES; role++) {
        if (endpoint->conns[role])
            conn_retire(endpoint->conns[role], status, why);
    }
}

static void expire_notifs(struct conn *conn, const char *why)
{
    const struct retry *retry = &conn->out.retry;
    uint64_t stall_ns = conn->agent->stall_ns;
    uint64_t now_ns = clock_ns();
    /* The peer may be fine although a working connection failed, so it always gets one retry. */
    bool was_working = conn_had_handshake(conn) && !retry->attempts;
    if (stall_ns && !was_working && now_ns - retry->contact_ns >= stall_ns)
        retransmit_expire(conn, now_ns - stall_ns, why);
}

static bool owes_anything(const struct conn *conn, bool was_retired)
{
    if (retransmit_oldest_ns(conn) != NEVER)
        return true;
    return fence_wants_connection(conn) &&
           (!was_retired || conn->out.retry.attempts < MAX_ATTEMPTS_AFTER_REMOVAL);
}

static struct conn *open_successor(struct conn *conn, struct endpoint *endpoint)
{
    struct initiator *out = &conn->out;
    struct conn *successor = conn_new_outbound(conn->worker, out->peer, &out->candidates, endpoint);
    if (!successor)
        return NULL;
    /* In the same place, since the order of the connections is that of their notifications. */
    list_remove(&successor->node);
    list_append(conn->node.next, &successor->node);
    uint64_t max_ns = min_u64(MAX_BACKOFF_NS, conn->agent->handshake_ns / 8);
    uint64_t wait_ns =
        out->retry.attempts ? backoff_ns(FIRST_BACKOFF_NS, max_ns, out->retry.attempts - 1) : 0;
    successor->out.retry = (struct retry){.attempts = out->retry.attempts + 1,
                                          .contact_ns = out->retry.contact_ns,
                                          .connect_ns = clock_ns() + wait_ns,
                                          .is_background = true};
    conn_activate(successor);
    return successor;
}

/* Returns NULL, or the successor that has taken the requests. */
static struct conn *reroute(struct conn *conn, const char *why)
{
    struct initiator *out = &conn->out;
    if (!conn->failure.is_reroute || !out->endpoint || out->notifs.is_final)
        return NULL;
    struct conn *successor = open_successor(conn, out->endpoint);
    if (!successor)
        return NULL;
    kvf_log(KVF_LOG_WARN, "connecting anew to peer '%s', since %s", out->peer->name, why);
    out->endpoint = NULL;
    reroute_requests(conn, successor);
    successor->out.retry.is_background = false;
    conn_connect(successor);
    return successor;
}

void conn_hand_over(struct conn *conn, kvf_status status, const char *why)
{
    struct initiator *out = &conn->out;
    struct endpoint *endpoint = out->endpoint;
    bool is_main = out->candidates.role == ROLE_MAIN;
    struct conn *successor = reroute(conn, why);
    bool is_needed = is_main && !successor && (conn_had_handshake(conn) || !conn_is_optional(conn));
    if (status != KVF_ERR_CLOSED && is_needed && !atomic_exchange(&out->peer->broken, true))
        kvf_log(KVF_LOG_INFO, "lost peer '%s': %s", out->peer->name, why);
    if (status != KVF_ERR_CLOSED && !is_main && !conn_had_handshake(conn))
        conn_return_requests(conn, why);
    conn_retire(conn, status, why);
    fence_orphan_cancels(conn);

    if (out->notifs.is_final)
        retransmit_close(conn, why);
    expire_notifs(conn, why);
    bool may_heal =
        status != KVF_ERR_CLOSED && status != KVF_ERR_MISMATCH && !conn->worker->is_closing;
    if (!successor && may_heal && owes_anything(conn, !endpoint))
        successor = open_successor(conn, endpoint);
    if (successor)
        retransmit_hand_over(conn, successor);
    retransmit_close(conn, why);
}
