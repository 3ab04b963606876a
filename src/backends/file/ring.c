/* Runs a batch's extents on io_uring. */
#include "backends/file/file.h"

#include <liburing.h>
#include <sched.h>
#include <stdlib.h>

#define SPIN_NS (150 * MICROSECOND)

kvf_status ring_open(unsigned depth, struct io_uring **ring_out)
{
    struct io_uring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return FAIL_NO_MEMORY("io_uring");
    int result = io_uring_queue_init(depth, ring, 0);
    if (result < 0) {
        free(ring);
        /* Before Linux 5.12 a ring counts as locked memory. */
        return KVF_FAIL(KVF_ERR_BACKEND, "io_uring is denied: %s%s", errno_text(-result),
                        result == -ENOMEM ? " (see ulimit -l)" : "");
    }
    *ring_out = ring;
    return KVF_OK;
}

void ring_close(struct io_uring *ring)
{
    if (ring)
        io_uring_queue_exit(ring);
    free(ring);
}

static void prepare(struct io_uring *ring, kvf_op op, struct kvf_extent *extent)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(ring);
    int fd = file_of(extent->file)->fd;
    unsigned count = (unsigned)extent->vector_count;
    if (op == KVF_READ)
        io_uring_prep_readv(entry, fd, extent->vectors, count, extent->offset);
    else
        io_uring_prep_writev(entry, fd, extent->vectors, count, extent->offset);
    io_uring_sqe_set_data(entry, extent);
}

static unsigned reap(struct io_uring *ring, struct kvf_batch *batch)
{
    unsigned count = 0;
    for (struct io_uring_cqe *event; io_uring_peek_cqe(ring, &event) == 0; count++) {
        struct kvf_extent *extent = io_uring_cqe_get_data(event);
        extent->done = event->res > 0 ? (uint64_t)event->res : 0;
        if (error_is_final(batch->op, event->res))
            extent_fail_with(batch, extent, event->res);
        io_uring_cqe_seen(ring, event);
    }
    batch->operations += count;
    return count;
}

/* The kernel uses the memory until each operation that it has taken is complete. */
static void drain(struct io_uring *ring, struct kvf_batch *batch, unsigned in_kernel)
{
    for (in_kernel -= reap(ring, batch); in_kernel; in_kernel -= reap(ring, batch))
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

/* Returns whether an operation has ended. Any error is left for the call that waits. */
static bool submit_and_spin(struct io_uring *ring)
{
    if (io_uring_submit(ring) <= 0)
        return false;
    for (uint64_t end = clock_ns() + SPIN_NS; !io_uring_cq_ready(ring) && clock_ns() < end;)
        sched_yield();
    return io_uring_cq_ready(ring);
}

bool ring_run(struct kvf_batch *batch, size_t count)
{
    const struct file_channel *channel = batch->channel;
    struct io_uring *ring = channel->ring;
    const struct files *files = batch->backend;
    unsigned in_flight = 0;
    for (size_t next = 0;; in_flight -= reap(ring, batch)) {
        for (; next < count && in_flight < files->queue_depth && !kvf_batch_is_stopped(batch);
             next++, in_flight++)
            prepare(ring, batch->op, channel->queued[next]);
        if (!in_flight)
            return true;
        if (batch_is_worth_polling(batch) && submit_and_spin(ring))
            continue;
        int result = io_uring_submit_and_wait(ring, next < count ? (in_flight + 3) / 4 : in_flight);
        if (result < 0 && result != -EINTR) {
            drain(ring, batch, in_flight - io_uring_sq_ready(ring));
            return false;
        }
    }
}
