/* One thread's posting loop. An iteration is a request to each peer, and ends with the last. */
#ifndef CLI_BENCH_PIPELINE_H
#define CLI_BENCH_PIPELINE_H

#include <stdatomic.h>

#include "bench/batch.h"

/* Where the next sample of each kind goes. NULL drops them. */
struct timings {
    uint64_t *prepare_us;
    uint64_t *post_us;
    uint64_t *transfer_us;
};

struct pipeline {
    struct batch batch;
    struct timings timings;
    uint64_t issued;            /* iterations, over all runs */
    atomic_uint_fast64_t ended; /* iterations, over all runs; any thread may read it */
    kvf_route route;            /* of the latest run's last request to the first peer */
};

/* Returns once all have ended, with their requests released. */
void pipeline_run(struct pipeline *pipeline, uint64_t iterations);

/* How many samples of preparing such a run gives. */
static inline uint64_t pipeline_preparations(const struct flags *flags, uint64_t iterations)
{
    return flags->recreate_xfer ? iterations : smaller(flags->pipeline_depth, iterations);
}

#endif
