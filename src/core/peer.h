#ifndef KVF_CORE_PEER_H
#define KVF_CORE_PEER_H

#include "core/agent.h"

struct peer {
    struct peer_state shared;
    struct list node;
    bool on_this_host;
    uint64_t started_ns;                      /* by its host's wall clock */
    atomic_uint backends;                     /* bit N publishes endpoints[N] */
    struct endpoint *endpoints[MAX_BACKENDS]; /* one for each worker */
    struct region_map regions;
    struct known_serials serials;
    atomic_bool had_read_only_region;
    unsigned metrics_row; /* the telemetry's hint, under its lock */
};

/* peer.c */
kvf_status peer_new(kvf_agent *agent, const char *name, uint64_t instance, struct peer **peer_out);
kvf_status peer_new_self(kvf_agent *agent, struct peer **peer_out);
/* `addresses` is NULL for the agent itself. */
kvf_status peer_add_endpoints(struct peer *peer, struct backend *backend,
                              const struct blob_backend *addresses);
struct peer *agent_find_peer(kvf_agent *agent, const char *name); /* under peers_lock */
kvf_status agent_hold_peer(kvf_agent *agent, const char *name, struct peer **peer_out);
/* Fails its requests, and drops the table's reference. It must be out of the table. */
void peer_retire(kvf_agent *agent, struct peer *peer, const char *why);
void agent_retire_peers(kvf_agent *agent);

static inline void peer_drop(struct peer *peer)
{
    peer_state_drop(&peer->shared);
}

/* probe.c. Waits up to two seconds for the peer to answer. Call it with no lock held. */
kvf_status peer_probe(kvf_agent *agent, struct peer *peer, bool *is_alive_out);

/* routing.c */
/* Finds the first backend of the choice that the peer has too, and that is among `usable`. */
kvf_status peer_pick_backend(const kvf_agent *agent, const struct peer *peer,
                             const struct backend_choice *choice, uint32_t usable,
                             struct backend **backend_out);
/* Finds the endpoint that all standalone notifications take, so that they keep their order. The
 * caller drops its peer. */
kvf_status agent_hold_first_endpoint(kvf_agent *agent, const char *name, const char *backends,
                                     struct endpoint **endpoint_out);

#endif
