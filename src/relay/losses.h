/* An agent's notifications that were accepted, and will never be confirmed. They are kept by the
 * peer's name, which outlasts its removal and its restart. Any thread may call. */
#ifndef KVF_RELAY_LOSSES_H
#define KVF_RELAY_LOSSES_H

#include "base/list.h"

#include <pthread.h>
#include <stdatomic.h>

struct losses {
    atomic_uint_least64_t total;
    pthread_mutex_t lock; /* taken last */
    struct list unreported;
    uint64_t unnamed; /* for lack of memory; any peer's may be among them */
};

void losses_init(struct losses *losses);
void losses_destroy(struct losses *losses);

/* Also logs a warning, unless the count is zero. */
void losses_add(struct losses *losses, const char *peer, uint64_t count, const char *why);

/* How many of that peer's, or with NULL of any, no earlier call has taken. */
uint64_t losses_take(struct losses *losses, const char *peer);

#endif
