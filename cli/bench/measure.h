/* Posts one row's requests from the initiator's threads, and times them. */
#ifndef CLI_BENCH_MEASURE_H
#define CLI_BENCH_MEASURE_H

#include "bench/samples.h"
#include "bench/side.h"

struct measurement {
    double wall_us; /* from the first thread's first request to the last one's release */
    struct summary prepare;
    struct summary post;
    struct summary transfer;
    kvf_route route;
};

struct measurement measure_row(const struct side *side, const struct row *row,
                               uint64_t target_address);

#endif
