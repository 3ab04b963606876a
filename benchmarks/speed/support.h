/* What the C programs of this benchmark share. */
#ifndef BENCHMARKS_SPEED_SUPPORT_H
#define BENCHMARKS_SPEED_SUPPORT_H

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* A program that takes longer over one answer is ended by SIGALRM. */
#define TIMEOUT_S 120

static inline void require(bool condition, const char *action)
{
    if (condition)
        return;
    fprintf(stderr, "cannot %s\n", action);
    _Exit(EXIT_FAILURE);
}

static inline int compare_times(const void *left, const void *right)
{
    const uint64_t *a = left, *b = right;
    return (*a > *b) - (*a < *b);
}

/* Sorts `times`. */
static inline uint64_t median_of(uint64_t *times, size_t count)
{
    qsort(times, count, sizeof *times, compare_times);
    return times[count / 2];
}

/* A barrier for two threads. It spins, so that both leave it at once and on cores of their own. */
static inline void barrier_wait(atomic_uint *arrivals)
{
    unsigned both = (atomic_fetch_add(arrivals, 1) | 1) + 1;
    while (atomic_load(arrivals) < both)
        sched_yield();
}

#endif
