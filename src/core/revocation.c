/* Taking a peer's access away: to what it has in flight, or until it is given back. */
#include "core/agent.h"
#include "metadata/peers.h"
#include "sys/clock.h"

#define PROBE_TIMEOUT_NS SECOND

/* Returns whether `visit` was true on any worker. */
static bool on_each_worker(kvf_agent *agent, bool (*visit)(struct relay *, const char *),
                           const char *peer)
{
    bool any = false;
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = agent_next_worker(agent, &walk));) {
        worker_lock(worker);
        any |= visit(&worker->relay, peer);
        worker_unlock(worker);
    }
    return any;
}

void agent_fence_peer(kvf_agent *agent, const char *peer)
{
    uint64_t deadline = clock_ns() + PROBE_TIMEOUT_NS;
    if (!on_each_worker(agent, relay_fence_initiator, peer))
        return;
    while (on_each_worker(agent, relay_awaits_initiator, peer) && clock_ns() < deadline)
        agent_pause(agent, deadline);
    if (on_each_worker(agent, relay_abandon_initiator, peer))
        kvf_log(KVF_LOG_WARN,
                "peer '%s' is removed, but a GPU may still be copying for it, which cannot be "
                "stopped. Revoking the peer or deregistering the memory tells when that has ended",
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
    if (!status)
        status = admission_revoke(&agent->shared, peer);
    uint64_t deadline = deadline_after_ms(timeout_ms);
    for (bool last_look = false; !status && on_each_worker(agent, relay_dismiss, peer);) {
        if (last_look)
            return KVF_FAIL(KVF_ERR_BUSY,
                            "peer '%s' is revoked, but has not confirmed that its hardware has "
                            "let go of our memory",
                            peer);
        last_look = clock_ns() >= deadline;
        agent_pause(agent, deadline);
        status = agent_check_open(agent);
    }
    return status;
}

kvf_status kvf_peer_admit(kvf_agent *agent, const char *peer)
{
    kvf_status status = check_peer_name(agent, peer);
    if (!status)
        admission_restore(&agent->shared, peer);
    return status;
}
