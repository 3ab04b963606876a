/* The table of peers. */
#include "core/peer.h"

#include "core/descriptor.h"
#include "metadata/peers.h"

#include <stdio.h>
#include <stdlib.h>

static void peer_free(struct peer_state *shared)
{
    struct peer *peer = CONTAINER_OF(shared, struct peer, shared);
    for (size_t i = 0; i < MAX_BACKENDS; i++)
        free(peer->endpoints[i]);
    known_serials_destroy(&peer->serials);
    region_map_destroy(&peer->regions);
    pthread_mutex_destroy(&shared->fence_lock);
    free(peer);
}

kvf_status peer_new(kvf_agent *agent, const char *name, uint64_t instance, struct peer **peer_out)
{
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return FAIL_NO_MEMORY("a peer");
    memcpy(peer->shared.name, name, strlen(name) + 1);
    peer->shared.instance = instance;
    peer->shared.regions = &peer->regions;
    /* Above all earlier ones, in case it was known before and still holds frames from then. */
    peer->shared.epoch = atomic_fetch_add(&agent->shared.last_epoch, 1) + 1;
    peer->shared.references = 1;
    peer->shared.free = peer_free;
    pthread_mutex_init(&peer->shared.fence_lock, NULL);
    list_init(&peer->shared.fencing_conns);
    list_init(&peer->node);
    region_map_init(&peer->regions);
    *peer_out = peer;
    return KVF_OK;
}

kvf_status peer_new_self(kvf_agent *agent, struct peer **peer_out)
{
    kvf_status status = peer_new(agent, agent->shared.name, agent->shared.instance, peer_out);
    if (status)
        return status;
    (*peer_out)->shared.is_self = true;
    (*peer_out)->shared.regions = &agent->shared.regions;
    return KVF_OK;
}

/* Initiators start at different ports, so that they spread over the target's workers. */
static struct port_addresses addresses_for(const struct blob_backend *addresses,
                                           const struct backend *backend, unsigned worker)
{
    if (!addresses)
        return (struct port_addresses){{NULL, 0}, {NULL, 0}};
    uint64_t first = backend->workers->config.agent->instance % addresses->port_count;
    return blob_port(addresses, (uint32_t)((first + worker) % addresses->port_count));
}

/* A peer is assigned to a worker by its name, since a peer that is added again must find its
 * earlier connection's notifications.
 */
static size_t hash_of_name(const struct peer *peer)
{
    size_t sum = 0;
    for (const char *c = peer->shared.name; *c; c++)
        sum += (unsigned char)*c;
    return sum;
}

static const char *why_not_shared(const struct peer *peer, const struct backend *backend,
                                  const struct endpoint *endpoint)
{
    if (peer->shared.is_self)
        return NULL;
    if (!peer->on_this_host)
        return "the peer is on another host";
    if (backend->shm_disabled_reason)
        return backend->shm_disabled_reason;
    if (!endpoint->worker->ports[PORT_SAME_HOST].state)
        return "shared memory is not available here";
    return endpoint->same_host_address.length ? NULL : "the peer offers no shared memory";
}

kvf_status peer_add_endpoints(struct peer *peer, struct backend *backend,
                              const struct blob_backend *addresses)
{
    size_t bytes = backend->worker_count * sizeof(struct endpoint);
    for (unsigned i = 0; i < backend->worker_count; i++) {
        struct port_addresses port = addresses_for(addresses, backend, i);
        bytes += port.network.length + port.same_host.length;
    }
    struct endpoint *endpoints = malloc(bytes + 1);
    if (!endpoints)
        return FAIL_NO_MEMORY("a peer's addresses");

    char *storage = (char *)(endpoints + backend->worker_count);
    size_t first = backend->shards_by_peer ? hash_of_name(peer) : 0;
    for (unsigned i = 0; i < backend->worker_count; i++) {
        struct port_addresses port = addresses_for(addresses, backend, i);
        struct worker *worker = &backend->workers[(first + i) % backend->worker_count];
        endpoints[i] = (struct endpoint){.peer = &peer->shared, .worker = worker, .is_first = !i};
        endpoints[i].is_optional = i && backend->shards_by_peer;
        endpoints[i].network_address = keep_bytes(&storage, port.network);
        endpoints[i].same_host_address = keep_bytes(&storage, port.same_host);
        endpoints[i].why_not_shared = why_not_shared(peer, backend, &endpoints[i]);
    }
    peer->endpoints[backend->index] = endpoints;
    atomic_fetch_or(&peer->backends, 1U << backend->index);
    return KVF_OK;
}

