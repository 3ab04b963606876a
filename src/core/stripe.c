/* A large request in stripes, each a child request on another worker. Its notification follows them
 * all, on the endpoint that the whole would have taken, and so keeps its order with others. */
#include "core/xfer.h"

#include <stdio.h>
#include <stdlib.h>

/* Enough that waking another thread is a small share of its time. */
#define MIN_STRIPE_BYTES (2 * MIB)

/* A GPU moves the bytes itself, and leaves a worker only the blocks to list. */
#define MIN_GPU_STRIPE_BYTES (8 * MIB)
#define MIN_GPU_STRIPE_BLOCKS 4096

struct stripe {
    struct endpoint *endpoint;
    struct plan plan;
    struct request request;
    bool awaits_rerun;
};

static void cut_segment(struct plan *plan, size_t index, uint64_t kept)
{
    struct segment *cut = plan->segments + index;
    memmove(cut + 1, cut, (plan->count++ - index) * sizeof *cut);
    cut->length = kept;
    cut[1].length -= kept;
    for (enum side side = LOCAL; side < SIDES; side++)
        cut[1].address[side] += kept;
    plan->shortest = min_u64(plan->shortest, min_u64(kept, cut[1].length));
}

/* Returns about `wanted` bytes, from segment `first` on. */
static struct plan take_share(struct plan *plan, size_t first, uint64_t wanted)
{
    size_t end = first;
    uint64_t bytes = 0;
    while (end < plan->count && bytes < wanted)
        bytes += plan->segments[end++].length;
    if (bytes > wanted + wanted / 16) {
        cut_segment(plan, end - 1, plan->segments[end - 1].length - (bytes - wanted));
        bytes = wanted;
    }
    struct plan share = *plan;
    share.segments += first;
    share.count = end - first;
    share.bytes = bytes;
    return share;
}

kvf_status stripes_prepare(kvf_xfer *xfer, struct endpoint *endpoints, unsigned endpoint_count)
{
    struct plan *plan = &xfer->request.plan;
    size_t count = plan->bytes / MIN_STRIPE_BYTES;
    if (request_uses_gpu(&xfer->request))
        count = min_u64(count, max_u64(plan->bytes / MIN_GPU_STRIPE_BYTES,
                                       plan->count / MIN_GPU_STRIPE_BLOCKS));
    count = min_u64(count, min_u64(endpoint_count, MAX_STRIPES));
    /* Within one agent two blocks may share a destination, and then their order matters. */
    if (count < 2 || !xfer->agent->threaded || xfer->peer->shared.is_self)
        return KVF_OK;
    xfer->stripes = calloc(count, sizeof *xfer->stripes);
    if (!xfer->stripes)
        return FAIL_NO_MEMORY("a request");
    xfer->stripe_count = (unsigned)count;

    kvf_status status = KVF_OK;
    size_t taken = 0;
    uint64_t left = plan->bytes;
    for (size_t i = 0; !status && i < count; i++) {
        struct stripe *stripe = &xfer->stripes[i];
        stripe->endpoint =
            &endpoints[((size_t)(xfer->request.endpoint - endpoints) + i) % endpoint_count];
        stripe->plan = stripe->request.plan = take_share(plan, taken, left / (count - i));
        status = request_alloc_child(&stripe->request);
        taken += stripe->plan.count;
        left -= stripe->plan.bytes;
    }
    return status;
}

void stripes_free(kvf_xfer *xfer)
{
    for (unsigned i = 0; i < xfer->stripe_count; i++)
        free(xfer->stripes[i].request.child);
    free(xfer->stripes);
}

/* Its connection was not to be had, as when either side is short of descriptors. */
static bool was_refused(const struct stripe *stripe)
{
    const struct request *request = &stripe->request;
    return stripe->endpoint->is_optional && !request->operations &&
           (request->status == KVF_ERR_LIMIT || request->status == KVF_ERR_BACKEND);
}

static void rerun_completed(struct request *first);

/* Its phases go on from those of the stripe that it has waited for. */
static void follow_last_stripe(struct submission *submission)
{
    struct request *first = CONTAINER_OF(submission, struct request, submission);
    uint64_t bytes_done = first->stats.bytes_done;
    const struct request *last = CONTAINER_OF(first->parent, kvf_xfer, request)->last_stripe;
    first->stats = last->stats;
    first->link = last->link;
    first->stats.bytes_done = bytes_done;
    first->stats.phase = PHASE_QUEUED;
    request_start(first);
}

