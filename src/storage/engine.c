/* The engine's threads, and the requests that take turns on them. Threads start as they are needed,
 * always one ahead, so that posting never has to start one. */
#include "storage/internal.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>

#define SPIN_NS (100 * MICROSECOND) /* after work, before the last busy thread sleeps */
#define DEPENDENCY_POLL_NS (100 * MICROSECOND)
/* With this many threads, one can be kept for short requests at little cost to bulk ones. */
#define MIN_THREADS_TO_RESERVE 4
#define MAX_THREADS 1024

static void *serve(void *argument);

static void wake(struct storage *storage, struct io_thread *thread)
{
    list_remove(&thread->idle_node);
    storage->waking++;
    atomic_store(&thread->asleep, 0);
    futex_wake(&thread->asleep);
}

void storage_wake_a_thread(struct storage *storage)
{
    if (!storage->config.threaded)
        event_raise(storage->event_fd);
    else if (storage->has_spinner)
        atomic_fetch_add(&storage->arrivals, 1);
    else if (!storage->waking && !list_is_empty(&storage->idle))
        wake(storage, CONTAINER_OF(storage->idle.previous, struct io_thread, idle_node));
}

static kvf_status add_thread(struct storage *storage)
{
    struct io_thread *thread = &storage->threads[storage->thread_count];
    thread->storage = storage;
    list_init(&thread->idle_node);
    thread->channel = calloc(1, max_u64(storage->config.ops->channel_bytes, 1));
    kvf_status status = thread->channel ? KVF_OK : FAIL_NO_MEMORY("an I/O thread");
    if (!status && storage->config.threaded)
        status = thread_start("kvferry-io", serve, thread, &thread->id);
    if (status)
        free(thread->channel);
    storage->thread_count += !status;
    storage->waking += !status;
    return status;
}

/* Idle threads run the timers. Every busy one may be blocked in the driver, so once there have been
 * deadlines, there is one thread more than may be busy. */
static void keep_a_spare_thread(struct storage *storage)
{
    if (storage->busy < storage->thread_count || storage->cannot_add_threads ||
        storage->thread_count == storage->traits.threads + storage->has_deadlines ||
        add_thread(storage) == KVF_OK)
        return;
    kvf_log(KVF_LOG_WARN, "backend %s goes on with %u threads: %s", storage->config.backend_name,
            storage->thread_count, kvf_last_error());
    storage->cannot_add_threads = true;
}

static bool has_thread_for(const struct storage *storage, const struct sched_entry *entry)
{
    unsigned threads = storage->traits.threads;
    return !entry->is_bulk ||
           storage->busy_with_bulk < threads - (threads >= MIN_THREADS_TO_RESERVE);
}

/* Idle threads would otherwise let a low priority compete with a high one for the device. So a
 * request that is outranked gets one thread: not none, since the higher one may hang. */
static bool may_start_batch(const struct storage *storage, const struct io_request *io,
                            bool is_outranked)
{
    return io->uncommitted || (io->request->batches_out < (is_outranked ? 1 : io->max_threads) &&
                               has_thread_for(storage, &io->request->entry));
}

/* A batch may be many turns long, and the scheduler forgives such an overdraft. So the request pays
 * for the batch one turn at a time, by passing those turns. */
static void pay_turn(struct storage *storage, struct io_request *io)
{
    bool is_queued = list_is_linked(&io->request->entry.node);
    uint64_t bytes = is_queued ? min_u64(io->unpaid_bytes, SCHED_QUANTUM) : io->unpaid_bytes;
    io->unpaid_bytes -= bytes;
    sched_charge(&storage->sched, &io->request->entry, bytes);
}

