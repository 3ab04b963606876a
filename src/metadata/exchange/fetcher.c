#include "metadata/exchange/fetcher.h"

#include "base/error.h"
#include "metadata/blob.h"
#include "metadata/exchange/waiting.h"

#include "sys/thread.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_FETCHES 4096
#define MAX_BACKOFF_NS (200 * MILLISECOND)
/* After these a fetch tries once a second, to spare the name server in a wait of minutes. */
#define QUICK_ATTEMPTS 64

struct fetch {
    struct list node;
    struct fetch_request request;
    uint64_t deadline, due, attempts;
    bool attempting;
    bool repeated;      /* requested again during the attempt, which may have read older metadata */
    kvf_status failure; /* KVF_OK while it runs */
    char error[ERROR_TEXT_BYTES];
};

void fetcher_init(struct fetcher *fetcher, fetch_attempt *attempt, void *owner)
{
    *fetcher = (struct fetcher){.attempt = attempt, .owner = owner, .cancel_fd = -1};
    pthread_mutex_init(&fetcher->lock, NULL);
    condition_init(&fetcher->queued);
    condition_init(&fetcher->ended);
    list_init(&fetcher->fetches);
}

void fetcher_destroy(struct fetcher *fetcher)
{
    pthread_mutex_lock(&fetcher->lock);
    fetcher->stopping = true;
    pthread_cond_broadcast(&fetcher->queued);
    pthread_mutex_unlock(&fetcher->lock);
    if (fetcher->cancel_fd >= 0)
        event_raise(fetcher->cancel_fd);
    for (size_t i = 0; i < fetcher->thread_count; i++)
        pthread_join(fetcher->threads[i], NULL);

    for (struct list *node; (node = list_pop(&fetcher->fetches));)
        free(CONTAINER_OF(node, struct fetch, node));
    close_fd(&fetcher->cancel_fd);
    pthread_cond_destroy(&fetcher->ended);
    pthread_cond_destroy(&fetcher->queued);
    pthread_mutex_destroy(&fetcher->lock);
}

static void forget(struct fetcher *fetcher, struct fetch *fetch)
{
    list_remove(&fetch->node);
    fetcher->fetch_count--;
    free(fetch);
}

static struct fetch *first_due(struct fetcher *fetcher)
{
    struct fetch *first = NULL;
    LIST_FOR_EACH (node, &fetcher->fetches) {
        struct fetch *fetch = CONTAINER_OF(node, struct fetch, node);
        if (!fetch->failure && !fetch->attempting && (!first || fetch->due < first->due))
            first = fetch;
    }
    return first;
}

static void conclude_attempt(struct fetcher *fetcher, struct fetch *fetch, kvf_status status,
                             bool is_permanent)
{
    uint64_t now = clock_ns();
    if (fetch->repeated || fetcher->stopping) {
        fetch->due = now; /* behind those that have waited */
        return;
    }
    if (status && !is_permanent && now < fetch->deadline) {
        uint64_t max_ns = fetch->attempts < QUICK_ATTEMPTS ? MAX_BACKOFF_NS : SECOND;
        fetch->due =
            min_u64(now + backoff_ns(MIN_BACKOFF_NS, max_ns, fetch->attempts++), fetch->deadline);
        return;
    }
    if (status) {
        kvf_set_error("cannot fetch the metadata of '%s': %s", fetch->request.peer,
                      kvf_last_error());
        snprintf(fetch->error, sizeof fetch->error, "%s", kvf_last_error());
        fetch->failure = status;
        kvf_log(KVF_LOG_WARN, "%s", fetch->error);
    } else {
        forget(fetcher, fetch);
    }
    fetcher->running_count--;
    pthread_cond_broadcast(&fetcher->ended);
}

static void *run_fetches(void *argument)
{
    struct fetcher *fetcher = argument;
    pthread_mutex_lock(&fetcher->lock);
    while (!fetcher->stopping) {
        struct fetch *fetch = first_due(fetcher);
        if (!fetch || fetch->due > clock_ns()) {
            condition_wait(&fetcher->queued, &fetcher->lock, fetch ? fetch->due : NEVER);
            continue;
        }
        fetch->attempting = true;
        fetch->repeated = false;
        uint64_t deadline = fetch->deadline;
        if (first_due(fetcher))
            pthread_cond_signal(&fetcher->queued); /* another thread takes over the timer */
        pthread_mutex_unlock(&fetcher->lock);
        bool is_permanent = false;
        kvf_status status = fetcher->attempt(fetcher->owner, &fetch->request, fetcher->cancel_fd,
                                             deadline, &is_permanent);
        pthread_mutex_lock(&fetcher->lock);
        fetch->attempting = false;
        conclude_attempt(fetcher, fetch, status, is_permanent);
    }
    pthread_mutex_unlock(&fetcher->lock);
    return NULL;
}

