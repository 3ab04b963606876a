/* One side's memory: a slice for each thread, whose start holds that thread's blocks. */
#ifndef CLI_BENCH_BUFFER_H
#define CLI_BENCH_BUFFER_H

#include "bench/sweep.h"

struct buffer {
    unsigned char *bytes;
    uint64_t slice_size;
    uint64_t slice_count;
};

struct buffer buffer_create(const struct flags *flags);
void buffer_destroy(struct buffer *buffer);

struct kvf_desc buffer_region(const struct buffer *buffer);

/* Gives the row's blocks their pattern in a source, and its opposite in a destination. */
void buffer_fill(struct buffer *buffer, const struct row *row, bool is_source);

/* Fails unless the row's blocks hold their pattern. */
void buffer_verify(const struct buffer *buffer, const struct row *row);

#endif