/* Returns the request whose batch a free thread should run now, or NULL. */
static struct io_request *next_request(struct storage *storage)
{
    uint64_t top_rank = SCHED_PRIORITIES;
    const struct sched_entry *blocked = NULL;
    if (storage->busy == storage->traits.threads)
        return NULL;
    for (struct sched_entry *entry; (entry = sched_next(&storage->sched, blocked));) {
        struct io_request *io = CONTAINER_OF(entry, struct request, entry)->io;
        top_rank = min_u64(top_rank, entry->rank);
        blocked = may_start_batch(storage, io, entry->rank > top_rank) ? NULL : entry;
        if (blocked && !has_thread_for(storage, entry) && !storage->uncommitted)
            blocked = sched_last_like(&storage->sched, entry);
        if (blocked)
            continue;
        if (!io->unpaid_bytes)
            return io;
        pay_turn(storage, io);
    }
    return NULL;
}

void storage_requeue_or_finish(struct storage *storage, struct io_request *io)
{
    struct request *request = io->request;
    bool has_more = request->cursor.index < io->order_count || io->uncommitted;
    enum phase phase = request->batches_out ? PHASE_PEER : PHASE_QUEUED;
    if (phase != request->stats.phase && (has_more || request->batches_out))
        stats_enter(&request->stats, phase, clock_ns());
    if (has_more) {
        sched_add(&storage->sched, &request->entry, request->priority, request->plan.bytes);
        return;
    }
    list_remove(&request->entry.node);
    if (request->batches_out)
        return;
    io_request_count_failures(io);
    request_complete(io->request);
}

/* Ends a request as soon as its batches in flight have. kvf_last_error() is the reason. */
static void halt(struct storage *storage, struct io_request *io, kvf_status status)
{
    io_request_stop(io, status);
    dependency_clear(&io->request->dependency);
    timer_cancel(&io->dependency_poll);
    storage_requeue_or_finish(storage, io);
}

static void deadline_passed(struct timer *timer)
{
    const struct request *request = CONTAINER_OF(timer, struct request, deadline);
    halt(request->io->storage, request->io,
         KVF_FAIL(KVF_ERR_STALLED, "the request passed its deadline of %" PRIu64 " ms",
                  request->timeout_ns / MILLISECOND));
}

/* Without threads it is the caller that waits, and each of its calls polls. */
static void poll_dependency(struct timer *timer)
{
    struct io_request *io = CONTAINER_OF(timer, struct io_request, dependency_poll);
    struct storage *storage = io->storage;
    kvf_status status = dependency_test(&io->request->dependency);
    if (status == KVF_IN_PROGRESS) {
        io->request->stats.phase = PHASE_GPU;
        uint64_t interval_ns = storage->config.threaded ? DEPENDENCY_POLL_NS : 1;
        timer_set(&storage->timers, timer, clock_ns() + interval_ns);
    } else if (status) {
        halt(storage, io, status);
    } else {
        dependency_clear(&io->request->dependency);
        storage_requeue_or_finish(storage, io);
    }
}

static void run_timers(struct storage *storage)
{
    if (timer_queue_next_ns(&storage->timers) != NEVER)
        timer_queue_run(&storage->timers, clock_ns());
}

static bool may_finish_inline(const struct storage *storage)
{
    return storage->inline_io.state == INLINE_HANDED_OVER &&
           storage->busy < storage->traits.threads;
}

/* Called by a thread that is about to block in the driver. */
static void wake_for_the_rest(struct storage *storage)
{
    if (may_finish_inline(storage) || next_request(storage) ||
        timer_queue_next_ns(&storage->timers) < storage->wakeup_ns)
        storage_wake_a_thread(storage);
}

/* Called with the lock, by the last thread to leave an object of several parts. */
static void commit(struct io_thread *thread, struct io_request *io, struct object *object)
{
    bool keep = !object->has_failed && !atomic_load(&io->stop);
    pthread_mutex_unlock(&thread->storage->lock);
    kvf_status status = thread->storage->config.ops->commit(&thread->batch, keep);
    pthread_mutex_lock(&thread->storage->lock);
    if (status == KVF_ERR_CANCELED)
        run_timers(thread->storage);
    if (status || !keep)
        io_request_fail_commit(io, object,
                               status && status != KVF_ERR_CANCELED ? status : io->stop_cause);
}

