/* Deadlines. Every hand may be blocked in the backend, so they have a thread of their own, which
 * starts with the first one. Without threads, a batch watches the clock itself. */
#include "storage/internal.h"
#include "sys/thread.h"

#include <inttypes.h>

static struct errand *timed_errand(struct list *node)
{
    return CONTAINER_OF(node, struct errand, timed_node);
}

static uint64_t first_due_ns(struct storage *storage)
{
    return list_is_empty(&storage->timed) ? NEVER : timed_errand(storage->timed.next)->due_ns;
}

void deadlines_enforce(struct storage *storage)
{
    while (!list_is_empty(&storage->timed) && first_due_ns(storage) <= clock_ns()) {
        struct errand *errand = timed_errand(list_pop(&storage->timed));
        errand_end_early(errand, KVF_FAIL(KVF_ERR_STALLED,
                                          "the request passed its deadline of %" PRIu64 " ms",
                                          errand->allowed_ns / MILLISECOND));
    }
}

static void set_alarm(struct storage *storage, uint64_t alarm_ns)
{
    storage->alarm_ns = alarm_ns;
    atomic_fetch_add(&storage->alarm_changes, 1);
    futex_wake(&storage->alarm_changes);
}

void deadline_start(struct errand *errand)
{
    struct storage *storage = errand->storage;
    errand->due_ns = errand->allowed_ns ? clock_ns() + errand->allowed_ns : NEVER;
    if (errand->due_ns == NEVER)
        return;
    struct list *later = &storage->timed;
    while (later->previous != &storage->timed &&
           timed_errand(later->previous)->due_ns > errand->due_ns)
        later = later->previous;
    list_append(later, &errand->timed_node);
    if (storage->has_timekeeper && errand->due_ns < storage->alarm_ns)
        set_alarm(storage, errand->due_ns);
}

/* An alarm outlasts the errand that set it, so that the posts that follow need not wake anyone. */
static void *keep_time(void *argument)
{
    struct storage *storage = argument;
    pthread_mutex_lock(&storage->lock);
    while (!atomic_load(&storage->closed)) {
        if (clock_ns() >= storage->alarm_ns) {
            deadlines_enforce(storage);
            storage->alarm_ns = first_due_ns(storage);
        }
        uint64_t alarm_ns = storage->alarm_ns;
        unsigned changes = atomic_load(&storage->alarm_changes);
        pthread_mutex_unlock(&storage->lock);
        futex_wait(&storage->alarm_changes, changes, alarm_ns);
        pthread_mutex_lock(&storage->lock);
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}

kvf_status errand_set_deadline(struct errand *errand, uint64_t allowed_ns)
{
    struct storage *storage = errand->storage;
    kvf_status status = KVF_OK;
    pthread_mutex_lock(&storage->lock);
    if (allowed_ns && storage->config.threaded && !storage->has_timekeeper &&
        !atomic_load(&storage->closed)) {
        status = thread_start("kvferry-io-time", keep_time, storage, &storage->timekeeper);
        storage->has_timekeeper = !status;
    }
    if (!status)
        errand->allowed_ns = allowed_ns;
    pthread_mutex_unlock(&storage->lock);
    return status;
}

void deadlines_stop(struct storage *storage)
{
    pthread_mutex_lock(&storage->lock);
    bool had_timekeeper = storage->has_timekeeper;
    set_alarm(storage, NEVER);
    pthread_mutex_unlock(&storage->lock);
    if (had_timekeeper)
        pthread_join(storage->timekeeper, NULL);
}
