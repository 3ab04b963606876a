/* Turning a work item into a batch of extents, and having the driver run it. */
#include "storage/internal.h"
#include "worker/walk.h"

#include <inttypes.h>
#include <stdlib.h>

/* The four tables share one allocation, which begins with the fragments. */
static kvf_status reserve_tables(struct io_thread *thread, size_t fragments)
{
    if (fragments <= thread->capacity)
        return KVF_OK;
    size_t capacity = max_u64(2 * fragments, 64);
    struct fragment *tables =
        calloc(capacity, sizeof *thread->fragments + sizeof *thread->extents +
                             sizeof *thread->vectors + sizeof *thread->memories);
    if (!tables)
        return FAIL_NO_MEMORY("a batch");
    free(thread->fragments);
    thread->fragments = tables;
    thread->extents = (struct kvf_extent *)(thread->fragments + capacity);
    thread->vectors = (struct iovec *)(thread->extents + capacity);
    thread->memories = (void **)(thread->vectors + capacity);
    thread->capacity = capacity;
    return KVF_OK;
}

static kvf_status reserve_hold(struct io_thread *thread)
{
    if (thread->held_count < thread->held_capacity)
        return KVF_OK;
    size_t capacity = max_u64(2 * thread->held_capacity, 64);
    void *held = reallocarray((void *)thread->held, capacity, sizeof(struct region *));
    if (!held)
        return FAIL_NO_MEMORY("a batch");
    thread->held = (struct region **)held;
    thread->held_capacity = capacity;
    return KVF_OK;
}

kvf_status batch_reserve(struct io_thread *thread)
{
    kvf_status status = reserve_tables(thread, 1);
    return status ? status : reserve_hold(thread);
}

static kvf_status hold(struct io_thread *thread, struct region *region)
{
    kvf_status status = reserve_hold(thread);
    if (status)
        return status;
    atomic_fetch_add(&region->users, 1);
    thread->held[thread->held_count++] = region;
    return KVF_OK;
}

void batch_release_regions(struct io_thread *thread)
{
    while (thread->held_count)
        atomic_fetch_sub(&thread->held[--thread->held_count]->users, 1);
}

/* One side's regions, as a batch goes through them. */
struct region_span {
    struct region *first, *last; /* of the latest fragment */
};

static kvf_status check_memory(struct io_thread *thread, const struct region *region)
{
    if (thread->batch.op == KVF_READ && region->read_only)
        return KVF_FAIL(KVF_ERR_INVALID, "the local memory is read-only");
    if (thread->gpu && region->device && thread->gpu->context.ops != region->device->context.ops)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "the local memory is on two kinds of device");
    thread->spans_gpus |= thread->gpu && thread->gpu != region->device;
    thread->gpu = region->device;
    return KVF_OK;
}

static kvf_status hold_regions(struct io_thread *thread, enum side side, struct place at,
                               uint64_t length, struct region_span *span)
{
    const struct request *request = thread->item.io->request;
    span->first = NULL;
    for (uint64_t end = at.address + length; at.address < end; at.address = span->last->end) {
        if (!region_holds(span->last, at.device, at.address)) {
            span->last = region_map_at(request->regions[side], at, request->filter[side]);
            if (!span->last)
                return KVF_FAIL(KVF_ERR_NOT_FOUND,
                                "%s at 0x%" PRIx64 " (device %" PRIu64 ") " DEREGISTERED_SINCE,
                                side == LOCAL ? "local memory" : "the storage", at.address,
                                at.device);
            kvf_status status = hold(thread, span->last);
            if (!status && side == LOCAL)
                status = check_memory(thread, span->last);
            if (status)
                return status;
        }
        span->first = span->first ? span->first : span->last;
    }
    return span->first ? KVF_OK : KVF_FAIL(KVF_ERR_INVALID, "a block is empty");
}

static struct kvf_extent *extent_for(struct io_thread *thread, const struct kvf_file *file,
                                     uint64_t offset)
{
    struct kvf_batch *batch = &thread->batch;
    size_t vectors = 0;
    if (batch->count) {
        struct kvf_extent *last = &batch->extents[batch->count - 1];
        if ((last->file == file || batch->object) && last->offset + last->length == offset)
            return last;
        vectors = (size_t)(last->vectors - thread->vectors) + last->vector_count;
    }
    batch->extents[batch->count] = (struct kvf_extent){.file = file,
                                                       .offset = offset,
                                                       .vectors = thread->vectors + vectors,
                                                       .memories = thread->memories + vectors};
    return &batch->extents[batch->count++];
}