/* Runs the driver's cleanup without the lock. The thread still counts as busy, so there is a spare
 * one. */
static void cleanup(struct io_thread *thread)
{
    struct storage *storage = thread->storage;
    wake_for_the_rest(storage);
    pthread_mutex_unlock(&storage->lock);
    storage->config.ops->cleanup(storage->config.backend, thread->channel);
    pthread_mutex_lock(&storage->lock);
}

/* Called with the lock, which it gives up while the driver works. */
static void work_on(struct io_thread *thread, struct io_request *io)
{
    struct storage *storage = thread->storage;
    thread->item = io_request_next_item(io);
    thread->item.is_alone = !storage->busy;
    struct object *object = thread->item.object;
    bool has_failed = object && object->has_failed;
    bool is_bulk = io->request->entry.is_bulk;
    io->request->batches_out++;
    storage->busy++;
    storage->busy_with_bulk += is_bulk;
    assert(storage->busy <= storage->traits.threads);
    storage_requeue_or_finish(storage, io);
    io->unpaid_bytes = thread->item.bytes;
    pay_turn(storage, io);
    wake_for_the_rest(storage);
    keep_a_spare_thread(storage);
    pthread_mutex_unlock(&storage->lock);

    kvf_status status = batch_prepare(thread);
    if (!status && !has_failed)
        status = batch_run(thread);

    pthread_mutex_lock(&storage->lock);
    if (status)
        io_request_fail_item(io, &thread->item, status);
    run_timers(storage); /* the batch may have been the first to notice a deadline */
    if (!status && !has_failed)
        io_request_account(io, thread);
    if (object && !--object->in_flight && io->request->cursor.index >= object->end &&
        object->work.parts > 1)
        commit(thread, io, object);
    batch_release_regions(thread);
    io->request->batches_out--;
    storage->busy_with_bulk -= is_bulk;
    storage_requeue_or_finish(storage, io);
    if (thread->batch.wants_cleanup && storage->config.ops->cleanup)
        cleanup(thread);
    storage->busy--;
}

static void finish_inline(struct storage *storage)
{
    storage->inline_io.state = INLINE_HELD;
    storage->busy++;
    wake_for_the_rest(storage);
    keep_a_spare_thread(storage);
    inline_finish(storage);
    storage->busy--;
}

/* On the poster's core, spinning would only keep the caller from its result. */
static bool is_worth_spinning(const struct storage *storage)
{
    return !storage->has_spinner && !storage->busy && sched_getcpu() != storage->poster_cpu;
}

/* Returns whether something arrived. */
static bool spin(struct storage *storage)
{
    unsigned seen = atomic_load(&storage->arrivals);
    storage->has_spinner = true;
    pthread_mutex_unlock(&storage->lock);
    for (uint64_t end = clock_ns() + SPIN_NS;
         atomic_load(&storage->arrivals) == seen && clock_ns() < end;)
        sched_yield();
    pthread_mutex_lock(&storage->lock);
    storage->has_spinner = false;
    return atomic_load(&storage->arrivals) != seen;
}

/* A thread also sleeps until the next timer, unless another will wake by then. Its wakeup outlasts
 * the request that caused it, so that later posts with deadlines need wake nobody else. */
static void sleep_until_woken(struct io_thread *thread)
{
    struct storage *storage = thread->storage;
    uint64_t timer_ns = timer_queue_next_ns(&storage->timers);
    uint64_t wakeup_ns = timer_ns < storage->wakeup_ns ? timer_ns : NEVER;
    storage->wakeup_ns = min_u64(storage->wakeup_ns, wakeup_ns);
    list_append(&storage->idle, &thread->idle_node);
    atomic_store(&thread->asleep, 1);
    pthread_mutex_unlock(&storage->lock);
    futex_wait(&thread->asleep, 1, wakeup_ns);
    pthread_mutex_lock(&storage->lock);
    storage->waking -= !list_is_linked(&thread->idle_node);
    list_remove(&thread->idle_node);
    if (storage->wakeup_ns == wakeup_ns)
        storage->wakeup_ns = NEVER;
}

