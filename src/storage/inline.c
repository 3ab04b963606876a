/* One short block is started in its post, where the driver can do that without blocking, and reaped
 * by whoever polls it. That saves two hand-overs between threads. An I/O thread takes it over once
 * its owner sleeps, or after a millisecond, so it ends with no further call. */
#include "storage/internal.h"

#include <stdlib.h>

#define MAX_INLINE_BYTES (64 * KIB)
#define HAND_OVER_NS MILLISECOND

static bool is_in_state(const struct io_request *io, enum inline_state state)
{
    const struct inline_io *slot = &io->storage->inline_io;
    return slot->state == state && slot->thread.item.io == io;
}

/* It is left set when a block ends, so that a run of posts wakes a thread only once. */
static void timer_expired(struct timer *timer)
{
    struct storage *storage = CONTAINER_OF(timer, struct storage, inline_io.timer);
    struct inline_io *slot = &storage->inline_io;
    if (slot->state != INLINE_POLLED)
        return;
    uint64_t due_ns = slot->thread.item.io->request->start_ns + HAND_OVER_NS;
    if (clock_ns() < due_ns)
        timer_set(&storage->timers, timer, due_ns);
    else
        slot->state = INLINE_HANDED_OVER;
}

kvf_status inline_open(struct storage *storage)
{
    struct inline_io *slot = &storage->inline_io;
    const struct kvf_storage_ops *ops = storage->config.ops;
    if (!ops->start || !ops->reap || !storage->config.threaded || storage->traits.max_parts)
        return KVF_OK;
    slot->timer.expire = timer_expired;
    slot->thread.storage = storage;
    slot->thread.channel = calloc(1, max_u64(ops->channel_bytes, 1));
    slot->state = slot->thread.channel ? INLINE_FREE : INLINE_OFF;
    return slot->thread.channel ? batch_reserve(&slot->thread) : FAIL_NO_MEMORY("a backend");
}

void inline_close(struct storage *storage)
{
    if (storage->inline_io.state != INLINE_OFF)
        io_thread_close(&storage->inline_io.thread);
    storage->inline_io.state = INLINE_OFF;
}

/* What the driver has neither moved nor failed goes to a thread, from its beginning. */
static void end(struct storage *storage, bool was_offered)
{
    struct io_thread *thread = &storage->inline_io.thread;
    struct io_request *io = thread->item.io;
    const struct kvf_extent *extent = thread->extents;
    bool has_ended = was_offered && (extent->status || extent->done == extent->length);
    if (has_ended)
        io_request_account(io, thread);
    else if (atomic_load(&io->stop))
        io_request_fail_item(io, &thread->item, io->stop_cause);
    else
        io->request->cursor = thread->item.from;
    batch_release_regions(thread);
    io->request->batches_out--;
    storage->inline_io.state = INLINE_FREE;
    storage_requeue_or_finish(storage, io);
    if (!has_ended)
        storage_wake_a_thread(storage);
}

bool inline_start(struct io_request *io)
{
    struct storage *storage = io->storage;
    struct inline_io *slot = &storage->inline_io;
    struct request *request = io->request;
    if (slot->state != INLINE_FREE || io->order_count != 1 ||
        request->plan.bytes > MAX_INLINE_BYTES || request->plan.type[LOCAL] != KVF_MEM_DRAM ||
        !sched_is_empty(&storage->sched) || storage->busy == storage->traits.threads)
        return false;
    slot->state = INLINE_HELD;
    slot->thread.item = io_request_next_item(io);
    request->batches_out++;
    request->stats.phase = PHASE_PEER;
    pthread_mutex_unlock(&storage->lock);

    bool is_offered = batch_prepare(&slot->thread) == KVF_OK;
    bool is_in_flight = is_offered && storage->config.ops->start(&slot->thread.batch);

    pthread_mutex_lock(&storage->lock);
    if (is_in_flight) {
        slot->state = INLINE_POLLED;
        if (!timer_is_set(&slot->timer))
            timer_set(&storage->timers, &slot->timer, request->start_ns + HAND_OVER_NS);
    } else {
        end(storage, is_offered);
    }
    if (timer_queue_next_ns(&storage->timers) < storage->wakeup_ns && !storage->has_spinner)
        storage_wake_a_thread(storage);
    return true;
}

bool io_request_poll(struct request *request)
{
    struct storage *storage = request->io->storage;
    /* A look without the lock, so that polling other requests does not slow the threads. */
    if (storage->inline_io.state != INLINE_POLLED)
        return false;
    pthread_mutex_lock(&storage->lock);
    bool is_ours = is_in_state(request->io, INLINE_POLLED);
    if (is_ours && storage->config.ops->reap(&storage->inline_io.thread.batch, false))
        end(storage, true);
    pthread_mutex_unlock(&storage->lock);
    return is_ours;
}

void io_request_hand_over(struct request *request)
{
    struct storage *storage = request->io->storage;
    if (storage->inline_io.state != INLINE_POLLED)
        return;
    pthread_mutex_lock(&storage->lock);
    if (is_in_state(request->io, INLINE_POLLED)) {
        storage->inline_io.state = INLINE_HANDED_OVER;
        storage_wake_a_thread(storage);
    }
    pthread_mutex_unlock(&storage->lock);
}

void inline_finish(struct storage *storage)
{
    storage->inline_io.state = INLINE_HELD;
    pthread_mutex_unlock(&storage->lock);
    while (!storage->config.ops->reap(&storage->inline_io.thread.batch, true)) {
    }
    pthread_mutex_lock(&storage->lock);
    end(storage, true);
}
