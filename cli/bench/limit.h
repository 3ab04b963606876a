/* What the machine allows for a row's blocks with no protocol in the way. */
#ifndef CLI_BENCH_LIMIT_H
#define CLI_BENCH_LIMIT_H

#include "bench/measure.h"

struct limit {
    const char *kind; /* "copy" or "socket"; NULL where neither compares with the route */
    double gb_per_s;
};

/* All ranks call it, with rank 0's measurement, and rank 0 gets the answer. It overwrites the
 * buffers. */
struct limit limit_measure(const struct side *side, const struct measurement *first);

#endif