static void *serve(void *argument)
{
    struct io_thread *thread = argument;
    struct storage *storage = thread->storage;
    pthread_mutex_lock(&storage->lock);
    storage->waking--;
    for (bool may_spin = false;;) {
        run_timers(storage);
        struct io_request *io = next_request(storage);
        if (may_finish_inline(storage)) {
            finish_inline(storage);
        } else if (io) {
            work_on(thread, io);
            may_spin = true;
        } else if (atomic_load(&storage->closed)) {
            break;
        } else if (may_spin && is_worth_spinning(storage)) {
            may_spin = spin(storage);
        } else {
            sleep_until_woken(thread);
            may_spin = false;
        }
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}

bool storage_help(struct storage *storage)
{
    if (storage->config.threaded || pthread_mutex_trylock(&storage->help_lock))
        return false;
    pthread_mutex_lock(&storage->lock);
    run_timers(storage);
    struct io_request *io = next_request(storage);
    if (io)
        work_on(storage->threads, io);
    if (list_is_empty(&storage->requests))
        event_clear(storage->event_fd);
    pthread_mutex_unlock(&storage->lock);
    pthread_mutex_unlock(&storage->help_lock);
    return io;
}

int storage_fd(const struct storage *storage)
{
    return storage->event_fd;
}

static kvf_status closed_error(void)
{
    return KVF_FAIL(KVF_ERR_CLOSED, "the agent has been closed");
}

void io_request_start(struct request *request)
{
    struct io_request *io = request->io;
    struct storage *storage = io->storage;
    io_request_reset(io);
    request->deadline.expire = deadline_passed;
    io->dependency_poll.expire = poll_dependency;
    pthread_mutex_lock(&storage->lock);
    list_append(&storage->requests, &request->node);
    if (request->timeout_ns) {
        timer_set(&storage->timers, &request->deadline, request->start_ns + request->timeout_ns);
        storage->has_deadlines = true;
        keep_a_spare_thread(storage);
    }
    storage->poster_cpu = sched_getcpu();
    bool needs_thread = true;
    if (atomic_load(&storage->closed))
        halt(storage, io, closed_error());
    else if (dependency_is_set(&request->dependency))
        timer_set(&storage->timers, &io->dependency_poll, request->start_ns);
    else if (inline_start(io))
        needs_thread = false;
    else
        storage_requeue_or_finish(storage, io);
    if (needs_thread)
        storage_wake_a_thread(storage);
    pthread_mutex_unlock(&storage->lock);
}

void io_request_read_stats(struct request *request, struct request_stats *stats_out)
{
    pthread_mutex_lock(&request->io->storage->lock);
    *stats_out = request->stats;
    pthread_mutex_unlock(&request->io->storage->lock);
}

void io_request_cancel(struct request *request)
{
    struct storage *storage = request->io->storage;
    pthread_mutex_lock(&storage->lock);
    if (request->is_running) {
        halt(storage, request->io, KVF_FAIL(KVF_ERR_CANCELED, CANCELLED_TEXT));
        storage_wake_a_thread(storage);
    }
    pthread_mutex_unlock(&storage->lock);
}

kvf_status storage_query(struct storage *storage, const char *const *names, size_t count,
                         struct kvf_stored *answers)
{
    const struct storage_config *config = &storage->config;
    const struct io_thread caller = {.batch = {.size = sizeof caller.batch,
                                               .backend = config->backend,
                                               .stall_ns = config->stall_ns},
                                     .stop = &storage->closed,
                                     .due_ns = NEVER};
    pthread_rwlock_rdlock(&storage->open_lock);
    kvf_status status = atomic_load(&storage->closed)
                            ? KVF_ERR_CLOSED
                            : config->ops->query(&caller.batch, names, count, answers);
    pthread_rwlock_unlock(&storage->open_lock);
    return status && atomic_load(&storage->closed) ? closed_error() : status;
}

kvf_status storage_open(const struct storage_config *config, struct storage **storage_out)
{
    struct kvf_storage_traits traits = {.size = sizeof traits};
    if (config->ops->describe)
        config->ops->describe(config->backend, &traits);
    if (traits.max_parts > 1 && !config->ops->commit)
        return KVF_FAIL(KVF_ERR_BACKEND, "backend %s takes objects in parts, but has no commit",
                        config->backend_name);
    traits.threads =
        config->threaded && traits.threads ? (uint32_t)min_u64(traits.threads, MAX_THREADS) : 1;
    traits.batch_extents = traits.batch_extents ? traits.batch_extents : 1;
    traits.max_object_bytes = traits.max_object_bytes ? traits.max_object_bytes : UINT64_MAX;
    struct storage *storage =
        calloc(1, sizeof *storage + (traits.threads + 1) * sizeof(struct io_thread));
    if (!storage)
        return FAIL_NO_MEMORY("a backend");
    *storage = (struct storage){.config = *config,
                                .traits = traits,
                                .event_fd = -1,
                                .help_lock = PTHREAD_MUTEX_INITIALIZER,
                                .open_lock = PTHREAD_RWLOCK_INITIALIZER,
                                .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                .cannot_add_threads = !config->threaded,
                                .wakeup_ns = NEVER};
    list_init(&storage->requests);
    sched_init(&storage->sched);
    list_init(&storage->idle);

    kvf_status status = config->threaded ? KVF_OK : event_open(&storage->event_fd);
    if (!status)
        status = inline_open(storage);
    pthread_mutex_lock(&storage->lock);
    if (!status)
        status = add_thread(storage);
    pthread_mutex_unlock(&storage->lock);
    if (status) {
        inline_close(storage);
        storage_free(storage);
    } else {
        *storage_out = storage;
    }
    return status;
}

void storage_stop(struct storage *storage)
{
    if (!storage)
        return;
    pthread_mutex_lock(&storage->lock);
    atomic_store(&storage->closed, true);
    storage->cannot_add_threads = true;
    atomic_fetch_add(&storage->arrivals, 1);
    LIST_FOR_EACH (node, &storage->requests)
        halt(storage, CONTAINER_OF(node, struct request, node)->io, closed_error());
    while (storage->inline_io.state == INLINE_HELD) { /* by a post or a thread */
        pthread_mutex_unlock(&storage->lock);
        nanosleep(&(struct timespec){.tv_nsec = DEPENDENCY_POLL_NS}, NULL);
        pthread_mutex_lock(&storage->lock);
    }
    if (storage->inline_io.state == INLINE_POLLED || storage->inline_io.state == INLINE_HANDED_OVER)
        inline_finish(storage);
    inline_close(storage);
    LIST_FOR_EACH (node, &storage->idle)
        wake(storage, CONTAINER_OF(node, struct io_thread, idle_node));
    pthread_mutex_unlock(&storage->lock);

    if (!storage->config.threaded) {
        pthread_mutex_lock(&storage->help_lock);
        serve(storage->threads);
        pthread_mutex_unlock(&storage->help_lock);
    }
    for (unsigned i = 0; i < storage->thread_count; i++) {
        if (storage->config.threaded)
            pthread_join(storage->threads[i].id, NULL);
        io_thread_close(&storage->threads[i]);
    }
    /* Waits for queries. */
    pthread_rwlock_wrlock(&storage->open_lock);
    pthread_rwlock_unlock(&storage->open_lock);
}

void storage_free(struct storage *storage)
{
    if (!storage)
        return;
    close_fd(&storage->event_fd);
    pthread_rwlock_destroy(&storage->open_lock);
    pthread_mutex_destroy(&storage->help_lock);
    pthread_mutex_destroy(&storage->lock);
    free(storage);
}
