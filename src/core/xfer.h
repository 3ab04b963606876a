#ifndef KVF_CORE_XFER_H
#define KVF_CORE_XFER_H

#include "core/peer.h"
#include "memory/cuda/gate.h"

/* A request's state is a status, offset to be positive, and a bit for sleeping waiters. */
#define STATE_OF(status) ((unsigned)((status) + 128))
#define STATE_WAITERS 0x100U

#define FAIL_CANCELLED() KVF_FAIL(KVF_ERR_CANCELED, "the request was cancelled")

struct kvf_xfer {
    atomic_uint state;    /* a futex. While it is KVF_IN_PROGRESS, `job` is the worker's */
    pthread_mutex_t lock; /* orders posting, cancelling, describing and changing */
    kvf_agent *agent;
    struct peer *peer;
    struct backend *backend;
    struct lane *lane;        /* NULL for storage, */
    struct errand *errand;    /* which has this instead */
    struct spread *spread;    /* or NULL */
    size_t pairs;             /* as the caller gave them */
    uint64_t descriptors;     /* after merging */
    uint64_t removals[SIDES]; /* of the region maps, when the plan was last checked */
    uint64_t start_ns, post_ns, end_ns;
    atomic_uint milestones;
    bool is_typical;  /* its time will be that of moving host memory, and nothing else */
    bool is_spread;   /* in this post */
    bool left_upload; /* whose answer never came, so that the store may yet act on it */
    char *message;
    char short_message[64];
    cuda_context gpu_context; /* of the first GPU memory of ours in it, or NULL */
    struct gate gate;
    struct submission submission;
    uint64_t allowed_ns; /* for each post; 0: no deadline */
    struct alarm deadline;
    struct job job;
    struct segment segments[];
};

static inline kvf_status xfer_status(kvf_xfer *xfer)
{
    /* Pairs with the exchange that ends a request: whoever sees the result sees the data. */
    unsigned state = atomic_load_explicit(&xfer->state, memory_order_acquire);
    return (kvf_status)((int)(state & ~STATE_WAITERS) - 128);
}

static inline struct region_map *xfer_regions(const kvf_xfer *xfer, enum side side)
{
    return side == LOCAL ? &xfer->agent->shared.regions : xfer->peer->shared.regions;
}

/* Checks the plan again, if regions have gone since it last was. Narrows *backends. */
kvf_status xfer_recheck(kvf_xfer *xfer, uint32_t *backends);

/* Sets the job's traits, and refuses a destination that is read-only. */
kvf_status xfer_survey(kvf_xfer *xfer, const struct backend *backend);

/* Under the worker's lock, for a request that has succeeded. */
void xfer_learn_pace(const kvf_xfer *xfer);

/* Sets the reason. */
kvf_status xfer_missed_deadline(const kvf_xfer *xfer);
/* Sets the alarm, if the request has a deadline and the alarm is not set yet. */
void xfer_set_deadline(const kvf_xfer *xfer, struct worker *worker, struct alarm *alarm,
                       void (*ring)(struct alarm *));

/* xfer_storage.c */
kvf_status check_storage_sides(const struct peer *peer, kvf_mem_type local, kvf_mem_type remote);
kvf_status xfer_make_errand(kvf_xfer *xfer, bool merge);

void xfer_free(kvf_xfer *xfer);

#endif
