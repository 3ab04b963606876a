/* The tags of watched requests that have ended, until the application takes them. */
#ifndef KVF_CORE_WATCH_H
#define KVF_CORE_WATCH_H

#include <kvferry/kvferry.h>

#include <pthread.h>

/* Watching reserves a place, so that ending a request cannot fail. */
struct watches {
    pthread_mutex_t lock; /* taken last */
    uint64_t *tags;       /* a ring */
    size_t capacity, first;
    size_t ended, reserved; /* the latter includes the former */
};

void watches_init(struct watches *watches);
void watches_destroy(struct watches *watches);
/* For a request that had STATE_WATCHED when it ended. */
void watches_report(struct watches *watches, uint64_t tag);

#endif
