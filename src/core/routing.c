/* Which backend reaches a peer. */
#include "core/peer.h"

kvf_status peer_pick_backend(const kvf_agent *agent, const struct peer *peer,
                             const struct backend_choice *choice, uint32_t usable,
                             struct backend **backend_out)
{
    uint32_t shared = atomic_load(&peer->backends) & choice->mask;
    for (unsigned i = 0; i < choice->count; i++) {
        if (shared & usable & (1U << choice->order[i])) {
            *backend_out = agent->backends[choice->order[i]];
            return KVF_OK;
        }
    }
    if (!choice->count)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "agent '%s' has no backend%s", agent->shared.name,
                        agent->backend_count ? " for that, among those that it may use" : "");
    return KVF_FAIL(KVF_ERR_NOT_FOUND, "backend %s%s %s peer '%s'",
                    agent->backends[choice->order[0]]->type->ops.name,
                    choice->count > 1 ? ", like the others," : "",
                    shared ? "does not cover the memory on both sides of a request to"
                           : "is not in the metadata of",
                    peer->shared.name);
}

kvf_status agent_hold_first_endpoint(kvf_agent *agent, const char *name, const char *backends,
                                     struct endpoint **endpoint_out)
{
    struct peer *peer;
    kvf_status status = agent_hold_peer(agent, name, &peer);
    if (status)
        return status;
    struct backend_choice choice;
    struct backend *backend;
    status = agent_choose_network(agent, backends, &choice);
    if (!status)
        status = peer_pick_backend(agent, peer, &choice, choice.mask, &backend);
    if (status) {
        peer_drop(peer);
        return status;
    }
    *endpoint_out = peer->endpoints[backend->index];
    return KVF_OK;
}

kvf_status kvf_peer_connect(kvf_agent *agent, const char *peer, const char *backends)
{
    struct endpoint *endpoints;
    kvf_status status = agent_hold_first_endpoint(agent, peer, backends, &endpoints);
    if (status)
        return status;
    /* The other endpoints of a peer that is assigned to one worker may never be needed. */
    const struct backend *backend = agent->backends[endpoints->worker->config.backend_index];
    unsigned count = backend->shards_by_peer ? 1 : backend->worker_count;
    for (unsigned i = 0; !status && i < count; i++) {
        worker_lock(endpoints[i].worker);
        status = endpoint_connect(&endpoints[i], ROLE_MAIN);
        worker_unlock(endpoints[i].worker);
    }
    peer_state_drop(endpoints->peer);
    return status;
}
