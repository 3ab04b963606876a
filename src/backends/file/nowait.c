/* Starting one block on the application's thread. RWF_NOWAIT makes the kernel refuse whatever would
 * block. O_DIRECT goes through Linux AIO, since io_uring would complete it on the submitting
 * thread, and so interrupt the application's system calls, and cancel it if that thread exits. */
#include "backends/file/file.h"

#include <linux/aio_abi.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static long get_event(const struct file_channel *channel, bool may_wait, struct io_event *event)
{
    struct timespec no_time = {0};
    return syscall(SYS_io_getevents, channel->aio, 1L, 1L, event, may_wait ? NULL : &no_time);
}

static bool has_aio(struct file_channel *channel)
{
    if (channel->aio || channel->lacks_aio)
        return !channel->lacks_aio;
    if (syscall(SYS_io_setup, 1L, &channel->aio) ||
        get_event(channel, false, &(struct io_event){0}) < 0) {
        kvf_log(KVF_LOG_INFO, "single O_DIRECT blocks go through a thread, since AIO is denied: %s",
                errno_text(errno));
        channel->lacks_aio = true;
    }
    return !channel->lacks_aio;
}

/* Returns zero, or a negative errno. */
static ssize_t submit(const struct kvf_batch *batch)
{
    const struct kvf_extent *extent = batch->extents;
    const struct file_channel *channel = batch->channel;
    struct iocb operation = {
        .aio_lio_opcode = batch->op == KVF_READ ? IOCB_CMD_PREADV : IOCB_CMD_PWRITEV,
        .aio_fildes = (uint32_t)file_of(extent->file)->fd,
        .aio_buf = (uintptr_t)extent->vectors,
        .aio_nbytes = extent->vector_count,
        .aio_offset = (int64_t)extent->offset,
        .aio_rw_flags = RWF_NOWAIT,
    };
    return syscall(SYS_io_submit, channel->aio, 1L, (struct iocb *[]){&operation}) < 0 ? -errno : 0;
}

/* A thread repeats what is left undone, and finds the cause. */
static void take_result(struct kvf_batch *batch, ssize_t result)
{
    struct kvf_extent *extent = batch->extents;
    batch->operations++;
    extent->done = result > 0 ? (uint64_t)result : 0;
    if (result == -EOPNOTSUPP || result == -EINVAL)
        file_of(extent->file)->lacks_nowait[batch->op == KVF_WRITE] = true;
    else if (error_is_final(batch->op, result))
        extent_fail_with(batch, extent, result);
}

/* A write past `ulimit -f` raises SIGXFSZ on its thread, and only ours block that. */
static bool may_write_here(const struct files *files, const struct kvf_extent *extent)
{
    struct rlimit size;
    return !files->syncs && !(file_of(extent->file)->flags & O_DSYNC) &&
           getrlimit(RLIMIT_FSIZE, &size) == 0 && extent->offset < size.rlim_cur;
}

bool files_start(struct kvf_batch *batch)
{
    const struct files *files = batch->backend;
    const struct kvf_extent *extent = batch->extents;
    const struct file *file = file_of(extent->file);
    bool is_write = batch->op == KVF_WRITE;
    bool is_direct = file->flags & O_DIRECT;
    if (!files->starts_inline || file->lacks_nowait[is_write] ||
        (is_write && !may_write_here(files, extent)) || !extent_is_aligned(extent) ||
        extent->offset + extent->length > INT64_MAX || (is_direct && !has_aio(batch->channel)))
        return false;
    files_check_batch(batch);
    if (extent->status)
        return false;
    batch->route_reason = is_direct ? "Linux AIO, from the post" : "the page cache, in the post";
    ssize_t result = is_direct ? submit(batch) : extent_move(batch->op, extent, RWF_NOWAIT);
    if (is_direct && !result)
        return true;
    take_result(batch, result);
    return false;
}

bool files_reap(struct kvf_batch *batch, bool may_wait)
{
    struct io_event event;
    if (get_event(batch->channel, may_wait, &event) != 1)
        return false;
    take_result(batch, (ssize_t)event.res);
    return true;
}
