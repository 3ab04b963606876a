/* What the engine's files share. */
#ifndef KVF_STORAGE_INTERNAL_H
#define KVF_STORAGE_INTERNAL_H

#include "storage/storage.h"
#include "sys/clock.h"

#include <stdio.h>

/* The part of one descriptor that is in a batch. */
struct fragment {
    uint64_t address, length;
    size_t extent;
    uint64_t start; /* within the extent */
};

/* The part of a request that one thread has taken. */
struct work_item {
    struct io_request *io;
    struct object *object;
    struct cursor from;
    size_t fragments;
    uint64_t bytes;
    bool is_alone;
};

/* One of the engine's threads, or without threads whichever caller helps. */
struct io_thread {
    struct storage *storage;
    pthread_t id;
    struct list idle_node;
    atomic_uint asleep; /* a futex */
    void *channel;

    struct work_item item;
    struct kvf_batch batch;
    const atomic_bool *stop; /* with due_ns, what stops the batch */
    uint64_t due_ns;
    const struct kvf_extent *first_failure;
    char error[ERROR_TEXT_BYTES]; /* of first_failure */

    size_t capacity; /* of each of the next four */
    struct fragment *fragments;
    struct kvf_extent *extents;
    struct iovec *vectors;
    void **memories;
    struct region **held;
    size_t held_count, held_capacity;

    struct device *gpu; /* of the batch's memory; NULL for host memory */
    bool is_staged, spans_gpus;
    char *staging; /* pinned */
    size_t staging_bytes;
    const struct device *staging_device;
};

enum inline_state {
    INLINE_OFF,
    INLINE_FREE,
    INLINE_HELD,        /* by a caller or a thread that is in the driver */
    INLINE_POLLED,      /* in flight, for its owner to reap */
    INLINE_HANDED_OVER, /* in flight, for the next free thread */
};

/* The one block that was started in its post. */
struct inline_io {
    _Atomic(enum inline_state) state;
    struct timer timer;
    struct io_thread thread;
};

struct storage {
    struct storage_config config;
    struct kvf_storage_traits traits;
    atomic_bool closed;
    int event_fd;               /* without threads */
    pthread_mutex_t help_lock;  /* held while a caller stands in for the missing thread */
    pthread_rwlock_t open_lock; /* queries hold it for reading */
    atomic_uint arrivals;       /* what a spinning thread watches */

    pthread_mutex_t lock;      /* of the rest, and of running requests */
    struct list requests;      /* all that run */
    struct sched sched;        /* those with batches left */
    struct timer_queue timers; /* deadlines, and polls of the application's GPU work */
    struct list idle;          /* sleeping threads, the latest last */
    unsigned thread_count, busy, busy_with_bulk, waking;
    size_t uncommitted; /* requests with an object that waits for its commit */
    int poster_cpu;     /* of the latest post */
    bool has_spinner, has_deadlines, cannot_add_threads;
    uint64_t wakeup_ns; /* when a sleeping thread will next look at the timers; or NEVER */
    struct inline_io inline_io;
    struct io_thread threads[]; /* one more than may be busy */
};

static inline const struct segment *segment_at(const struct io_request *io, size_t position)
{
    return &io->request->plan.segments[io->order[position]];
}

static inline const struct kvf_file *file_of(const struct storage *storage,
                                             const struct region *region)
{
    return region->handles[storage->config.backend_index].handle;
}

/* engine.c. Both under its lock. */
/* Wakes one thread at most. That thread wakes the next, if there is more to do. */
void storage_wake_a_thread(struct storage *storage);
/* For a request with no dependency left: queues it if it has batches left, and else ends it once
 * none is in flight. */
void storage_requeue_or_finish(struct storage *storage, struct io_request *io);

/* inline.c */
kvf_status inline_open(struct storage *storage);
void inline_close(struct storage *storage); /* also after that has failed */
/* These two give up the engine's lock while the driver works. The first returns false if the
 * request is to be queued. The second waits for a block that was handed over. */
bool inline_start(struct io_request *io);
void inline_finish(struct storage *storage);

/* work_item.c. All under the engine's lock. */
void io_request_reset(struct io_request *io);
/* The item has no fragments if all that is left of its object is to commit it. */
struct work_item io_request_next_item(struct io_request *io);
/* Fails what no thread has taken, and asks the driver to drop the rest. */
void io_request_stop(struct io_request *io, kvf_status status);
/* Records the outcome of a batch that has run. */
void io_request_account(struct io_request *io, const struct io_thread *thread);
/* Fails a work item that could not run. kvf_last_error() is the reason. */
void io_request_fail_item(struct io_request *io, const struct work_item *item, kvf_status status);
/* Fails an object that was not committed. kvf_last_error() is the reason, unless one is known. */
void io_request_fail_commit(struct io_request *io, struct object *object, kvf_status status);
/* Completes the error of a request that has ended. */
void io_request_count_failures(struct io_request *io);

/* batch.c. These run without the lock. */
/* Makes room for a short batch, whose preparation then allocates nothing. */
kvf_status batch_reserve(struct io_thread *thread);
/* Turns the work item into extents, and holds their regions until batch_release_regions(), even on
 * failure. */
kvf_status batch_prepare(struct io_thread *thread);
kvf_status batch_run(struct io_thread *thread);
void batch_release_regions(struct io_thread *thread);
void io_thread_close(struct io_thread *thread);

/* staging.c */
/* Runs the batch on pinned memory, and copies between that and the GPU. */
kvf_status staging_run(struct io_thread *thread);
void staging_free(struct io_thread *thread);

static inline bool fragment_is_done(const struct io_thread *thread, const struct fragment *fragment)
{
    return fragment->start + fragment->length <= thread->extents[fragment->extent].done;
}

#endif
