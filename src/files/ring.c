#include "files/files.h"

#include <liburing.h>
#include <sched.h>
#include <stdlib.h>

#define SPIN_NS (150 * MICROSECOND)

struct ring {
    struct io_uring uring;
    unsigned depth;
};

kvf_status ring_open(unsigned depth, struct ring **ring_out)
{
    struct ring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return FAIL_NO_MEMORY("io_uring");
    int result = io_uring_queue_init(depth, &ring->uring, 0);
    if (result < 0) {
        free(ring);
        /* Before Linux 5.12 a ring counts as locked memory. */
        return KVF_FAIL(KVF_ERR_BACKEND, "io_uring is denied: %s%s", errno_text(-result),
                        result == -ENOMEM ? " (see ulimit -l)" : "");
    }
    ring->depth = depth;
    *ring_out = ring;
    return KVF_OK;
}

void ring_close(struct ring *ring)
{
    io_uring_queue_exit(&ring->uring);
    free(ring);
}

static void prepare(struct ring *ring, kvf_op op, struct extent *extent)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);
    int fd = file_from(extent->file)->fd;
    unsigned count = (unsigned)extent->vector_count;
    if (op == KVF_READ)
        io_uring_prep_readv(entry, fd, extent->vectors, count, extent->offset);
    else
        io_uring_prep_writev(entry, fd, extent->vectors, count, extent->offset);
    io_uring_sqe_set_data(entry, extent);
}

/* These may tell of a failed writeback, which a second try would not hear of again. */
static bool is_final(kvf_op op, int result)
{
    return op == KVF_WRITE && (result == -EIO || result == -ENOSPC || result == -EDQUOT);
}

static unsigned reap(struct ring *ring, struct batch *batch)
{
    unsigned count = 0;
    for (struct io_uring_cqe *event; io_uring_peek_cqe(&ring->uring, &event) == 0; count++) {
        struct extent *extent = io_uring_cqe_get_data(event);
        extent->done = event->res > 0 ? (uint64_t)event->res : 0;
        if (is_final(batch->op, event->res))
            extent_fail_with(batch, extent, event->res);
        io_uring_cqe_seen(&ring->uring, event);
    }
    batch->operations += count;
    return count;
}

/* The kernel uses the memory until each operation that it has taken is complete. */
static void drain(struct ring *ring, struct batch *batch, unsigned in_kernel)
{
    for (in_kernel -= reap(ring, batch); in_kernel; in_kernel -= reap(ring, batch))
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

/* Returns whether an operation has ended. Any error is left for the call that waits. */
static bool submit_and_spin(struct ring *ring)
{
    if (io_uring_submit(&ring->uring) <= 0)
        return false;
    for (uint64_t end = clock_ns() + SPIN_NS; !io_uring_cq_ready(&ring->uring) && clock_ns() < end;)
        sched_yield();
    return io_uring_cq_ready(&ring->uring);
}

bool ring_run(struct ring *ring, struct batch *batch, const size_t *extents, size_t count)
{
    unsigned out = 0;
    for (size_t next = 0;; out -= reap(ring, batch)) {
        for (; next < count && out < ring->depth && !batch_is_stopped(batch); next++, out++)
            prepare(ring, batch->op, &batch->extents[extents[next]]);
        if (!out)
            return true;
        if (batch_is_brief(batch) && submit_and_spin(ring))
            continue;
        int result = io_uring_submit_and_wait(&ring->uring, next < count ? (out + 3) / 4 : out);
        if (result < 0 && result != -EINTR) {
            drain(ring, batch, out - io_uring_sq_ready(&ring->uring));
            return false;
        }
    }
}
