/* A row's blocks as lists of pieces, for the loops that measure a limit. */
#ifndef CLI_BENCH_WORKLOAD_H
#define CLI_BENCH_WORKLOAD_H

#include "bench/copy.h"
#include "bench/side.h"

struct workload {
    const struct side *side;
    unsigned char *twin; /* NULL, or memory that replaces the other side's partitions */
    uint64_t bytes;      /* in a list */
    struct piece *pieces;
    size_t count;

    int64_t *slots[ROLE_COUNT];
    uint64_t next_request;
};

/* The bytes after which the row's blocks come round again. */
uint64_t workload_cycle_bytes(const struct side *side);

/* A list has fewer bytes than asked for where the blocks are tiny. */
struct workload workload_create(const struct side *side, uint64_t bytes, bool has_twin);
void workload_destroy(struct workload *workload);

/* Lists the next blocks: `from` in this side's buffers, and `to` in the twin. */
void workload_advance(struct workload *workload);

#endif
