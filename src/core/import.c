/* Adding or updating a peer from its metadata blob. */
#include "base/text.h"
#include "core/peer.h"
#include "metadata/peers.h"

#include <stdlib.h>

struct import {
    struct blob blob;
    struct backend *ours[MAX_BACKENDS]; /* for each of the blob's backends; NULL if we lack it */
};

static kvf_status match_backends(const kvf_agent *agent, struct import *import)
{
    bool any = false;
    for (size_t theirs = 0; theirs < import->blob.backend_count; theirs++) {
        struct kvf_bytes name = import->blob.backends[theirs].name;
        for (unsigned i = 0; i < agent->backend_count; i++) {
            if (!agent->backends[i]->storage && word_is((struct word){name.data, (int)name.length},
                                                        agent->backends[i]->type->ops.name)) {
                import->ours[theirs] = agent->backends[i];
                any = true;
            }
        }
    }
    if (any)
        return KVF_OK;
    struct kvf_bytes first = import->blob.backends[0].name;
    return KVF_FAIL(KVF_ERR_BACKEND, "agent '%s' has no backend of peer '%s', such as %.*s",
                    agent->shared.name, import->blob.name, (int)first.length,
                    first.data ? (const char *)first.data : "");
}

/* Reads the next entry, and renumbers its backends and rkeys from the blob's indices to ours. */
static void read_entry(struct import *import, struct region *entry,
                       struct kvf_bytes rkeys[MAX_BACKENDS])
{
    struct kvf_bytes their_rkeys[MAX_BACKENDS];
    blob_read_region(&import->blob.regions, entry, their_rkeys);
    uint32_t theirs = entry->backends;
    entry->backends = 0;
    for (size_t i = 0; i < import->blob.backend_count; i++) {
        if (import->ours[i] && (theirs & (1U << i))) {
            entry->backends |= 1U << import->ours[i]->index;
            rkeys[import->ours[i]->index] = their_rkeys[i];
        }
    }
}

/* Returns a copy of the entry that holds its own rkeys, or NULL when out of memory. */
static struct region *copy_entry(const struct region *entry, const struct kvf_bytes *rkeys)
{
    size_t rkey_bytes = 0;
    for (unsigned i = 0; i < entry->handle_count; i++)
        rkey_bytes += rkeys[i].length;
    struct region *region = region_new(entry->handle_count, rkey_bytes);
    if (!region)
        return NULL;
    *region = *entry;
    char *storage = (char *)(region->handles + region->handle_count);
    for (unsigned i = 0; i < region->handle_count; i++)
        region->handles[i].rkey = keep_bytes(&storage, rkeys[i]);
    return region;
}

static kvf_status merge_entry(struct peer *peer, struct region *entry, struct kvf_bytes *rkeys)
{
    struct region *old = region_map_by_key(&peer->regions, entry->key);
    if (old)
        old->is_hidden = false;
    if (!(entry->backends & ~(old ? old->backends : 0)))
        return KVF_OK;
    if (old) {
        /* The registration gains backends. It keeps its stamp, so its lists and requests go on. */
        for (unsigned i = 0; i < old->handle_count; i++) {
            if (!(entry->backends & (1U << i)))
                rkeys[i] = old->handles[i].rkey;
        }
        entry->backends |= old->backends;
        entry->stamp = old->stamp;
    }
    struct region *region = copy_entry(entry, rkeys);
    if (!region)
        return FAIL_NO_MEMORY("a peer's regions");
    if (old) {
        region_map_remove(&peer->regions, old);
        free(old);
    } else {
        bool is_new;
        kvf_status status = known_serials_add(&peer->serials, region, &is_new);
        if (status || !is_new) {
            free(region);
            return status;
        }
    }
    region_map_insert(&peer->regions, region);
    return KVF_OK;
}

