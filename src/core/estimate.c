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

static void pace_add(struct pace *pace, uint64_t sample)
{
    uint64_t mean = atomic_load_explicit(&pace->mean, memory_order_relaxed);
    uint64_t deviation = atomic_load_explicit(&pace->deviation, memory_order_relaxed);
    uint64_t error = max_u64(mean, sample) - min_u64(mean, sample);
    atomic_store_explicit(&pace->deviation, mean ? (3 * deviation + error) / 4 : sample / 2,
                          memory_order_relaxed);
    atomic_store_explicit(&pace->mean, max_u64(mean ? (3 * mean + sample) / 4 : sample, 1),
                          memory_order_relaxed);
}

void xfer_learn_pace(const kvf_xfer *xfer)
{
    uint64_t took_ns = xfer->end_ns - xfer->start_ns;
    double weight = weight_of(&xfer->job.plan);
    if (weight <= LATENCY_BOUND_BYTES)
        pace_add(&xfer->lane->latency_ns, took_ns);
    else if (weight >= BANDWIDTH_BOUND_BYTES)
        pace_add(&xfer->lane->picoseconds_per_byte, (uint64_t)(1e3 * (double)took_ns / weight));
}

struct guess {
    double mean, deviation;
};

static struct guess pace_or(const struct pace *pace, double usual)
{
    uint64_t mean = atomic_load(&pace->mean);
    return mean ? (struct guess){(double)mean, (double)atomic_load(&pace->deviation)}
                : (struct guess){usual, usual};
}

kvf_status kvf_xfer_estimate(kvf_xfer *xfer, uint64_t *duration_ns_out, uint64_t *margin_ns_out)
{
    if (!xfer || !duration_ns_out || !margin_ns_out)
        return KVF_FAIL(KVF_ERR_INVALID, "xfer or an output is NULL");
    kvf_status status = peer_check_present(xfer->peer);
    if (status)
        return status;

    if (xfer->errand)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "backend %s gives no estimates",
                        xfer->backend->type->ops.name);

    /* The usual figures are those of docs/performance.md, rounded. */
    bool near = xfer->peer->is_self || !lane_why_not_shared(xfer->lane);
    struct guess latency = pace_or(&xfer->lane->latency_ns, near ? 4000 : 25000);
    struct guess per_byte = pace_or(&xfer->lane->picoseconds_per_byte, near ? 80 : 330);
    double kilobytes = weight_of(&xfer->job.plan) / 1e3;
    *duration_ns_out = (uint64_t)(latency.mean + kilobytes * per_byte.mean);
    *margin_ns_out = (uint64_t)(latency.deviation + kilobytes * per_byte.deviation);
    return KVF_OK;
}
