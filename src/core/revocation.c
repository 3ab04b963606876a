/* Taking a peer's access away, and giving it back. */
#include "core/agent.h"
#include "sys/clock.h"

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

/* Returns whether the peer's writes may still land. */
static bool dismiss_everywhere(kvf_agent *agent, const char *peer)
{
    bool may_still_write = false;
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = agent_next_worker(agent, &walk));) {
        worker_lock(worker);
        may_still_write |= relay_dismiss(&worker->relay, peer);
        worker_unlock(worker);
    }
    return may_still_write;
}

kvf_status kvf_peer_revoke(kvf_agent *agent, const char *peer, int64_t timeout_ms)
{
    kvf_status status = check_peer_name(agent, peer);
    if (!status)
        status = admission_revoke(&agent->shared, peer);
    uint64_t deadline = deadline_after_ms(timeout_ms);
    for (bool last_look = false; !status && dismiss_everywhere(agent, peer);) {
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
