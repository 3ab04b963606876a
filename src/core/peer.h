#ifndef KVF_CORE_PEER_H
#define KVF_CORE_PEER_H

#include "core/agent.h"

/* A running average of what requests have taken. Written under the worker's lock. */
struct pace {
    atomic_uint_least64_t mean, deviation;
};

/* One worker's way to one peer. Its link and `retired` are under the worker's lock. */
struct lane {
    struct peer *peer;
    struct backend *backend;
    struct worker *worker;
    struct port_addresses addresses;
    kvf_link *link;
    bool retired;
    bool needs_hardware; /* for memory that only the backend can move */
    struct pace latency_ns, picoseconds_per_byte;
};

struct peer {
    struct relay_peer shared;
    struct list node;
    bool is_self, on_this_host;
    uint64_t started_ns;               /* by its host's wall clock */
    _Atomic(const char *) gone;        /* NULL, or why it takes no more requests */
    atomic_uint backends;              /* bit N publishes lanes[N] */
    struct lane *lanes[MOST_BACKENDS]; /* one for each worker, and then those that need hardware */
    struct region_map regions;
    uint64_t loads; /* of its metadata */
    atomic_bool had_read_only_region;
};

/* peer.c */
kvf_status peer_new(kvf_agent *agent, const char *name, uint64_t instance, struct peer **peer_out);
kvf_status peer_new_self(kvf_agent *agent, struct peer **peer_out);
/* `addresses` is NULL for the agent itself. */
kvf_status peer_add_lanes(struct peer *peer, struct backend *backend,
                          const struct blob_backend *addresses);
struct peer *agent_find_peer(kvf_agent *agent, const char *name); /* under peers_lock */
kvf_status agent_hold_peer(kvf_agent *agent, const char *name, struct peer **peer_out);
kvf_status peer_check_present(const struct peer *peer);
/* Fails its requests, and drops the table's reference. It must be out of the table. */
void peer_retire(struct peer *peer, const char *why);
void agent_retire_peers(kvf_agent *agent);

static inline unsigned lane_count(const struct backend *backend)
{
    return 2 * backend->worker_count;
}

static inline void peer_drop(struct peer *peer)
{
    relay_peer_drop(&peer->shared);
}

/* probe.c. Waits up to two seconds for the peer to answer. Call it with no lock held. */
kvf_status peer_probe(kvf_agent *agent, struct peer *peer, bool *is_alive_out);

/* routing.c */
/* The first backend of the choice that the peer has too, and that is among `usable`. */
kvf_status peer_pick_backend(const kvf_agent *agent, const struct peer *peer,
                             const struct backend_choice *choice, uint32_t usable,
                             struct backend **backend_out);
/* The first lane, which all standalone notifications take so that they keep their order.
 * The caller drops the lane's peer. */
kvf_status agent_hold_first_lane(kvf_agent *agent, const char *name, const char *backends,
                                 struct lane **lane_out);
/* NULL, or why the lane cannot use shared memory. */
const char *lane_why_not_shared(const struct lane *lane);
/* Under the worker's lock. Afterwards the lane has a link. */
kvf_status lane_connect(struct lane *lane);
/* Under the worker's lock. Starts the job, or ends it with the reason why not. */
void lane_start(struct lane *lane, struct job *job);

static inline bool lane_is_ready(const struct lane *lane)
{
    return lane->link && link_is_ready(lane->link);
}

#endif
