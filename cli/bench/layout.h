/* Where a row's blocks lie in a partition. Every process works it out alike, so none has to be
 * told.
 *
 * A partition is a run of slots. Each request is a turn, and takes its own slots until the turns
 * come round again. */
#ifndef CLI_BENCH_LAYOUT_H
#define CLI_BENCH_LAYOUT_H

#include "bench/sweep.h"

struct layout {
    uint64_t stride; /* between slots, in bytes */
    uint64_t slot_count;
    uint64_t batch_size;
    uint64_t period;     /* turns before the same slots return */
    uint64_t turns_used; /* by the row, up to the period */
    bool has_gaps;
    uint32_t *order; /* NULL where nothing is shuffled */
};

struct layout layout_create(const struct flags *flags, const struct row *row, enum role role);
void layout_destroy(struct layout *layout);

/* Fills `slots` with those of the turn's blocks. */
void layout_pick(const struct layout *layout, uint64_t turn, int64_t *slots);

#endif
