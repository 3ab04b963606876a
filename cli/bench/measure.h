/* One process's part in one row. All warm up, pass a barrier, and then time the rest. */
#ifndef CLI_BENCH_MEASURE_H
#define CLI_BENCH_MEASURE_H

#include "bench/samples.h"
#include "bench/side.h"

struct measurement {
    uint64_t cpu_ns; /* of the whole process. The rest is an initiator's */
    double wall_us;  /* from the first thread's first request to the last one's release */
    double bytes;    /* over all its flows */
    struct summary prepare;
    struct summary post;
    struct summary transfer;
    kvf_route route;
    bool wants_limit;
};

/* An initiator calls measure_row(), and a target serve_row(). */
struct measurement measure_row(const struct side *side);
struct measurement serve_row(const struct side *side);

#endif