static void add_fragment(struct io_thread *thread, struct fragment *fragment,
                         struct kvf_extent *extent, void *memory)
{
    fragment->extent = (size_t)(extent - thread->extents);
    fragment->start = extent->length;
    extent->length += fragment->length;

    size_t next = (size_t)(extent->vectors - thread->vectors) + extent->vector_count;
    if (extent->vector_count) {
        struct iovec *last = &thread->vectors[next - 1];
        if ((uintptr_t)last->iov_base + last->iov_len == fragment->address &&
            thread->memories[next - 1] == memory) {
            last->iov_len += fragment->length;
            return;
        }
    }
    thread->vectors[next] = (struct iovec){(void *)(uintptr_t)fragment->address, fragment->length};
    thread->memories[next] = memory;
    extent->vector_count++;
}

static kvf_status add_fragments(struct io_thread *thread)
{
    const struct work_item *item = &thread->item;
    const struct io_request *io = item->io;
    struct region_span spans[SIDES] = {{NULL, NULL}, {NULL, NULL}};
    uint64_t left = item->bytes;
    for (size_t i = 0; i < item->fragments; i++) {
        const struct segment *segment = segment_at(io, item->from.index + i);
        uint64_t skipped = i ? 0 : item->from.offset;
        struct fragment *fragment = &thread->fragments[i];
        *fragment = (struct fragment){.address = segment->address[LOCAL] + skipped,
                                      .length = min_u64(segment->length - skipped, left)};
        left -= fragment->length;
        for (enum side side = LOCAL; side < SIDES; side++) {
            struct place at = {io->request->plan.type[side], segment->device[side],
                               segment->address[side] + skipped};
            kvf_status status = hold_regions(thread, side, at, fragment->length, &spans[side]);
            if (status)
                return status;
        }
        const struct kvf_file *file = file_of(thread->storage, spans[REMOTE].first);
        const struct region *memory = spans[LOCAL].first;
        void *handle = memory->handles[thread->storage->config.backend_index].handle;
        thread->is_staged |=
            thread->spans_gpus ||
            (thread->gpu && !(file->takes_vram && handle && memory == spans[LOCAL].last));
        add_fragment(thread, fragment, extent_for(thread, file, segment->address[REMOTE] + skipped),
                     handle);
    }
    return KVF_OK;
}

kvf_status batch_prepare(struct io_thread *thread)
{
    const struct work_item *item = &thread->item;
    const struct storage_config *config = &thread->storage->config;
    kvf_status status = reserve_tables(thread, item->fragments);
    thread->batch = (struct kvf_batch){.size = sizeof thread->batch,
                                       .op = item->io->request->op,
                                       .backend = config->backend,
                                       .channel = thread->channel,
                                       .extents = thread->extents,
                                       .is_alone = item->is_alone,
                                       .object = item->object ? &item->object->work : NULL,
                                       .stall_ns = config->stall_ns};
    thread->stop = &item->io->stop;
    thread->due_ns = item->io->request->timeout_ns ? item->io->request->deadline.due_ns : NEVER;
    thread->first_failure = NULL;
    thread->gpu = NULL;
    thread->is_staged = thread->spans_gpus = false;
    if (status)
        return status;
    request_lock_regions(item->io->request);
    status = add_fragments(thread);
    request_unlock_regions(item->io->request);
    return status;
}

kvf_status batch_run(struct io_thread *thread)
{
    if (thread->is_staged)
        return staging_run(thread);
    struct device_scope scope;
    thread->batch.in_vram = thread->gpu;
    kvf_status status = device_enter(thread->gpu, &scope);
    if (!status)
        thread->storage->config.ops->run(&thread->batch);
    device_leave(&scope);
    return status;
}

void io_thread_close(struct io_thread *thread)
{
    const struct storage_config *config = &thread->storage->config;
    if (config->ops->channel_close)
        config->ops->channel_close(config->backend, thread->channel);
    free(thread->channel);
    staging_free(thread);
    free(thread->fragments);
    free((void *)thread->held);
}

bool kvf_batch_is_stopped(const struct kvf_batch *batch)
{
    const struct io_thread *thread = CONTAINER_OF(batch, struct io_thread, batch);
    return atomic_load_explicit(thread->stop, memory_order_relaxed) ||
           (thread->due_ns != NEVER && clock_ns() >= thread->due_ns);
}

void kvf_extent_fail(struct kvf_batch *batch, struct kvf_extent *extent, kvf_status status)
{
    struct io_thread *thread = CONTAINER_OF(batch, struct io_thread, batch);
    extent->status = status;
    if (thread->first_failure)
        return;
    thread->first_failure = extent;
    snprintf(thread->error, sizeof thread->error, "%s", kvf_last_error());
}
