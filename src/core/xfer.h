/* The user's handle of a request. */
#ifndef KVF_CORE_XFER_H
#define KVF_CORE_XFER_H

#include "core/peer.h"
#include "memory/reach.h"

/* A request's state is a status, offset to be positive, and while it runs two bits: for sleeping
 * waiters, and for kvf_xfer_watch(). */
#define STATE_OF(status) ((unsigned)((status) + 128))
#define STATE_WAITERS 0x100U
#define STATE_WATCHED 0x200U
#define STATE_FLAGS (STATE_WAITERS | STATE_WATCHED)

#define MAX_STRIPES 8

struct kvf_xfer {
    atomic_uint state;    /* a futex. While it is KVF_IN_PROGRESS, `request` is the worker's */
    pthread_mutex_t lock; /* orders posting, cancelling, describing and changing */
    kvf_agent *agent;
    struct peer *peer;
    struct backend *backend;
    size_t pairs;             /* as the caller gave them */
    uint64_t descriptors;     /* after merging */
    uint64_t removals[SIDES]; /* of the region maps, when the plan was last checked */
    uint64_t post_ns, end_ns;
    atomic_uint_least64_t tag; /* with STATE_WATCHED */
    atomic_uint milestones;
    unsigned metrics_row; /* where it is counted as in flight */
    bool left_upload;     /* whose answer never came, so that the store may yet act on it */
    char *message;
    char short_message[64];
    const struct device *device; /* of the first GPU memory of ours in it, or NULL */

    struct stripe *stripes; /* or NULL */
    unsigned stripe_count;
    atomic_uint stripes_running;
    const struct request *last_stripe; /* to have ended */

    struct request request;
    struct segment segments[];
};

static inline bool state_is_running(unsigned state)
{
    return (state & ~STATE_FLAGS) == STATE_OF(KVF_IN_PROGRESS);
}

static inline kvf_status xfer_status(kvf_xfer *xfer)
{
    /* Pairs with the exchange that ends a request: whoever sees the result sees the data. */
    unsigned state = atomic_load_explicit(&xfer->state, memory_order_acquire);
    return (kvf_status)((int)(state & ~STATE_FLAGS) - 128);
}

static inline uint64_t transfer_ns(const kvf_xfer *xfer)
{
    return max_u64(xfer->end_ns - xfer->request.start_ns, xfer->post_ns);
}

/* xfer_create.c */
/* Checks the plan again, if regions have gone since it last was. Narrows *backends. */
kvf_status xfer_recheck(kvf_xfer *xfer, uint32_t *backends);
void xfer_free(kvf_xfer *xfer);

/* classify.c. Sets the request's traits, and refuses a destination that is read-only. */
kvf_status xfer_classify(kvf_xfer *xfer);

/* estimate.c. Under the worker's lock, for a request that has succeeded. */
void xfer_update_estimates(const kvf_xfer *xfer);

/* xfer_report.c. Under the lock under which the request has ended. */
void xfer_add_to_timeline(kvf_xfer *xfer);

/* stripe.c */
/* Makes no stripes where the request is better kept whole. Its endpoint is among those given. The
 * plan needs room for MAX_STRIPES more segments, since a long one may be cut. */
kvf_status stripes_prepare(kvf_xfer *xfer, struct endpoint *endpoints, unsigned endpoint_count);
void stripes_start(kvf_xfer *xfer);
void stripes_cancel(kvf_xfer *xfer);
void stripes_free(kvf_xfer *xfer);
/* NULL past the last, and if the latest post did not get as far as its stripes. */
struct request *stripe_at(kvf_xfer *xfer, unsigned index);

/* xfer_storage.c */
kvf_status check_storage_sides(const struct peer *peer, kvf_mem_type local, kvf_mem_type remote);
kvf_status xfer_prepare_storage(kvf_xfer *xfer, bool merge);

#endif
