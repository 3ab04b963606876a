/* What all of an agent's connections share, and what core asks of a worker's connections. */
#ifndef KVF_CONN_AGENT_H
#define KVF_CONN_AGENT_H

#include "base/traffic.h"
#include "conn/filter.h"
#include "conn/inbox.h"
#include "conn/peer_counts.h"
#include "device/device.h"
#include "worker/request.h"

#define MAX_PROTOCOLS 12
#define MAX_CLOSED_SESSIONS 1024 /* that each worker remembers */

struct agent_state {
    char name[KVF_MAX_NAME_BYTES + 1];
    uint64_t instance; /* knowing it is the proof of holding our metadata */
    uint64_t alias;    /* what targets know us by, so that they do not learn the instance */
    uint64_t stall_ns; /* 0: never */
    struct region_map regions;
    struct list initiators; /* under the write lock of `regions` */
    struct inbox inbox;
    atomic_uint_least64_t last_epoch;
    /* Notifications that were accepted, and will never be confirmed. */
    atomic_uint_least64_t total_losses;
    struct peer_counts unreported_losses;
    atomic_uint_least64_t unnamed_losses; /* for lack of memory; any peer's may be among them */
    struct device_set devices;
    atomic_bool warned_of_fallback, warned_of_staging, warned_of_copies;
    _Atomic(struct traffic_sink *) traffic_sink; /* or NULL */

    /* Tables that core hands down. Each ends with NULL. */
    const struct proto_ops *const *protocols;
    const struct filter_ops *const *filters;
    /* The event loop's ways into a connection, for the files that the loop itself calls. */
    bool (*progress_conn)(struct task *task);
    void (*tick_conn)(struct timer *timer);

    char *secret; /* or NULL */
    uint64_t handshake_ns;
    uint64_t max_connections;
    atomic_uint_least64_t connections; /* admitted ones */
    struct peer_counts revoked;        /* the names of initiators that may not connect */
};

/* A target, as all our connections to it see it. */
struct peer_state {
    char name[KVF_MAX_NAME_BYTES + 1];
    uint64_t instance;
    struct region_map *regions;
    bool is_self;
    bool shares_kernel;         /* for certain: both sides can read its boot id */
    _Atomic(const char *) gone; /* NULL, or why it takes no more requests */

    /* See fence.c. WRITE frames carry `epoch`. The target has confirmed that it drops all frames
     * older than `fenced_epoch`. */
    atomic_uint_least64_t epoch, fenced_epoch;
    pthread_mutex_t fence_lock;        /* taken last; held to change the next three */
    struct list fencing_conns;         /* with a cancel that the target has yet to confirm */
    uint64_t oldest_orphan;            /* the first such cancel on a connection that broke, or 0 */
    atomic_uint_least64_t last_cancel; /* 0 once all are confirmed */
    atomic_uint_least64_t blocked_ns;  /* when a WRITE last waited for another connection's fence */
    atomic_uint cancelled_requests;    /* whose owners can still ask whether they are fenced */

    atomic_bool broken;
    atomic_size_t queued_notif_bytes;
    atomic_uint refused_conns; /* whose notifications wait for room in its inbox */
    atomic_uint references;
    void (*free)(struct peer_state *peer);
};

static inline void peer_hold(struct peer_state *peer)
{
    atomic_fetch_add(&peer->references, 1);
}

static inline void peer_state_drop(struct peer_state *peer)
{
    if (atomic_fetch_sub(&peer->references, 1) == 1)
        peer->free(peer);
}

/* The value of `gone` for the peers of a closed agent. */
extern const char agent_is_closed[];
kvf_status peer_check_present(const struct peer_state *peer);

/* Whether nothing can land any more of the WRITEs that were cancelled up to that epoch. */
bool fence_has_passed(struct peer_state *peer, uint64_t epoch);

kvf_status admission_configure(struct agent_state *agent); /* once stall_ns is set */

/* For progress_conn and tick_conn. */
bool conn_progress(struct task *task);
void conn_tick(struct timer *timer);

/* ---- Under the worker's lock. Most are for agent_visit_workers() ---- */

struct conn_query {
    const char *peer;
    uint64_t before_ns;
};

/* Ends the connections from initiators of that name. Returns whether one's writes may still land.
 */
bool conns_dismiss(struct worker *worker, struct conn_query query);

/* Drops the WRITE frames that initiators of that name have sent so far. A live initiator sends its
 * frames again. Returns whether there is such an initiator. */
bool conns_fence_initiator(struct worker *worker, struct conn_query query);
/* After that fence: whether a NIC or a GPU can still write for an initiator that may be dead. */
bool conns_await_initiator(struct worker *worker, struct conn_query query);
/* Ends the connections of such initiators. Returns whether a GPU may write for one all the same. */
bool conns_abandon_initiator(struct worker *worker, struct conn_query query);

/* Whether any notification that was accepted before then is unconfirmed: to that peer, or with NULL
 * to any. It asks their targets to confirm them at once. */
bool conns_flush_notifs(struct worker *worker, struct conn_query query);

/* Recalls all leases. Returns whether one is still held, or a retired connection is still
 * delivering or draining. */
bool conns_linger(struct worker *worker, struct conn_query query);

/* Asks peers to give up their leases: all, or those on regions that are recalled. */
void conns_recall_leases(struct worker *worker, bool all);

void conns_close_all(struct worker *worker);

#endif