static kvf_status merge_regions(const kvf_agent *agent, struct peer *peer, struct import *import)
{
    struct region_map *map = &peer->regions;
    struct blob *blob = &import->blob;
    kvf_status status = KVF_OK;
    pthread_rwlock_wrlock(&map->lock);
    for (uint64_t i = 0; !status && i < blob->dead_count; i++)
        status = known_serials_forget(&peer->serials, blob_read_dead(&blob->dead), map);
    if (!status)
        status = region_map_reserve(map, blob->region_count);
    for (uint64_t i = 0; !status && i < blob->region_count; i++) {
        struct region entry = {.registrations = 1, .handle_count = agent->backend_count};
        struct kvf_bytes rkeys[MAX_BACKENDS] = {0};
        read_entry(import, &entry, rkeys);
        if (entry.read_only)
            atomic_store(&peer->had_read_only_region, true);
        status = merge_entry(peer, &entry, rkeys);
    }
    pthread_rwlock_unlock(&map->lock);
    return status;
}

static kvf_status add_addresses(struct peer *peer, struct import *import)
{
    for (size_t i = 0; i < import->blob.backend_count; i++) {
        struct backend *backend = import->ours[i];
        struct blob_backend *theirs = &import->blob.backends[i];
        if (!backend || !theirs->port_count || peer->endpoints[backend->index])
            continue;
        kvf_status status = peer_add_endpoints(peer, backend, theirs);
        if (status)
            return status;
    }
    if (!peer->backends)
        return KVF_FAIL(KVF_ERR_NOT_FOUND,
                        "peer '%s' is new, and its metadata was exported without addresses",
                        import->blob.name);
    return KVF_OK;
}

static kvf_status update_peer(const kvf_agent *agent, struct peer *peer, struct import *import)
{
    kvf_status status = add_addresses(peer, import);
    if (status)
        return status;
    atomic_store(&peer->shared.broken, false);
    return merge_regions(agent, peer, import);
}

/* Makes a peer that has its addresses, but no regions yet. */
static kvf_status make_peer(kvf_agent *agent, struct import *import, struct peer **peer_out)
{
    struct peer *peer;
    kvf_status status = peer_new(agent, import->blob.name, import->blob.instance, &peer);
    if (status)
        return status;
    peer->on_this_host = import->blob.host == agent->host;
    peer->shared.shares_kernel = peer->on_this_host && agent->host;
    peer->started_ns = import->blob.started_ns;
    status = add_addresses(peer, import);
    if (status)
        peer_drop(peer);
    else
        *peer_out = peer;
    return status;
}

/* Clocks differ between hosts, so an agent that seems older but answers is the successor. */
static kvf_status check_successor(kvf_agent *agent, struct peer *known, struct peer *newcomer)
{
    bool is_alive = false;
    kvf_status status = peer_probe(agent, known, &is_alive);
    if (!status && is_alive)
        return KVF_FAIL(KVF_ERR_NAME_TAKEN,
                        "the metadata is of another agent named '%s' than the known one, which is "
                        "still alive. Give each agent its own name, or remove that peer first",
                        known->shared.name);
    if (status || newcomer->started_ns >= known->started_ns)
        return status;
    status = peer_probe(agent, newcomer, &is_alive);
    if (!status && !is_alive)
        return KVF_FAIL(KVF_ERR_NAME_TAKEN,
                        "the metadata is of an older agent named '%s' than the known one, and that "
                        "agent does not answer",
                        known->shared.name);
    return status;
}

/* Updates or inserts the blob's peer, under peers_lock. Another agent of that name gives
 * KVF_IN_PROGRESS, unless it is `dead`, which is then replaced. *namesake_out is a reference to
 * that other agent in both cases. */
static kvf_status enter_peer(kvf_agent *agent, struct import *import, const struct peer *dead,
                             struct peer **namesake_out)
{
    struct peer *known = agent_find_peer(agent, import->blob.name);
    if (known && known->shared.instance == import->blob.instance)
        return update_peer(agent, known, import);
    if (known && known != dead) {
        peer_hold(&known->shared);
        *namesake_out = known;
        return KVF_IN_PROGRESS;
    }

    struct peer *peer;
    kvf_status status = make_peer(agent, import, &peer);
    if (status)
        return status;
    status = merge_regions(agent, peer, import);
    if (status) {
        peer_drop(peer);
        return status;
    }
    if (known)
        list_remove(&known->node);
    list_append(&agent->peers, &peer->node);
    *namesake_out = known;
    return KVF_OK;
}

