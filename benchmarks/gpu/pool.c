#include "pool.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_WORDS (BLOCK_BYTES / sizeof(uint64_t))

kvf_mem_type type_of(enum memory memory)
{
    return memory == VRAM ? KVF_MEM_VRAM : KVF_MEM_DRAM;
}

int64_t *shuffled_order(size_t blocks, bool is_source)
{
    unsigned short seed[3] = {is_source, 2, 3};
    int64_t *order = allocate(blocks * sizeof *order);
    for (size_t i = 0; i < blocks; i++) {
        size_t other = (size_t)nrand48(seed) % (i + 1);
        order[i] = order[other];
        order[other] = (int64_t)i;
    }
    return order;
}

static uint64_t pattern(size_t place_in_order, size_t word)
{
    return (place_in_order * BLOCK_WORDS + word + 1) * 0x9e3779b97f4a7c15U;
}

static uint64_t *block_at(const struct pool *pool, size_t place_in_order)
{
    return pool->words + (size_t)pool->order[place_in_order] * BLOCK_WORDS;
}

static void upload(const struct pool *pool)
{
    if (pool->memory != VRAM)
        return;
    require_cuda(app.copy_to_device(pool->address, pool->words, pool->blocks * BLOCK_BYTES),
                 "fill GPU memory");
    require_cuda(app.context_synchronize(), "fill GPU memory");
}

static void write_pattern(struct pool *pool)
{
    for (size_t place = 0; place < pool->blocks; place++) {
        uint64_t *block = block_at(pool, place);
        for (size_t word = 0; word < BLOCK_WORDS; word++)
            block[word] = pattern(place, word);
    }
    upload(pool);
}

struct pool pool_create(enum memory memory, size_t blocks, bool is_source)
{
    size_t size = blocks * BLOCK_BYTES;
    void *host = NULL;
    if (memory == PINNED)
        require_cuda(app.host_alloc(&host, size, HOST_PORTABLE | HOST_DEVICE_MAP), "pin memory");
    else if (posix_memalign(&host, BLOCK_BYTES, size) != 0)
        fail("out of memory for %zu bytes", size);
    cuda_address address = (uintptr_t)host;
    if (memory == VRAM)
        require_cuda(app.alloc(&address, size), "allocate GPU memory");

    struct pool pool = {memory,  is_source, blocks,
                        address, host,      shuffled_order(blocks, is_source)};
    if (is_source)
        write_pattern(&pool);
    pool_clear(&pool);
    return pool;
}

void pool_destroy(struct pool *pool)
{
    if (pool->memory == VRAM)
        require_cuda(app.free(pool->address), "free GPU memory");
    if (pool->memory == PINNED)
        require_cuda(app.host_free(pool->words), "free pinned memory");
    else
        free(pool->words);
    free(pool->order);
}

void pool_clear(struct pool *pool)
{
    if (pool->is_source)
        return;
    memset(pool->words, 0, pool->blocks * BLOCK_BYTES);
    upload(pool);
}

void pool_verify(struct pool *pool)
{
    if (pool->is_source)
        return;
    if (pool->memory == VRAM)
        require_cuda(app.copy_to_host(pool->words, pool->address, pool->blocks * BLOCK_BYTES),
                     "read GPU memory");
    for (size_t place = 0; place < pool->blocks; place++) {
        const uint64_t *block = block_at(pool, place);
        for (size_t word = 0; word < BLOCK_WORDS; word++) {
            if (block[word] != pattern(place, word))
                fail("word %zu of block %zu did not arrive", word, (size_t)pool->order[place]);
        }
    }
}