struct peer *agent_find_peer(kvf_agent *agent, const char *name)
{
    LIST_FOR_EACH (node, &agent->peers) {
        struct peer *peer = CONTAINER_OF(node, struct peer, node);
        if (strcmp(peer->shared.name, name) == 0)
            return peer;
    }
    return NULL;
}

static kvf_status unknown_peer(const kvf_agent *agent, const char *name)
{
    return KVF_FAIL(KVF_ERR_NOT_FOUND, "agent '%s' has no metadata of peer '%s'",
                    agent->shared.name, name);
}

kvf_status agent_hold_peer(kvf_agent *agent, const char *name, struct peer **peer_out)
{
    kvf_status status = name ? agent_check_open(agent) : FAIL_NULL(peer);
    if (status)
        return status;
    pthread_mutex_lock(&agent->peers_lock);
    struct peer *peer =
        strcmp(name, agent->shared.name) == 0 ? agent->self : agent_find_peer(agent, name);
    if (peer)
        peer_hold(&peer->shared);
    pthread_mutex_unlock(&agent->peers_lock);
    if (!peer)
        return unknown_peer(agent, name);
    *peer_out = peer;
    return KVF_OK;
}

static void retire_endpoints(const kvf_agent *agent, struct peer *peer, const char *why)
{
    atomic_store(&peer->shared.gone, why);
    char text[ERROR_TEXT_BYTES];
    snprintf(text, sizeof text, "peer '%s' %s", peer->shared.name, why);
    kvf_status status = why == agent_is_closed ? KVF_ERR_CLOSED : KVF_ERR_NOT_FOUND;
    for (size_t backend = 0; backend < agent->backend_count; backend++) {
        struct endpoint *endpoints = peer->endpoints[backend];
        for (unsigned i = 0; endpoints && i < agent->backends[backend]->worker_count; i++) {
            worker_lock(endpoints[i].worker);
            endpoint_retire(&endpoints[i], status, text);
            worker_unlock(endpoints[i].worker);
        }
    }
}

void peer_retire(kvf_agent *agent, struct peer *peer, const char *why)
{
    retire_endpoints(agent, peer, why);
    peer_drop(peer);
}

void agent_retire_peers(kvf_agent *agent)
{
    pthread_mutex_lock(&agent->peers_lock);
    for (struct list *node; (node = list_pop(&agent->peers));)
        peer_retire(agent, CONTAINER_OF(node, struct peer, node), agent_is_closed);
    pthread_mutex_unlock(&agent->peers_lock);
    if (agent->self)
        retire_endpoints(agent, agent->self, agent_is_closed);
}

kvf_status agent_forget_instance(kvf_agent *agent, const char *name, uint64_t instance)
{
    kvf_status status = name ? agent_check_open(agent) : FAIL_NULL(peer);
    if (status)
        return status;
    pthread_mutex_lock(&agent->peers_lock);
    struct peer *peer = agent_find_peer(agent, name);
    if (peer && instance && peer->shared.instance != instance)
        peer = NULL;
    if (peer)
        list_remove(&peer->node);
    pthread_mutex_unlock(&agent->peers_lock);
    if (!peer)
        return unknown_peer(agent, name);
    peer_retire(agent, peer, "was removed");
    return KVF_OK;
}

kvf_status agent_remove_instance(kvf_agent *agent, const char *name, uint64_t instance)
{
    kvf_status status = agent_forget_instance(agent, name, instance);
    if (!status)
        agent_fence_peer(agent, name);
    return status;
}

kvf_status kvf_peer_remove(kvf_agent *agent, const char *name)
{
    return agent_remove_instance(agent, name, 0);
}

kvf_status kvf_peer_check(kvf_agent *agent, const char *name, kvf_mem_type type,
                          const struct kvf_desc *descs, size_t count)
{
    struct peer *peer;
    kvf_status status = count && !descs ? FAIL_NULL(descs) : check_mem_type(type);
    if (!status)
        status = agent_hold_peer(agent, name, &peer);
    if (status)
        return status;

    if (atomic_load(&peer->shared.broken))
        status = KVF_FAIL(KVF_ERR_DISCONNECTED, "the connection to peer '%s' broke", name);
    struct coverage coverage = {peer->shared.regions, name, type, peer->backends, UINT64_MAX, NULL};
    pthread_rwlock_rdlock(&peer->shared.regions->lock);
    for (size_t i = 0; !status && i < count; i++)
        status = coverage_check(&coverage, descs[i], i);
    pthread_rwlock_unlock(&peer->shared.regions->lock);
    peer_drop(peer);
    return status;
}
