/* An endpoint is one worker's view of one peer. Requests and notifications enter through it. */
#ifndef KVF_CONN_ENDPOINT_H
#define KVF_CONN_ENDPOINT_H

#include "conn/agent.h"

enum conn_role {
    ROLE_MAIN, /* over shared memory where that works, and otherwise over the network */
    ROLE_RMA,  /* over the network to a peer on this host, for GPU memory that cannot be mapped */
    ROLES
};

/* A running average of what requests have taken. Written under the worker's lock. */
struct ewma {
    atomic_uint_least64_t mean, deviation;
};

struct endpoint {
    struct peer_state *peer;
    struct worker *worker;
    struct kvf_bytes network_address, same_host_address;
    const char *why_not_shared; /* static; NULL where shared memory is tried first */
    bool is_first;              /* of the peer's, so that standalone notifications take it */
    bool is_optional;           /* only stripes take it, and the first can stand in */
    struct ewma latency_ns, picoseconds_per_byte;

    /* Under the worker's lock. Each connection is opened on demand. */
    struct conn *conns[ROLES];
    bool retired;
};

/* Any thread. The request runs on its endpoint's worker, once its dependency is met. */
void request_submit(struct request *request);
/* Any thread. If it is running, it ends as soon as no NIC or GPU uses its memory. */
void request_cancel(struct request *request);
/* Any thread. Queues a standalone notification. */
kvf_status endpoint_notify(struct endpoint *endpoint, const void *message, size_t length);

/* ---- Under the worker's lock ---- */

/* As request_submit(), at once. */
void request_start(struct request *request);
/* Sets the figures of its link. Adds to the stats the time that an unanswered frame has been known
 * to be at the peer. */
void request_read_link(const struct request *request, uint64_t now_ns, struct request_stats *stats,
                       struct link_figures *figures);
/* Afterwards conns[role] is there, although it may not be established. */
kvf_status endpoint_connect(struct endpoint *endpoint, enum conn_role role);
/* Fails its requests and refuses later ones. Its connections close once their notifications have
 * arrived. */
void endpoint_retire(struct endpoint *endpoint, kvf_status status, const char *why);

#endif
