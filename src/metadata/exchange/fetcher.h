/* Runs fetches in the background, tries them again until their deadline, and keeps failures. */
#ifndef KVF_EXCHANGE_FETCHER_H
#define KVF_EXCHANGE_FETCHER_H

#include "base/list.h"
#include "metadata/exchange/wire.h"

#include <pthread.h>

#define MOST_FETCH_THREADS 32

struct fetch_order {
    char peer[KVF_MAX_NAME_BYTES + 1];
    char label[KVF_MAX_NAME_BYTES + 1];
    struct endpoint listener; /* its host is empty for the store */
};

/* Sets *hopeless when a failure will not go away by itself. */
typedef kvf_status fetch_attempt(void *owner, const struct fetch_order *order, int cancel_fd,
                                 bool *hopeless);

struct fetcher {
    fetch_attempt *attempt;
    void *owner;
    pthread_mutex_t lock;
    pthread_cond_t queued, ended;
    struct list fetches;
    size_t fetch_count, running_count, thread_count;
    pthread_t threads[MOST_FETCH_THREADS]; /* started as they are needed */
    int cancel_fd;
    bool stopping;
};

void fetcher_init(struct fetcher *fetcher, fetch_attempt *attempt, void *owner);
void fetcher_destroy(struct fetcher *fetcher);
kvf_status fetcher_add(struct fetcher *fetcher, const struct fetch_order *order,
                       uint64_t timeout_ns);

/* As kvf_exchange_wait(). */
kvf_status fetcher_wait(struct fetcher *fetcher, const char *peer, uint64_t deadline);

#endif
