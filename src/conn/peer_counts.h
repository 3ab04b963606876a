/* A count for each peer's name, which outlasts the peer's removal and its restart. Any thread may
 * call, with any other lock held. */
#ifndef KVF_CONN_PEER_COUNTS_H
#define KVF_CONN_PEER_COUNTS_H

#include "base/list.h"

#include <pthread.h>

struct peer_counts {
    pthread_mutex_t lock;
    struct list entries;
};

void peer_counts_init(struct peer_counts *counts);
void peer_counts_destroy(struct peer_counts *counts);

/* Returns the new count, or 0 when out of memory. Adding 0 only reads. */
uint64_t peer_counts_add(struct peer_counts *counts, const char *peer, uint64_t more);
/* Returns that peer's count, or with NULL the sum of all, and clears it. */
uint64_t peer_counts_take(struct peer_counts *counts, const char *peer);

#endif
