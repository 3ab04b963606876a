/* An event loop that owns ports, connections and timers. It runs under its lock: on its progress
 * thread, or on a caller that polls. */
#ifndef KVF_WORKER_WORKER_H
#define KVF_WORKER_WORKER_H

#include "base/codec.h"
#include "base/list.h"
#include "sys/poller.h"
#include "worker/placement.h"
#include "worker/scan.h"
#include "worker/timer.h"

#include <pthread.h>
#include <stdatomic.h>

/* With this many or fewer, a thread that spins takes its core from one that works. */
#define SCARCE_CPUS 4
#define TICK_NS (50 * MILLISECOND)

enum {
    PORT_NETWORK,
    PORT_SAME_HOST,
    PORT_OWN_TCP,
    PORTS
};

/* One transport on one worker. */
struct kvf_port {
    struct worker *worker;
    struct kvf_carrier_ops transport;
    const char *description_suffix; /* NULL, or what follows a channel's description */
    void *state;                    /* NULL while closed */
    struct kvf_bytes address;
    size_t conn_count, pending_count;
    struct timer tick;
};

/* Work that any thread hands over without the lock. `take` runs under it. */
struct submission {
    struct submission *next;
    void (*take)(struct submission *submission);
    struct list node; /* while it is among the worker's `blocked` */
};

/* Runs in each round while it is among the worker's tasks. It returns whether it did any work, and
 * may remove and free itself. */
struct task {
    struct list node;
    bool (*progress)(struct task *task);
};

struct worker_config {
    struct agent_state *agent;
    const char *agent_name, *backend_name;
    unsigned backend_index;
    bool has_two_addresses;          /* its transport's and TCP's; see core/own_tcp.h */
    const char *ipc_disabled_reason; /* NULL, or the setting that forbids CUDA IPC */
    bool wants_help;                 /* from callers that poll */
    struct placement placement;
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
    uint64_t now_ns, polled_ns;
    uint64_t worked_ns;     /* when the latest round that did any work began */
    uint64_t sleep_ns;      /* the longest that the ports allow, while they are being armed */
    bool must_poll;         /* for a GPU or another worker, which no descriptor announces */
    bool holds_up_peer;     /* which runs on this CPU; until the thread has slept */
    bool is_behind;         /* the latest round that a post took found work */
    const void *last_block; /* that was copied; the thread follows it to its NUMA node */
    struct list tasks;
    struct list blocked; /* submissions that wait for a dependency, and are taken again */
    struct scan blocked_scan;
    struct timer_queue timers;
    struct kvf_watch timerfd;
    uint64_t timerfd_ns; /* when it expires, or NEVER */
    struct worker_config config;
    struct kvf_port ports[PORTS];
    struct poller poller;

    /* For src/conn. */
    struct list conns;
    uint64_t next_trim_ns;
    struct session_log *closed_sessions; /* from malloc, or NULL */
    bool withholds_leases, is_closing;   /* the first and the last step of closing the agent */
};

/* Whatever the results of these three, worker_close() and then worker_destroy() must follow. */
kvf_status worker_open(struct worker *worker, const struct worker_config *config);
kvf_status worker_open_port(struct worker *worker, unsigned index,
                            const struct kvf_carrier_ops *transport, void *backend);
kvf_status worker_start_thread(struct worker *worker);

/* Stops the thread, has `end_tasks` tell the tasks to end, and runs them until they have.
 * Afterwards the worker still takes submissions, which find it closed. */
void worker_close(struct worker *worker, void (*end_tasks)(struct worker *));
void worker_destroy(struct worker *worker);

/* Locking brings `now_ns` up to date and takes all earlier submissions. Unlocking wakes the thread
 * to see to what changed. */
void worker_lock(struct worker *worker);
void worker_unlock(struct worker *worker);

/* Under the lock. Sets the timer for the next 50 ms tick, unless it is set. Ticks are aligned, so
 * that one wake-up serves all connections. */
void worker_set_tick(struct worker *worker, struct timer *timer);
/* Under the lock. Returns whether there were any. */
bool worker_take_submissions(struct worker *worker);

/* If `run_now` is not NULL and the worker is free, the caller runs that under the lock. */
void worker_submit(struct worker *worker, struct submission *submission, void (*run_now)(void *),
                   void *argument);

/* Whether the calling thread polls in a tight loop, which a post begins. */
bool caller_is_spinning(void);

/* Runs one round, if the worker wants help and is free. Returns whether that did any work. */
bool worker_help(struct worker *worker);

/* The caller stops helping. */
void worker_hand_back(struct worker *worker);

/* For a worker without a thread: leaves wake_fd or the poller readable whenever there is work. */
void worker_step_and_arm(struct worker *worker);

#endif
