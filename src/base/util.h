#ifndef KVF_BASE_UTIL_H
#define KVF_BASE_UTIL_H

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define HUGE_PAGE_BYTES (2 * MIB)
#define CACHE_LINE 64

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline size_t align_to_line(size_t bytes)
{
    return (bytes + CACHE_LINE - 1) & ~(size_t)(CACHE_LINE - 1);
}

/* Spreads every input bit over the whole result. */
static inline uint64_t mix_u64(uint64_t value)
{
    value = (value ^ (value >> 32)) * 0x9E3779B97F4A7C15ULL;
    value = (value ^ (value >> 29)) * 0x9E3779B97F4A7C15ULL;
    return value ^ (value >> 32);
}

#endif
