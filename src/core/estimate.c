/* A request takes a latency, and a time for each byte. Both are learnt from earlier requests. */
#include "core/xfer.h"

/* Finding a scattered block costs about as much as moving this many bytes. */
#define BYTES_PER_BLOCK 1536
#define LATENCY_BOUND_BYTES (32 * KIB)
#define BANDWIDTH_BOUND_BYTES (256 * KIB)

static double weight_of(const struct plan *plan)
{
    return (double)plan->bytes + (double)plan->count * BYTES_PER_BLOCK;
}

static void ewma_add(struct ewma *ewma, uint64_t sample)
{
    uint64_t mean = atomic_load_explicit(&ewma->mean, memory_order_relaxed);
    uint64_t deviation = atomic_load_explicit(&ewma->deviation, memory_order_relaxed);
    uint64_t error = max_u64(mean, sample) - min_u64(mean, sample);
    atomic_store_explicit(&ewma->deviation, mean ? (3 * deviation + error) / 4 : sample / 2,
                          memory_order_relaxed);
    atomic_store_explicit(&ewma->mean, max_u64(mean ? (3 * mean + sample) / 4 : sample, 1),
                          memory_order_relaxed);
}

void xfer_update_estimates(const kvf_xfer *xfer)
{
    uint64_t took_ns = xfer->end_ns - xfer->request.start_ns;
    double weight = weight_of(&xfer->request.plan);
    if (weight <= LATENCY_BOUND_BYTES)
        ewma_add(&xfer->request.endpoint->latency_ns, took_ns);
    else if (weight >= BANDWIDTH_BOUND_BYTES)
        ewma_add(&xfer->request.endpoint->picoseconds_per_byte,
                 (uint64_t)(1e3 * (double)took_ns / weight));
}

struct guess {
    double mean, deviation;
};

static struct guess ewma_or(const struct ewma *ewma, double usual)
{
    uint64_t mean = atomic_load(&ewma->mean);
    return mean ? (struct guess){(double)mean, (double)atomic_load(&ewma->deviation)}
                : (struct guess){usual, usual};
}

kvf_status kvf_xfer_estimate(kvf_xfer *xfer, uint64_t *duration_ns_out, uint64_t *margin_ns_out)
{
    if (!xfer || !duration_ns_out || !margin_ns_out)
        return KVF_FAIL(KVF_ERR_INVALID, "xfer or an output is NULL");
    kvf_status status = peer_check_present(&xfer->peer->shared);
    if (status)
        return status;

    if (xfer->request.io)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "backend %s gives no estimates",
                        xfer->backend->type->ops.name);

    /* The usual figures are those of docs/performance.md, rounded. */
    bool near = !xfer->request.endpoint->why_not_shared;
    struct guess latency = ewma_or(&xfer->request.endpoint->latency_ns, near ? 4000 : 25000);
    struct guess per_byte = ewma_or(&xfer->request.endpoint->picoseconds_per_byte, near ? 80 : 330);
    double kilobytes = weight_of(&xfer->request.plan) / 1e3;
    *duration_ns_out = (uint64_t)(latency.mean + kilobytes * per_byte.mean);
    *margin_ns_out = (uint64_t)(latency.deviation + kilobytes * per_byte.deviation);
    return KVF_OK;
}
