/* Moving a batch. A plain system call is the quickest way through the page cache, and io_uring the
 * quickest to a device. Whatever io_uring leaves undone gets a plain call, which finishes it or
 * finds the cause. */
#include "backends/file/file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

void file_channel_close(void *backend, void *state)
{
    (void)backend;
    struct file_channel *channel = state;
    ring_close(channel->ring);
    if (channel->aio)
        syscall(SYS_io_destroy, channel->aio);
    free(channel->bounce);
}

void extent_fail_with(struct kvf_batch *batch, struct kvf_extent *extent, ssize_t result)
{
    const struct file *file = file_of(extent->file);
    uint64_t reached = extent->offset + extent->done;
    struct stat facts;
    kvf_status status = KVF_ERR_BACKEND;
    if (result == 0 && batch->op == KVF_READ) {
        bool has_size = fstat(file->fd, &facts) == 0 && S_ISREG(facts.st_mode);
        status = KVF_FAIL(KVF_ERR_NOT_FOUND, "it reaches past the end of the file, %s %" PRIu64,
                          has_size ? "whose size is" : "which has no byte",
                          has_size ? (uint64_t)facts.st_size : reached);
    } else if (result == -EBADF && batch->op == KVF_READ && (file->flags & O_ACCMODE) == O_WRONLY) {
        kvf_set_error("the file was opened write-only");
    } else {
        kvf_set_error("%s at offset %" PRIu64 ": %s",
                      extent->done ? "it was cut short" : "it failed", reached,
                      result ? errno_text((int)-result) : "the file takes no more");
    }
    kvf_extent_fail(batch, extent, status);
}

void extent_account(struct kvf_batch *batch, struct kvf_extent *extent, ssize_t result)
{
    batch->operations++;
    if (result > 0)
        extent->done += (uint64_t)result;
    else if (result != -EINTR)
        extent_fail_with(batch, extent, result);
}

ssize_t extent_move(kvf_op op, const struct kvf_extent *extent, int flags)
{
    int fd = file_of(extent->file)->fd;
    struct iov_cursor at = iov_seek(extent->vectors, extent->done);
    struct iovec first = {(char *)at.vector->iov_base + at.offset, at.vector->iov_len - at.offset};
    int count = at.offset ? 1 : (int)(extent->vectors + extent->vector_count - at.vector);
    const struct iovec *vectors = at.offset ? &first : at.vector;

    /* To preadv2(), an offset of -1 would mean the descriptor's own position. */
    if (extent->offset + extent->length > INT64_MAX)
        return -EOVERFLOW;
    off_t offset = (off_t)(extent->offset + extent->done);
    ssize_t result;
    if (op == KVF_WRITE)
        result = count == 1 && !flags ? pwrite(fd, first.iov_base, first.iov_len, offset)
                                      : pwritev2(fd, vectors, count, offset, flags);
    else
        result = count == 1 && !flags ? pread(fd, first.iov_base, first.iov_len, offset)
                                      : preadv2(fd, vectors, count, offset, flags);
    return result < 0 ? -errno : result;
}

static void call_kernel(struct kvf_batch *batch, struct kvf_extent *extent)
{
    if (extent_is_aligned(extent))
        extent_account(batch, extent, extent_move(batch->op, extent, 0));
    else
        extent_bounce(batch, extent);
}

static bool has_ring(const struct files *files, struct file_channel *channel)
{
    if (files->engine == ENGINE_THREADS || channel->lacks_ring)
        return false;
    if (!channel->ring && ring_open(files->queue_depth, &channel->ring)) {
        kvf_log(KVF_LOG_WARN, "a thread goes on with plain system calls: %s", kvf_last_error());
        channel->lacks_ring = true;
    }
    return channel->ring;
}

/* Whether the extent should go to the ring. Buffered reads are first tried without waiting, until
 * one misses the page cache. */
static bool wants_ring(const struct files *files, struct kvf_batch *batch,
                       struct kvf_extent *extent, bool *is_cached)
{
    int flags = file_of(extent->file)->flags;
    if (!extent_is_aligned(extent) || extent->offset + extent->length > INT64_MAX)
        return false;
    if (files->engine == ENGINE_URING || (flags & O_DIRECT))
        return true;
    if (batch->op == KVF_WRITE)
        return flags & O_DSYNC;
    if (!*is_cached)
        return true;
    ssize_t result = extent_move(batch->op, extent, RWF_NOWAIT);
    batch->operations++;
    extent->done = result > 0 ? (uint64_t)result : 0;
    *is_cached = result != -EAGAIN;
    return !*is_cached;
}

static void try_on_ring(struct kvf_batch *batch)
{
    const struct files *files = batch->backend;
    struct file_channel *channel = batch->channel;
    batch->route_reason = files->threads_reason;
    /* With one operation there is nothing to overlap, but only on a ring can it be polled. */
    if ((batch->count == 1 && files->engine != ENGINE_URING && !batch_is_worth_polling(batch)) ||
        !has_ring(files, channel))
        return;
    size_t count = 0;
    bool is_cached = true;
    for (size_t i = 0; i < batch->count && !kvf_batch_is_stopped(batch); i++) {
        struct kvf_extent *extent = &batch->extents[i];
        if (!extent->status && wants_ring(files, batch, extent, &is_cached))
            channel->queued[count++] = extent;
    }
    if (!count)
        return;
    batch->route_reason = "io_uring";
    if (!ring_run(batch, count)) {
        ring_close(channel->ring);
        channel->ring = NULL;
    }
}

void files_move(struct kvf_batch *batch, void (*try_all)(struct kvf_batch *batch),
                void (*move_next)(struct kvf_batch *batch, struct kvf_extent *extent))
{
    const struct files *files = batch->backend;
    uint64_t began_ns = files->syncs ? clock_ns() : 0;
    files_check_batch(batch);
    try_all(batch);
    for (size_t i = 0; i < batch->count; i++) {
        struct kvf_extent *extent = &batch->extents[i];
        while (!extent->status && extent->done < extent->length && !kvf_batch_is_stopped(batch))
            move_next(batch, extent);
    }
    if (files->syncs && batch->op == KVF_WRITE)
        files_sync_batch(batch, began_ns);
}

void files_run(struct kvf_batch *batch)
{
    files_move(batch, try_on_ring, call_kernel);
}