/* Once all stripes have ended, the first one's request moves those that were refused, one after
 * another, and then the notification. `last` is the request that has just ended. */
static void run_the_rest(kvf_xfer *xfer, const struct request *last)
{
    struct request *whole = &xfer->request;
    struct request *first = &xfer->stripes->request;
    struct stripe *refused = xfer->stripes + 1;
    while (refused < xfer->stripes + xfer->stripe_count && !refused->awaits_rerun)
        refused++;
    bool has_data = refused < xfer->stripes + xfer->stripe_count;
    if (whole->status || !(has_data || (whole->notif.length && !first->notif.length))) {
        request_complete(whole);
        return;
    }
    if (has_data) {
        refused->awaits_rerun = false;
        first->plan = refused->plan;
    } else {
        first->plan.count = first->plan.bytes = 0;
        first->notif = (struct tx_notif){
            .request = first, .message = whole->notif.message, .length = whole->notif.length};
    }
    first->on_complete = rerun_completed;
    if (last == first) {
        request_start(first);
        return;
    }
    xfer->last_stripe = last;
    first->submission.take = follow_last_stripe;
    worker_submit(first->endpoint->worker, &first->submission, NULL, NULL);
}

static void rerun_completed(struct request *first)
{
    request_merge(first);
    run_the_rest(CONTAINER_OF(first->parent, kvf_xfer, request), first);
}

/* From the last colon that ends a clause; those within addresses do not. */
static const char *last_clause(const char *error)
{
    const char *last = NULL;
    for (const char *colon = error; (colon = strstr(colon, ": ")); colon++)
        last = colon;
    return last;
}

static void stripe_completed(struct request *child)
{
    struct request *whole = child->parent;
    kvf_xfer *xfer = CONTAINER_OF(whole, kvf_xfer, request);
    if (atomic_fetch_sub(&xfer->stripes_running, 1) > 1)
        return; /* and the request may be gone */

    dependency_clear(&whole->dependency);
    unsigned workers = 0;
    const char *refusal = NULL;
    for (struct stripe *stripe = xfer->stripes; stripe < xfer->stripes + xfer->stripe_count;
         stripe++) {
        stripe->awaits_rerun = was_refused(stripe);
        if (stripe->awaits_rerun) {
            refusal = last_clause(stripe->request.error);
            continue;
        }
        if (whole->route == KVF_ROUTE_NONE || stripe->request.direct_bytes)
            memcpy(whole->reason, stripe->request.reason, sizeof whole->reason);
        request_merge(&stripe->request);
        workers++;
    }
    size_t used = strlen(whole->reason);
    if (used && refusal)
        snprintf(whole->reason + used, sizeof whole->reason - used, "; on %u of %u workers%.*s",
                 workers, xfer->stripe_count, (int)strcspn(refusal, ";"), refusal);
    else if (used)
        snprintf(whole->reason + used, sizeof whole->reason - used, "; on %u workers", workers);
    run_the_rest(xfer, child);
}

void stripes_start(kvf_xfer *xfer)
{
    request_begin(&xfer->request);
    atomic_store(&xfer->stripes_running, xfer->stripe_count);
    for (struct stripe *stripe = xfer->stripes; stripe < xfer->stripes + xfer->stripe_count;
         stripe++) {
        request_inherit(&stripe->request, &xfer->request);
        request_reset_stats(&stripe->request);
        stripe->request.endpoint = stripe->endpoint;
        stripe->request.plan = stripe->plan;
        stripe->request.on_complete = stripe_completed;
        request_submit(&stripe->request);
    }
}

struct request *stripe_at(kvf_xfer *xfer, unsigned index)
{
    return index < xfer->stripe_count && xfer->stripes->request.start_ns == xfer->request.start_ns
               ? &xfer->stripes[index].request
               : NULL;
}

/* The first stripe comes last, since the end of any other may hand it more to do. */
void stripes_cancel(kvf_xfer *xfer)
{
    for (unsigned i = xfer->stripe_count; i--;)
        request_cancel(&xfer->stripes[i].request);
}
