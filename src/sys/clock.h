#ifndef KVF_SYS_CLOCK_H
#define KVF_SYS_CLOCK_H

#include <stdint.h>
#include <time.h>

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)
#define NEVER UINT64_MAX

static inline uint64_t clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t wall_clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline struct timespec to_timespec(uint64_t ns)
{
    return (struct timespec){.tv_sec = (time_t)(ns / SECOND), .tv_nsec = (long)(ns % SECOND)};
}

/* A negative or absurdly long timeout never ends. */
static inline uint64_t deadline_after_ms(int64_t timeout_ms)
{
    if (timeout_ms < 0 || (uint64_t)timeout_ms > NEVER / 2 / MILLISECOND)
        return NEVER;
    return clock_ns() + (uint64_t)timeout_ms * MILLISECOND;
}

#endif
