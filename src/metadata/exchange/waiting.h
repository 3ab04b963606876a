/* Sleeping until something happens, or until a deadline of clock_ns(). */
#ifndef KVF_EXCHANGE_WAITING_H
#define KVF_EXCHANGE_WAITING_H

#include "base/backoff.h"
#include "sys/clock.h"
#include "sys/poller.h"

#include <pthread.h>

#define MIN_BACKOFF_NS (5 * MILLISECOND)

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

/* May return before the deadline. */
static inline void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock,
                                  uint64_t deadline)
{
    struct timespec until = to_timespec(deadline);
    pthread_cond_timedwait(condition, lock, &until);
}

#endif
