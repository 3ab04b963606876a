/* Locks are taken in this order: a request's, the agent's setup_lock, its peers_lock, a worker's,
 * the local region map's, a peer's region map's. */
#ifndef KVF_CORE_AGENT_H
#define KVF_CORE_AGENT_H

#include "conn/endpoint.h"
#include "core/own_tcp.h"
#include "core/watch.h"
#include "metadata/serials.h"
#include "storage/storage.h"
#include "sys/fork.h"
#include "telemetry/telemetry.h"

struct backend {
    const struct backend_type *type;
    unsigned index;
    kvf_options *options;
    void *state;
    bool opened;
    const char *shm_disabled_reason;
    struct own_tcp own_tcp;
    struct storage *storage; /* in place of workers, for a storage backend */
    bool lacks_cores;        /* so that a caller that spins would slow it */

    /* The last `pool_size` workers take requests of `pool_threshold` descriptors and more. */
    struct worker *workers;
    unsigned worker_count, pool_size;
    bool shards_by_peer; /* a peer has one worker, where otherwise a calling thread has */
    uint64_t pool_threshold;
    atomic_uint pool_turn;
};

struct kvf_agent {
    struct agent_state shared;
    atomic_uint references; /* the handle, lists and requests */
    atomic_bool closed;
    unsigned forks; /* process_forks when it was made */
    uint64_t host;
    uint64_t started_ns; /* since 1970 */
    uint32_t flags;
    unsigned cpus;     /* that it may count on */
    uint64_t pack_mib; /* of buffers, for each GPU */
    bool threaded, same_host, cuda_ipc, numa;
    char *socket_dir;            /* or NULL */
    struct telemetry *telemetry; /* NULL without an exporter */
    struct timeline *timeline;   /* NULL without KVFERRY_TRACE_FILE */
    struct watches watches;

    /* Held to add a backend, register, deregister, export and close. */
    pthread_mutex_t setup_lock;
    struct backend *backends[MAX_BACKENDS];
    atomic_uint backend_count; /* publishes the entries below it */
    uint64_t last_serial;
    struct dead_serials dead_serials;
    int epoll_fd;
    struct service *services; /* listeners that follow the backends' interfaces */

    pthread_mutex_t peers_lock;
    struct list peers;
    struct peer *self;
};

/* Indices into the agent's backends, best first. */
struct backend_choice {
    unsigned count;
    uint8_t order[MAX_BACKENDS];
    uint32_t mask;
};

/* protocols.c. Both end with NULL. */
extern const struct proto_ops *const protocols[];
extern const struct filter_ops *const filters[];

/* access.c */
kvf_status agent_check_open(const kvf_agent *agent);
kvf_status agent_lock_setup(kvf_agent *agent); /* fails, unlocked, when it is closed */
static inline bool agent_is_inherited(const kvf_agent *agent)
{
    return agent->forks != process_forks;
}
kvf_status agent_check_ours(const kvf_agent *agent);

/* Visits every worker of every backend. Start with a zeroed walk. */
struct worker_walk {
    unsigned backend, worker;
};
struct worker *agent_next_worker(const kvf_agent *agent, struct worker_walk *walk);

/* agent.c */
void agent_hold(kvf_agent *agent);
void agent_drop(kvf_agent *agent);

/* Passes on the result of a public call, after counting it if it is an error. */
static inline kvf_status agent_result(const kvf_agent *agent, kvf_status status)
{
    return agent ? telemetry_count_error(agent->telemetry, status) : status;
}

/* backend.c */
kvf_status agent_choose_backends(const kvf_agent *agent, const char *names,
                                 struct backend_choice *choice);
/* The same, without storage backends. */
kvf_status agent_choose_network(const kvf_agent *agent, const char *names,
                                struct backend_choice *choice);
void backend_stop(struct backend *backend);
void backend_close(struct backend *backend); /* once its registrations are gone */
void backend_free(struct backend *backend);

/* The endpoints to a peer that may carry a request, and which of them comes first. */
struct endpoint_choice {
    unsigned start, count, first;
};
struct endpoint_choice backend_pick_endpoints(struct backend *backend, uint64_t descriptors);

/* ports.c. Needs setup_lock. */
void backend_log_ports(const kvf_agent *agent, struct backend *backend);

/* region_life.c. Both need setup_lock. */
kvf_status agent_create_region(kvf_agent *agent, kvf_mem_type type, struct kvf_desc desc,
                               const char *name, uint32_t backends, bool read_only,
                               struct region **region_out);
void agent_release_region(kvf_agent *agent, struct region *region);

/* pools.c. Both need setup_lock. Without a pool, small blocks are not packed. */
void agent_provide_pool(kvf_agent *agent, const struct region *region);
void agent_free_pools(kvf_agent *agent);

/* storage.c. All need setup_lock. */
kvf_status backend_open_storage(kvf_agent *agent, struct backend *backend);
kvf_status agent_open_file(kvf_agent *agent, struct region *region, const char *name,
                           uint32_t backends);

/* registration.c */
void agent_deregister_all(kvf_agent *agent);

/* notification.c */
kvf_status check_notification(const void *message, size_t length);

/* progress.c */
kvf_status agent_watch_backend(kvf_agent *agent, const struct backend *backend);
bool agent_help(kvf_agent *agent);
void agent_hand_back(kvf_agent *agent);
/* Lets workers get on for a moment. Without threads it does their work, or sleeps until there is
 * some, but never past the deadline. */
void agent_idle(kvf_agent *agent, uint64_t deadline_ns);

typedef bool worker_visitor(struct worker *worker, struct conn_query query);
/* Calls `visit` under each worker's lock, and returns whether it was true for any. */
bool agent_visit_workers(kvf_agent *agent, worker_visitor *visit, struct conn_query query);
/* Repeats that until it is true for none. Returns false if the deadline comes first. */
bool agent_await_workers(kvf_agent *agent, worker_visitor *is_pending, struct conn_query query,
                         uint64_t deadline_ns);

#endif
