/* Moving a batch. A plain system call is the quickest way through the page cache, and io_uring the
 * quickest to a device. Whatever io_uring leaves undone gets a plain call, which finishes it or
 * finds the cause. */
#include "files/files.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

void file_channel_close(struct file_channel *channel)
{
    if (channel->ring)
        ring_close(channel->ring);
    free(channel->bounce);
    free(channel->queued);
}

void extent_fail_with(struct batch *batch, struct extent *extent, ssize_t result)
{
    const struct file *file = file_from(extent->file);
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
    extent_fail(batch, extent, status);
}

/* One system call for what is left. Returns bytes, or a negative errno. */
static ssize_t move_some(struct batch *batch, struct extent *extent, int flags)
{
    int fd = file_from(extent->file)->fd;
    uint64_t skipped = extent->done;
    const struct iovec *vectors = extent->vectors + extent_seek(extent, &skipped);
    struct iovec first = {(char *)vectors->iov_base + skipped, vectors->iov_len - skipped};
    int count = skipped ? 1 : (int)(extent->vectors + extent->vector_count - vectors);
    vectors = skipped ? &first : vectors;

    /* To preadv2(), an offset of -1 would mean the descriptor's own position. */
    if (extent->offset + extent->length > INT64_MAX)
        return -EOVERFLOW;
    off_t offset = (off_t)(extent->offset + extent->done);
    ssize_t result;
    if (batch->op == KVF_WRITE)
        result = count == 1 ? pwrite(fd, first.iov_base, first.iov_len, offset)
                            : pwritev(fd, vectors, count, offset);
    else
        result = count == 1 && !flags ? pread(fd, first.iov_base, first.iov_len, offset)
                                      : preadv2(fd, vectors, count, offset, flags);
    batch->operations++;
    extent->done += result > 0 ? (uint64_t)result : 0;
    return result < 0 ? -errno : result;
}

static void finish(struct file_channel *channel, struct batch *batch, struct extent *extent)
{
    while (extent_is_open(extent) && !batch_is_stopped(batch)) {
        if (!extent_is_aligned(extent)) {
            extent_bounce(channel, batch, extent);
            return;
        }
        ssize_t result = move_some(batch, extent, 0);
        if (result <= 0 && result != -EINTR)
            extent_fail_with(batch, extent, result);
    }
}

static bool has_ring(struct file_channel *channel, size_t extents)
{
    if (channel->files->engine == ENGINE_THREADS || channel->lacks_ring)
        return false;
    if (extents > channel->queued_capacity) {
        size_t *queued = reallocarray(channel->queued, extents, sizeof *queued);
        if (!queued)
            return false;
        channel->queued = queued;
        channel->queued_capacity = extents;
    }
    if (!channel->ring && ring_open(channel->files->queue_depth, &channel->ring)) {
        kvf_log(KVF_LOG_WARN, "a thread goes on with plain system calls: %s", kvf_last_error());
        channel->lacks_ring = true;
    }
    return channel->ring;
}

/* Finds out by reading what the page cache has, until something is missing from it. */
static bool wants_ring(const struct files *files, struct batch *batch, struct extent *extent,
                       bool *is_cached)
{
    int flags = file_from(extent->file)->flags;
    if (!extent_is_aligned(extent) || extent->offset + extent->length > INT64_MAX)
        return false;
    if (files->engine == ENGINE_URING || (flags & O_DIRECT))
        return true;
    if (batch->op == KVF_WRITE)
        return flags & O_DSYNC;
    ssize_t result = *is_cached ? move_some(batch, extent, RWF_NOWAIT) : -EAGAIN;
    *is_cached = result != -EAGAIN;
    return !*is_cached;
}

/* Returns whether the ring took any. */
static bool run_on_ring(struct file_channel *channel, struct batch *batch)
{
    /* With one operation there is nothing to overlap, but only on a ring can it be polled. */
    if ((batch->count == 1 && channel->files->engine != ENGINE_URING && !batch_is_brief(batch)) ||
        !has_ring(channel, batch->count))
        return false;
    size_t count = 0;
    bool is_cached = true;
    for (size_t i = 0; i < batch->count && !batch_is_stopped(batch); i++) {
        struct extent *extent = &batch->extents[i];
        if (extent_is_open(extent) && wants_ring(channel->files, batch, extent, &is_cached))
            channel->queued[count++] = i;
    }
    if (count && !ring_run(channel->ring, batch, channel->queued, count)) {
        ring_close(channel->ring);
        channel->ring = NULL;
    }
    return count;
}

void files_check_batch(struct batch *batch)
{
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < batch->count; i++) {
        if (!i || batch->extents[i].file != batch->extents[i - 1].file)
            status = file_check(file_from(batch->extents[i].file));
        if (status)
            extent_fail(batch, &batch->extents[i], status);
    }
}

void files_run(struct file_channel *channel, struct batch *batch)
{
    uint64_t began_ns = channel->files->syncs ? clock_ns() : 0;
    files_check_batch(batch);
    batch->how = run_on_ring(channel, batch) ? "io_uring" : channel->files->threads_how;
    for (size_t i = 0; i < batch->count; i++)
        finish(channel, batch, &batch->extents[i]);
    files_sync_batch(channel->files, batch, began_ns);
}
