/* Sleeping until something happens, or until a deadline of clock_ns(). */
#ifndef KVF_EXCHANGE_WAITING_H
#define KVF_EXCHANGE_WAITING_H

#include "base/util.h"
#include "sys/clock.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>

/* Returns whether a descriptor is ready. */
static inline bool poll_until(struct pollfd *fds, size_t count, uint64_t deadline)
{
    int ready;
    do {
        uint64_t now = clock_ns();
        struct timespec left = to_timespec(deadline > now ? deadline - now : 0);
        ready = ppoll(fds, count, deadline == NEVER ? NULL : &left, NULL);
    } while (ready < 0 && errno == EINTR);
    return ready > 0;
}

static inline bool readable_by(int fd, uint64_t deadline)
{
    return poll_until(&(struct pollfd){fd, POLLIN, 0}, 1, deadline);
}

static inline void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* It may return early. */
static inline void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock,
                                  uint64_t deadline)
{
    struct timespec until = to_timespec(deadline);
    pthread_cond_timedwait(condition, lock, &until);
}

/* The pause between attempts: short at first, and longer the longer they have failed. */
static inline uint64_t next_pause(uint64_t pause_ns, uint64_t longest_ns)
{
    return min_u64(max_u64(2 * pause_ns, 5 * MILLISECOND), longest_ns);
}

#endif
