/* One side's memory: a slice for each thread, whose start holds that thread's blocks. */
#ifndef CLI_BENCH_BUFFER_H
#define CLI_BENCH_BUFFER_H

#include "bench/sweep.h"

struct buffer {
    kvf_mem_type type;
    unsigned char *bytes; /* for VRAM, a copy in which the pattern is made and checked */
    uint64_t gpu_address; /* VRAM only */
    bool is_pinned;
    uint64_t slice_size;
    uint64_t slice_count;
};

/* DRAM is pinned when the peer has VRAM. Either needs gpu_start(). */
struct buffer buffer_create(const struct flags *flags, kvf_mem_type type, kvf_mem_type peer_type);
void buffer_destroy(struct buffer *buffer);

struct kvf_desc buffer_region(const struct buffer *buffer);

/* Gives the row's blocks their pattern in a source, and its opposite in a destination. */
void buffer_fill(struct buffer *buffer, const struct row *row, bool is_source);

/* Fails unless the row's blocks hold their pattern. */
void buffer_verify(const struct buffer *buffer, const struct row *row);

#endif
