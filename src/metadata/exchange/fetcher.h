/* Runs fetches in the background, tries them again until their deadline, and keeps failures. */
#ifndef KVF_EXCHANGE_FETCHER_H
#define KVF_EXCHANGE_FETCHER_H

#include "base/list.h"
#include "metadata/exchange/tcp_client.h"

#include <pthread.h>

#define MAX_FETCH_THREADS 32

struct fetch_request {
    char peer[KVF_MAX_NAME_BYTES + 1];
    char label[KVF_MAX_NAME_BYTES + 1];
    struct host_port listener; /* its host is empty for the store */
};

/* Makes one attempt. Sets *is_permanent when a retry cannot help. */
typedef kvf_status fetch_attempt(void *owner, const struct fetch_request *request, int cancel_fd,
                                 uint64_t deadline, bool *is_permanent);

struct fetcher {
    fetch_attempt *attempt;
    void *owner;
    pthread_mutex_t lock;
    pthread_cond_t queued, ended;
    struct list fetches;
    size_t fetch_count, running_count, thread_count;
    pthread_t threads[MAX_FETCH_THREADS]; /* started as they are needed */
    int cancel_fd;
    bool stopping;
};

void fetcher_init(struct fetcher *fetcher, fetch_attempt *attempt, void *owner);
void fetcher_destroy(struct fetcher *fetcher);
kvf_status fetcher_add(struct fetcher *fetcher, const struct fetch_request *request,
                       uint64_t deadline);

/* As kvf_exchange_wait(). */
kvf_status fetcher_wait(struct fetcher *fetcher, const char *peer, uint64_t deadline);

/* Checks that a fetched blob is sound. KVF_ERR_NOT_FOUND: it describes another agent than `peer`.
 */
kvf_status identify_blob(struct kvf_bytes encoded, const char *peer, uint64_t *instance_out);

#endif
