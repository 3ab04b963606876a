/* Memory in blocks, and the shuffled order in which they move: the i-th of a source's order goes
 * to the i-th of a destination's. */
#ifndef BENCHMARKS_GPU_POOL_H
#define BENCHMARKS_GPU_POOL_H

#include <stdbool.h>

#include "support.h"

#define BLOCK_BYTES ((size_t)32 << 10)

enum memory {
    VRAM,
    PINNED,
    PAGEABLE,
};

struct pool {
    enum memory memory;
    bool is_source;
    size_t blocks;
    uint64_t address;
    uint64_t *words; /* the memory itself, or for VRAM a copy in which it is filled and checked */
    int64_t *order;
};

kvf_mem_type type_of(enum memory memory);

/* The same in every process. The caller frees it. */
int64_t *shuffled_order(size_t blocks, bool is_source);

/* A source holds a pattern that differs in every word, and a destination zeros. */
struct pool pool_create(enum memory memory, size_t blocks, bool is_source);
void pool_destroy(struct pool *pool);

/* Clearing and verifying do nothing to a source. */
void pool_clear(struct pool *pool);
void pool_verify(struct pool *pool);

#endif
