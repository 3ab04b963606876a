/* Moving GPU memory with cuFile. Whatever one of its batches leaves undone gets a blocking call,
 * which finishes it or finds the cause. */
#include "backends/gds/gds.h"

#include <stdlib.h>

#define ASK_AGAIN_NS (10 * MILLISECOND)
#define DRAIN_PATIENCE_NS (5 * SECOND)

struct submitted {
    struct extent *extent;
    uint64_t start; /* within it */
    ssize_t result;
};

kvf_status gds_channel_open(void *backend, void **channel_out)
{
    const struct gds *gds = backend;
    struct gds_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return FAIL_NO_MEMORY("a channel");
    channel->gds = gds;
    channel->files.files = &gds->files;
    channel->operations = calloc(gds->batch_limit + 1, sizeof *channel->operations);
    channel->events = calloc(gds->batch_limit + 1, sizeof *channel->events);
    channel->submitted = calloc(gds->batch_limit + 1, sizeof *channel->submitted);
    if (!channel->operations || !channel->events || !channel->submitted) {
        gds_channel_close(channel);
        return FAIL_NO_MEMORY("a channel");
    }
    *channel_out = channel;
    return KVF_OK;
}

void gds_channel_close(void *state)
{
    struct gds_channel *channel = state;
    if (channel->batch)
        channel->gds->cufile.batch_destroy(channel->batch);
    file_channel_close(&channel->files);
    free(channel->operations);
    free(channel->events);
    free(channel->submitted);
    free(channel);
}

/* The operation for the bytes from `start` within the extent. */
static struct gds_operation operation_at(const struct gds *gds, kvf_op op,
                                         const struct extent *extent, uint64_t start)
{
    uint64_t skipped = start;
    size_t index = extent_seek(extent, &skipped);
    const struct iovec *vector = &extent->vectors[index];
    void *base = extent->memories[index];
    return (struct gds_operation){
        .mode = GDS_BATCH_MODE,
        .base = base,
        .file_offset = (off_t)(extent->offset + start),
        .memory_offset = (off_t)((uintptr_t)vector->iov_base - (uintptr_t)base + skipped),
        .length = min_u64(vector->iov_len - skipped, gds->longest_operation),
        .file = gds_file_from(extent->file)->handle,
        .opcode = op == KVF_READ ? GDS_READ : GDS_WRITE};
}

static void finish(const struct gds *gds, struct batch *batch, struct extent *extent)
{
    while (extent_is_open(extent) && !batch_is_stopped(batch)) {
        struct gds_operation next = operation_at(gds, batch->op, extent, extent->done);
        ssize_t result = batch->op == KVF_READ
                             ? gds->cufile.read(next.file, next.base, next.length, next.file_offset,
                                                next.memory_offset)
                             : gds->cufile.write(next.file, next.base, next.length,
                                                 next.file_offset, next.memory_offset);
        batch->operations++;
        /* Its own errors are documented as negative results, but some versions put them in errno
         * or leave out the sign. */
        int error = result == -1 ? errno : (int)labs(result);
        if (result > 0 && (size_t)result <= next.length)
            extent->done += (uint64_t)result;
        else if (result > 0 || error > GDS_FIRST_ERROR)
            extent_fail(batch, extent,
                        cufile_check((struct gds_result){(unsigned)error, 0}, "move it"));
        else if (error != EINTR)
            extent_fail_with(batch, extent, -error);
    }
}

static void give_up_batches(struct gds_channel *channel)
{
    const struct gds *gds = channel->gds;
    kvf_log(KVF_LOG_WARN, "a thread of backend %s goes on without batches: %s", gds->name,
            kvf_last_error());
    if (channel->batch)
        gds->cufile.batch_destroy(channel->batch);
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
 * go of the memory. The request runs until then, however often the question fails. */
static void await_operations(struct gds_channel *channel, unsigned left)
{
    for (bool warned = false; left;) {
        bool is_silent;
        if (collect(channel, &left, &is_silent) == KVF_OK)
            continue;
        if (!warned)
            kvf_log(KVF_LOG_WARN, "backend %s holds a request's memory until cuFile answers: %s",
                    channel->gds->name, kvf_last_error());
        warned = true;
        nanosleep(&(struct timespec){.tv_nsec = ASK_AGAIN_NS}, NULL);
    }
}

/* cuFile may have started some of a batch that it refuses, and does not say how many. It may have
 * started none, so unlike await_operations() this cannot wait for ever. */
static void await_silence(struct gds_channel *channel, unsigned left)
{
    channel->gds->cufile.batch_cancel(channel->batch);
    for (uint64_t progress_ns = clock_ns(); clock_ns() - progress_ns < DRAIN_PATIENCE_NS;) {
        unsigned before = left;
        bool is_silent;
        (void)collect(channel, &left, &is_silent);
        if (is_silent || !left)
            return;
        if (left < before)
            progress_ns = clock_ns();
        else
            nanosleep(&(struct timespec){.tv_nsec = ASK_AGAIN_NS}, NULL);
    }
    kvf_log(KVF_LOG_WARN,
            "backend %s stops waiting for a batch that cuFile refused, which may still use a "
            "request's memory",
            channel->gds->name);
}

static void submit(struct gds_channel *channel, struct batch *batch, unsigned count)
{
    struct gds_result result =
        channel->gds->cufile.batch_submit(channel->batch, count, channel->operations, 0);
    if (result.code != GDS_OK) {
        await_silence(channel, count);
        cufile_check(result, "start a batch");
        give_up_batches(channel);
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

static void run_in_batches(struct gds_channel *channel, struct batch *batch)
{
    const struct gds *gds = channel->gds;
    unsigned count = 0;
    for (struct extent *extent = batch->extents; extent < batch->extents + batch->count; extent++) {
        for (uint64_t start = 0; !extent->status && start < extent->length;) {
            if (!channel->batch || batch_is_stopped(batch))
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

static bool has_batch(struct gds_channel *channel)
{
    const struct gds *gds = channel->gds;
    if (!gds->batch_limit || channel->batch || channel->lacks_batch)
        return channel->batch;
    void *created = NULL;
    if (cufile_check(gds->cufile.batch_create(&created, gds->batch_limit), "make a batch"))
        give_up_batches(channel);
    else
        channel->batch = created;
    return channel->batch;
}

void gds_run(void *state, struct batch *batch)
{
    struct gds_channel *channel = state;
    const struct gds *gds = channel->gds;
    if (!batch->in_vram) {
        files_run(&channel->files, batch);
        return;
    }
    uint64_t began_ns = clock_ns();
    files_check_batch(batch);
    if (has_batch(channel))
        run_in_batches(channel, batch);
    batch->how = channel->lacks_batch ? "cuFile, without its batches" : gds->how;
    for (size_t i = 0; i < batch->count; i++)
        finish(gds, batch, &batch->extents[i]);
    files_sync_batch(&gds->files, batch, began_ns);
}
