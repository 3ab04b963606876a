/* A worker owns ports and links, and advances them under its lock: on its progress thread, or on
 * a caller that polls. */
#ifndef KVF_CORE_WORKER_H
#define KVF_CORE_WORKER_H

#include "core/own_tcp.h"
#include "core/placement.h"
#include "relay/relay.h"

/* With this many or fewer, a thread that spins takes its core from one that works. */
#define SCARCE_CPUS 4

enum {
    PORT_NETWORK,
    PORT_SAME_HOST,
    PORT_OWN_TCP,
    PORTS
};

/* Work that any thread hands over without the lock. `take` runs under it. */
struct submission {
    struct submission *next;
    void (*take)(struct submission *submission);
    struct list node; /* while it is among the worker's `gated` */
};

/* Rings under the lock, at the first tick after it is due, unless it has left the list by then. */
struct alarm {
    struct list node;
    uint64_t due_ns;
    void (*ring)(struct alarm *alarm);
};

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): its two halves share no cache line */
struct worker {
    /* Touched by callers without the lock. */
    _Atomic(struct submission *) submissions;
    atomic_uint_least64_t helped_ns; /* when a caller last did the thread's work */
    atomic_uint lock_waiters;
    atomic_uint standby; /* a futex; nonzero while the thread stands back */
    atomic_bool asleep, stopping, closed;
    bool has_thread, wants_help;
    int wake_fd;

    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    pthread_t thread;
    struct kvf_watch timer;
    uint64_t timer_ns; /* what it was last set to; 0 once it has expired */
    uint64_t polled_ns;
    struct placement placement;
    struct list
        gated; /* submissions that wait for the application's GPU work, and are taken again */
    struct list alarms;
    struct kvf_port ports[PORTS];
    struct writer address; /* as last exported, where it has two parts; under the setup lock */
    struct relay relay;
};

struct worker_config {
    struct relay_agent *agent;
    const struct backend_type *type;
    void *backend;
    const struct own_tcp *own_tcp;
    unsigned backend_index;
    unsigned cpus;
    int devices_node;
    bool same_host, threaded, numa;
    const char *cuda_ipc_veto;
};

/* Whatever the result, worker_close() and then worker_destroy() must follow. */
kvf_status worker_open(struct worker *worker, const struct worker_config *config);
/* Afterwards it still takes submissions, which find it closed. */
void worker_close(struct worker *worker);
void worker_destroy(struct worker *worker);

/* Locking takes all earlier submissions. Unlocking wakes the thread to see to what changed. */
void worker_lock(struct worker *worker);
void worker_unlock(struct worker *worker);

void worker_set_alarm(struct worker *worker, struct alarm *alarm); /* under the lock */

/* Where `start_now` points at a link that is ready, and the worker is free, this sends a frame. */
void worker_submit(struct worker *worker, struct submission *submission,
                   kvf_link *const *start_now);

/* Whether the calling thread polls in a tight loop, which a post begins. */
bool caller_is_spinning(void);

/* Does one round of the worker's work, if it wants help and is free. Returns whether any was done.
 */
bool worker_help(struct worker *worker);

/* The caller stops helping. */
void worker_hand_back(struct worker *worker);

/* For a worker without a thread: leaves wake_fd or the poller readable whenever there is work. */
void worker_step_and_arm(struct worker *worker);

#endif
