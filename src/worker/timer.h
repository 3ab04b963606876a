/* Timers in a pairing heap, which allocates nothing. It reads no clock and takes no lock. */
#ifndef KVF_WORKER_TIMER_H
#define KVF_WORKER_TIMER_H

#include "sys/clock.h"

#include <stdbool.h>

/* Start one with zeros, and set `expire`. */
struct timer {
    void (*expire)(struct timer *timer);
    uint64_t due_ns;
    struct timer *child, *sibling;
    struct timer **place; /* the pointer that leads here; NULL while it is not set */
};

struct timer_queue {
    struct timer *first;
};

static inline bool timer_is_set(const struct timer *timer)
{
    return timer->place;
}

static inline uint64_t timer_queue_next_ns(const struct timer_queue *queue)
{
    return queue->first ? queue->first->due_ns : NEVER;
}

/* Both may be called whether or not the timer is set. */
void timer_set(struct timer_queue *queue, struct timer *timer, uint64_t due_ns);
void timer_cancel(struct timer *timer);

/* Calls the timers that are due, earliest first. Each may set or cancel any timer. */
void timer_queue_run(struct timer_queue *queue, uint64_t now_ns);

#endif
