/* Durations in whole microseconds, summarised as nixlbench does. */
#ifndef CLI_BENCH_SAMPLES_H
#define CLI_BENCH_SAMPLES_H

#include <stddef.h>
#include <stdint.h>

struct summary {
    double average_us;
    double p99_us;
};

/* Sorts the samples, of which there is at least one. */
struct summary samples_summarise(uint64_t *samples_us, size_t count);

#endif
