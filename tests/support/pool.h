/* The memory that tests move. They read and write its view, which for host memory is the pool
 * itself, and for GPU memory a copy that pool_fetch() and pool_store() bring up to date. */
#ifndef KVF_TESTS_POOL_H
#define KVF_TESTS_POOL_H

#include "support/testing.h"

#define POOL_BYTES (8 * MIB)

enum pool_kind {
    POOL_DRAM,
    POOL_ALLOCATED,
    POOL_PINNED,
    POOL_VRAM,   /* inside a larger allocation, as torch's tensors are */
    POOL_CHUNKS, /* virtual memory, mapped from several allocations */
    POOL_FILE,
    POOL_OBJECT,
    POOL_KINDS
};

extern const char *const pool_kind_names[POOL_KINDS];

struct pool {
    enum pool_kind kind;
    uint64_t address;
    unsigned char *view;
    int fd; /* these two for storage */
    char name[48];
};

static inline bool pool_is_stored(enum pool_kind kind)
{
    return kind == POOL_FILE || kind == POOL_OBJECT;
}

static inline bool pool_needs_gpu(enum pool_kind kind)
{
    return kind >= POOL_PINNED && kind <= POOL_CHUNKS;
}

static inline kvf_mem_type pool_type(enum pool_kind kind)
{
    if (pool_is_stored(kind))
        return kind == POOL_FILE ? KVF_MEM_FILE : KVF_MEM_OBJECT;
    return kind == POOL_VRAM || kind == POOL_CHUNKS ? KVF_MEM_VRAM : KVF_MEM_DRAM;
}

static inline struct kvf_desc pool_block(const struct pool *pool, size_t offset, size_t length)
{
    return (struct kvf_desc){pool->address + offset, length, 0};
}

/* POOL_BYTES of the file, or with -1 of zeroes. */
unsigned char *view_map(int fd);
void view_unmap(unsigned char *view);

/* Loads the CUDA driver, once. Returns NULL, or the reason why there is no GPU. */
const char *pool_find_gpu(void);

struct pool pool_open(enum pool_kind kind, int view_fd);
void pool_close(const struct pool *pool);
kvf_status pool_register(const struct pool *pool, kvf_agent *agent, struct kvf_desc region);

/* These copies do not wait for the library's streams, and leave no context current. */
void pool_fetch(const struct pool *pool, size_t offset, size_t length);
void pool_store(const struct pool *pool, size_t offset, size_t length);

#endif
