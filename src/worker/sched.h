/* Decides which request uses a shared resource next: by priority, then by deficit round robin.
 * It does no I/O and takes no lock. */
#ifndef KVF_WORKER_SCHED_H
#define KVF_WORKER_SCHED_H

#include "base/list.h"

#include <kvferry/kvferry.h>

/* The bytes of one turn. A request that needs more is bulk. */
#define SCHED_QUANTUM MIB
#define SCHED_PRIORITIES 3

/* Start `node` with list_init(). list_remove() takes the entry out of its scheduler. */
struct sched_entry {
    struct list node;
    int64_t deficit; /* the bytes left of its turn */
    uint8_t rank;    /* 0 is the highest priority */
    bool is_bulk;
};

/* Short and bulk requests alternate, so that a short one waits for no round of the bulk ones. */
struct sched_class {
    struct list queues[2]; /* by is_bulk */
    bool bulk_goes_next;
    int64_t bypassed_bytes; /* that higher priorities have moved while this one waited */
};

struct sched {
    struct sched_class classes[SCHED_PRIORITIES];
};

void sched_init(struct sched *sched);
bool sched_is_empty(const struct sched *sched);

/* `bytes` is the size of the whole request. Does nothing if the entry is queued already. */
void sched_add(struct sched *sched, struct sched_entry *entry, kvf_priority priority,
               uint64_t bytes);

/* The entries in the order in which to try them, starting from NULL, and ending with NULL. Go on
 * only past an entry that is blocked, and still queued. */
struct sched_entry *sched_next(const struct sched *sched, const struct sched_entry *blocked);

/* For passing over all requests of the entry's priority and kind at once. */
const struct sched_entry *sched_last_like(const struct sched *sched,
                                          const struct sched_entry *entry);

/* Accounts for bytes that the entry has moved, even if it has left the queue since. */
void sched_charge(struct sched *sched, struct sched_entry *entry, uint64_t bytes);

#endif
