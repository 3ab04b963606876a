/* The rows that a run measures. All processes walk them in the same order. */
#ifndef CLI_BENCH_SWEEP_H
#define CLI_BENCH_SWEEP_H

#include "bench/flags.h"

struct row {
    uint64_t number; /* from 1 */
    uint64_t block_size;
    uint64_t batch_size;
    uint64_t warmup_posts; /* by each thread */
    uint64_t timed_posts;  /* by each thread */
};

/* Refuses a sweep that is empty or does not fit. The other calls rely on it. */
void sweep_check(const struct flags *flags);

/* The bytes in a partition, which is one thread's part of one buffer. */
uint64_t sweep_partition_size(const struct flags *flags);

uint64_t sweep_row_count(const struct flags *flags);
uint64_t sweep_largest_batch(const struct flags *flags);

/* Advances *row, which starts out zeroed. False past the last one. */
bool sweep_next(const struct flags *flags, struct row *row);

#endif