/* Replaces *namesake, a reference or NULL, by the one that is in the way, if any. */
static kvf_status try_to_add(kvf_agent *agent, struct import *import, struct peer **namesake)
{
    struct peer *found = NULL;
    pthread_mutex_lock(&agent->peers_lock);
    kvf_status status = agent_check_open(agent);
    if (!status)
        status = enter_peer(agent, import, *namesake, &found);
    pthread_mutex_unlock(&agent->peers_lock);
    if (*namesake)
        peer_drop(*namesake);
    *namesake = status == KVF_IN_PROGRESS ? found : NULL;
    if (!status && found) {
        peer_retire(agent, found, "has restarted, so what was prepared for it must be made again");
        agent_fence_peer(agent, import->blob.name);
    }
    return status;
}

static kvf_status add_peer(kvf_agent *agent, struct import *import, bool may_wait)
{
    if (strcmp(import->blob.name, agent->shared.name) == 0)
        return KVF_FAIL(KVF_ERR_INVALID, "the metadata names '%s', which is this agent's own name",
                        import->blob.name);
    kvf_status status = match_backends(agent, import);

    /* Another thread may change the table during a probe. */
    struct peer *namesake = NULL;
    while (!status && (status = try_to_add(agent, import, &namesake)) == KVF_IN_PROGRESS &&
           may_wait) {
        assert(namesake);
        struct peer *newcomer;
        status = make_peer(agent, import, &newcomer);
        if (!status) {
            status = check_successor(agent, namesake, newcomer);
            peer_drop(newcomer);
        }
    }
    if (namesake)
        peer_drop(namesake);
    return status;
}

static kvf_status import_blob(kvf_agent *agent, struct kvf_bytes blob, bool may_wait,
                              char **name_out)
{
    struct import import = {0};
    char *name = NULL;
    kvf_status status = blob.length && !blob.data ? FAIL_NULL(blob) : agent_check_open(agent);
    if (!status)
        status = blob_parse(blob, &import.blob);
    if (!status && name_out) {
        name = strdup(import.blob.name);
        status = name ? KVF_OK : FAIL_NO_MEMORY("a peer's name");
    }
    if (!status)
        status = add_peer(agent, &import, may_wait);
    if (!status && name_out)
        *name_out = name;
    else
        free(name);
    return status;
}

kvf_status kvf_peer_add(kvf_agent *agent, const void *blob, size_t length, char **name_out)
{
    return import_blob(agent, (struct kvf_bytes){blob, length}, true, name_out);
}

kvf_status agent_add_peer_at_once(kvf_agent *agent, struct kvf_bytes blob)
{
    return import_blob(agent, blob, false, NULL);
}

kvf_status agent_probe_blob(kvf_agent *agent, struct kvf_bytes blob, bool *is_alive_out)
{
    *is_alive_out = false;
    struct import import = {0};
    if (agent_check_open(agent) || blob_parse(blob, &import.blob) ||
        import.blob.instance == agent->shared.instance || match_backends(agent, &import))
        return KVF_OK;
    struct peer *peer;
    kvf_status status = make_peer(agent, &import, &peer);
    if (!status) {
        status = peer_probe(agent, peer, is_alive_out);
        peer_drop(peer);
    }
    return status == KVF_ERR_NOT_FOUND ? KVF_OK : status; /* it has no addresses */
}

uint64_t agent_started_ns(const kvf_agent *agent)
{
    return agent->started_ns;
}

kvf_status agent_remove_started(kvf_agent *agent, const char *name, uint64_t started_ns)
{
    struct peer *peer;
    kvf_status status = agent_hold_peer(agent, name, &peer);
    if (status)
        return status;
    status = peer->started_ns == started_ns
                 ? agent_remove_instance(agent, name, peer->shared.instance)
                 : KVF_FAIL(KVF_ERR_NOT_FOUND, "peer '%s' is another agent of that name", name);
    peer_drop(peer);
    return status;
}
