/* Taking a peer's access away: to what it has in flight, or until it is given back. */
#include "core/agent.h"
#include "metadata/peers.h"
#include "sys/clock.h"

#define PROBE_TIMEOUT_NS SECOND

void agent_fence_peer(kvf_agent *agent, const char *peer)
{
    struct conn_query query = {.peer = peer};
    if (!agent_visit_workers(agent, conns_fence_initiator, query))
        return;
    agent_await_workers(agent, conns_await_initiator, query, clock_ns() + PROBE_TIMEOUT_NS);
    if (agent_visit_workers(agent, conns_abandon_initiator, query))
        kvf_log(KVF_LOG_WARN,
                "peer '%s' is removed, but does not answer, and it or a GPU may still be copying "
                "to our memory. Revoking the peer or deregistering the memory tells when that has "
                "ended",
                peer);
}

static kvf_status check_peer_name(const kvf_agent *agent, const char *peer)
{
    kvf_status status = peer ? agent_check_open(agent) : FAIL_NULL(peer);
    if (status)
        return status;
    if (strlen(peer) > KVF_MAX_NAME_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the peer's name '%.40s...' has over %d bytes", peer,
                        KVF_MAX_NAME_BYTES);
    if (!*peer || strcmp(peer, agent->shared.name) == 0)
        return KVF_FAIL(KVF_ERR_INVALID, "the peer's name is %s",
                        *peer ? "this agent's own" : "empty");
    return KVF_OK;
}

kvf_status kvf_peer_revoke(kvf_agent *agent, const char *peer, int64_t timeout_ms)
{
    kvf_status status = check_peer_name(agent, peer);
    if (status)
        return status;
    if (!peer_counts_add(&agent->shared.revoked, peer, 1))
        return FAIL_NO_MEMORY("a revocation");
    if (agent_await_workers(agent, conns_dismiss, (struct conn_query){.peer = peer},
                            deadline_after_ms(timeout_ms)))
        return agent_check_open(agent);
    return KVF_FAIL(
        KVF_ERR_BUSY,
        "peer '%s' is revoked, but has not confirmed that its hardware has let go of our memory",
        peer);
}

kvf_status kvf_peer_admit(kvf_agent *agent, const char *peer)
{
    kvf_status status = check_peer_name(agent, peer);
    if (!status)
        peer_counts_take(&agent->shared.revoked, peer);
    return status;
}