/* Starts a thread for each fetch, up to a limit, so that a silent host holds up no other. */
static kvf_status ensure_thread(struct fetcher *fetcher)
{
    if (fetcher->thread_count > fetcher->running_count ||
        fetcher->thread_count == MAX_FETCH_THREADS)
        return KVF_OK;
    kvf_status status = fetcher->cancel_fd < 0 ? event_open(&fetcher->cancel_fd) : KVF_OK;
    if (!status)
        status = thread_start("kvf-fetch", run_fetches, fetcher,
                              &fetcher->threads[fetcher->thread_count]);
    if (!status)
        fetcher->thread_count++;
    return fetcher->thread_count ? KVF_OK : status;
}

static bool is_same(const struct fetch_request *a, const struct fetch_request *b)
{
    return strcmp(a->peer, b->peer) == 0 && strcmp(a->label, b->label) == 0 &&
           strcmp(a->listener.host, b->listener.host) == 0 && a->listener.port == b->listener.port;
}

static kvf_status enter(struct fetcher *fetcher, const struct fetch_request *request,
                        struct fetch **fetch_out)
{
    struct fetch *expendable = NULL;
    LIST_FOR_EACH (node, &fetcher->fetches) {
        struct fetch *fetch = CONTAINER_OF(node, struct fetch, node);
        bool same = is_same(&fetch->request, request);
        if (same && !fetch->failure) {
            *fetch_out = fetch;
            return KVF_OK;
        }
        if (same || (fetch->failure && !expendable && fetcher->fetch_count == MAX_FETCHES))
            expendable = fetch;
    }
    if (expendable)
        forget(fetcher, expendable);
    if (fetcher->fetch_count == MAX_FETCHES)
        return KVF_FAIL(KVF_ERR_LIMIT, "%d fetches are already running", MAX_FETCHES);
    kvf_status status = ensure_thread(fetcher);
    if (status)
        return status;
    struct fetch *fetch = calloc(1, sizeof *fetch);
    if (!fetch)
        return FAIL_NO_MEMORY("a fetch");
    fetch->request = *request;
    fetch->due = clock_ns();
    list_append(&fetcher->fetches, &fetch->node);
    fetcher->fetch_count++;
    fetcher->running_count++;
    pthread_cond_signal(&fetcher->queued);
    *fetch_out = fetch;
    return KVF_OK;
}

kvf_status fetcher_add(struct fetcher *fetcher, const struct fetch_request *request,
                       uint64_t deadline)
{
    pthread_mutex_lock(&fetcher->lock);
    struct fetch *fetch;
    kvf_status status = enter(fetcher, request, &fetch);
    if (!status) {
        fetch->deadline = deadline;
        fetch->repeated = true;
    }
    pthread_mutex_unlock(&fetcher->lock);
    return status;
}

static kvf_status collect(struct fetcher *fetcher, const char *peer)
{
    kvf_status status = KVF_OK;
    LIST_FOR_EACH (node, &fetcher->fetches) {
        struct fetch *fetch = CONTAINER_OF(node, struct fetch, node);
        if (strcmp(fetch->request.peer, peer) != 0)
            continue;
        if (fetch->failure) {
            status = KVF_FAIL(fetch->failure, "%s", fetch->error);
            forget(fetcher, fetch);
            break;
        }
        status = KVF_IN_PROGRESS;
    }
    return status;
}

kvf_status fetcher_wait(struct fetcher *fetcher, const char *peer, uint64_t deadline)
{
    pthread_mutex_lock(&fetcher->lock);
    kvf_status status;
    while ((status = collect(fetcher, peer)) == KVF_IN_PROGRESS && clock_ns() < deadline)
        condition_wait(&fetcher->ended, &fetcher->lock, deadline);
    pthread_mutex_unlock(&fetcher->lock);
    return status;
}

kvf_status identify_blob(struct kvf_bytes encoded, const char *peer, uint64_t *instance_out)
{
    struct blob blob;
    kvf_status status = blob_parse(encoded, &blob);
    if (!status && strcmp(blob.name, peer) != 0)
        status = KVF_FAIL(KVF_ERR_NOT_FOUND, "the agent found there is named '%s'", blob.name);
    if (!status)
        *instance_out = blob.instance;
    return status;
}
