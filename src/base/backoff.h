#ifndef KVF_BASE_BACKOFF_H
#define KVF_BASE_BACKOFF_H

#include <stdint.h>

/* Returns first_ns doubled once for each earlier attempt, up to max_ns. It cannot overflow. */
static inline uint64_t backoff_ns(uint64_t first_ns, uint64_t max_ns, uint64_t attempts)
{
    return attempts < 64 && first_ns <= max_ns >> attempts ? first_ns << attempts : max_ns;
}

#endif
