/* Moving GPU memory with cuFile. Whatever one of its batches leaves undone gets a blocking call,
 * which finishes it or finds the cause. */
#include "backends/file/gds.h"

#include <stdlib.h>

#define POLL_BACKOFF_NS (10 * MILLISECOND)
#define DRAIN_TIMEOUT_NS (5 * SECOND)

void gds_channel_close(void *backend, void *state)
{
    struct gds_channel *channel = state;
    if (channel->batch)
        channel->gds->cufile.batch_destroy(channel->batch);
    file_channel_close(backend, state);
}

/* The operation for the bytes from `start` within the extent. */
static struct gds_operation operation_at(const struct gds *gds, kvf_op op,
                                         const struct kvf_extent *extent, uint64_t start)
{
    struct iov_cursor at = iov_seek(extent->vectors, start);
    void *base = extent->memories[at.vector - extent->vectors];
    return (struct gds_operation){
        .mode = GDS_BATCH_MODE,
        .base = base,
        .file_offset = (off_t)(extent->offset + start),
        .memory_offset = (off_t)((uintptr_t)at.vector->iov_base - (uintptr_t)base + at.offset),
        .length = min_u64(at.vector->iov_len - at.offset, gds->max_operation_bytes),
        .file = gds_file_of(extent->file)->handle,
        .opcode = op == KVF_READ ? GDS_READ : GDS_WRITE};
}

static void call_cufile(struct kvf_batch *batch, struct kvf_extent *extent)
{
    const struct gds *gds = batch->backend;
    struct gds_operation next = operation_at(gds, batch->op, extent, extent->done);
    ssize_t result = batch->op == KVF_READ
                         ? gds->cufile.read(next.file, next.base, next.length, next.file_offset,
                                            next.memory_offset)
                         : gds->cufile.write(next.file, next.base, next.length, next.file_offset,
                                             next.memory_offset);
    batch->operations++;
    /* cuFile's own errors are documented as negative results, but some versions put them in
     * errno or leave out the sign. */
    int error = result == -1 ? errno : (int)labs(result);
    if (result > 0 && (size_t)result <= next.length)
        extent->done += (uint64_t)result;
    else if (result > 0 || error > GDS_FIRST_ERROR)
        kvf_extent_fail(batch, extent,
                        cufile_check((struct gds_result){(unsigned)error, 0}, "move it"));
    else if (error != EINTR)
        extent_fail_with(batch, extent, -error);
}

static void disable_batches(struct gds_channel *channel)
{
    kvf_log(KVF_LOG_WARN, "a thread of backend %s goes on without batches: %s", GDS_NAME,
            kvf_last_error());
    if (channel->batch)
        channel->gds->cufile.batch_destroy(channel->batch);
    channel->batch = NULL;
    channel->lacks_batch = true;
}

/* Waits for a second at most, and takes the operations that have ended from *left. */
static kvf_status collect(struct gds_channel *channel, unsigned *left, bool *is_silent_out)
{
    unsigned got = *left;
    kvf_status status =
        cufile_check(channel->gds->cufile.batch_wait(channel->batch, *left, &got, channel->events,
                                                     &(struct timespec){.tv_sec = 1}),
                     "tell how a batch went");
    for (const struct gds_event *event = channel->events; !status && event < channel->events + got;
         event++) {
        if (event->status == GDS_WAITING || event->status == GDS_PENDING)
            continue;
        struct submitted *submitted = event->cookie;
        submitted->result = event->status == GDS_COMPLETE ? (ssize_t)event->result : 0;
        --*left;
    }
    *is_silent_out = !status && !got;
    return status;
}

/* Cancelling need not stop what is under way, so only its event proves that an operation has let
 * go of the memory. The request runs until then, however often polling fails. */
static void await_operations(struct gds_channel *channel, unsigned left)
{
    for (bool warned = false; left;) {
        bool is_silent;
        if (collect(channel, &left, &is_silent) == KVF_OK)
            continue;
        if (!warned)
            kvf_log(KVF_LOG_WARN, "backend %s holds a request's memory until cuFile answers: %s",
                    GDS_NAME, kvf_last_error());
        warned = true;
        nanosleep(&(struct timespec){.tv_nsec = POLL_BACKOFF_NS}, NULL);
    }
}

/* cuFile may have started some of a batch that it refuses, and does not say how many. It may have
 * started none, so unlike await_operations() this cannot wait for ever. */
static void drain_refused_batch(struct gds_channel *channel, unsigned left)
{
    channel->gds->cufile.batch_cancel(channel->batch);
    for (uint64_t progress_ns = clock_ns(); clock_ns() - progress_ns < DRAIN_TIMEOUT_NS;) {
        unsigned before = left;
        bool is_silent;
        (void)collect(channel, &left, &is_silent);
        if (is_silent || !left)
            return;
        if (left < before)
            progress_ns = clock_ns();
        else
            nanosleep(&(struct timespec){.tv_nsec = POLL_BACKOFF_NS}, NULL);
    }
    kvf_log(KVF_LOG_WARN,
            "backend %s stops waiting for a batch that cuFile refused, which may still use a "
            "request's memory",
            GDS_NAME);
}

static void submit(struct gds_channel *channel, struct kvf_batch *batch, unsigned count)
{
    struct gds_result result =
        channel->gds->cufile.batch_submit(channel->batch, count, channel->operations, 0);
    if (result.code != GDS_OK) {
        drain_refused_batch(channel, count);
        cufile_check(result, "start a batch");
        disable_batches(channel);
        return;
    }
    await_operations(channel, count);
    batch->operations += count;
    for (unsigned i = 0; i < count; i++) {
        const struct submitted *each = &channel->submitted[i];
        if (each->result > 0 && (size_t)each->result <= channel->operations[i].length &&
            each->extent->done == each->start)
            each->extent->done += (uint64_t)each->result;
    }
}

static void run_in_batches(struct gds_channel *channel, struct kvf_batch *batch)
{
    const struct gds *gds = channel->gds;
    unsigned count = 0;
    for (struct kvf_extent *extent = batch->extents; extent < batch->extents + batch->count;
         extent++) {
        for (uint64_t start = 0; !extent->status && start < extent->length;) {
            if (!channel->batch || kvf_batch_is_stopped(batch))
                return;
            channel->submitted[count] = (struct submitted){extent, start, 0};
            channel->operations[count] = operation_at(gds, batch->op, extent, start);
            channel->operations[count].cookie = &channel->submitted[count];
            start += channel->operations[count].length;
            if (++count == gds->batch_limit) {
                submit(channel, batch, count);
                count = 0;
            }
        }
    }
    if (count)
        submit(channel, batch, count);
}

static void try_in_batches(struct kvf_batch *batch)
{
    struct gds_channel *channel = batch->channel;
    const struct gds *gds = channel->gds = batch->backend;
    if (gds->batch_limit && !channel->batch && !channel->lacks_batch) {
        void *created = NULL;
        if (cufile_check(gds->cufile.batch_create(&created, gds->batch_limit), "make a batch"))
            disable_batches(channel);
        else
            channel->batch = created;
    }
    if (channel->batch)
        run_in_batches(channel, batch);
    batch->route_reason = channel->lacks_batch ? "cuFile, without its batches" : gds->route_reason;
}

void gds_run(struct kvf_batch *batch)
{
    if (batch->in_vram)
        files_move(batch, try_in_batches, call_cufile);
    else
        files_run(batch);
}
