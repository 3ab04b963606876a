/* Paces the scans of a list of blocked requests, so that thousands of them slow no other request.
 * Each round tries the first few. The rest are tried less often the more there are. */
#ifndef KVF_WORKER_SCAN_H
#define KVF_WORKER_SCAN_H

#include "sys/clock.h"

#include <stddef.h>

#define SCAN_EACH_ROUND 16
#define SCAN_PAUSE_NS (4 * MICROSECOND) /* for each blocked request */

/* Start it with zeros. */
struct scan {
    uint64_t full_ns; /* from when the whole list may be tried again */
};

/* How many blocked requests this round may pass over. */
static inline size_t scan_limit(const struct scan *scan, uint64_t now_ns)
{
    return now_ns < scan->full_ns ? SCAN_EACH_ROUND : SIZE_MAX;
}

static inline void scan_passed_over(struct scan *scan, uint64_t now_ns, size_t blocked)
{
    if (blocked > SCAN_EACH_ROUND)
        scan->full_ns = now_ns + blocked * SCAN_PAUSE_NS;
}

#endif
