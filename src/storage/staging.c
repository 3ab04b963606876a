/* GPU memory for a driver that cannot reach it. Each thread has one pinned buffer, and threads
 * overlap each other's copies and I/O. */
#include "storage/internal.h"
#include "sys/thread.h"

/* O_DIRECT takes extents that start at multiples of this. */
#define PAGE_BYTES (4 * KIB)
#define GPU_SPIN_NS (100 * MICROSECOND)
#define GPU_POLL_NS (50 * MICROSECOND)

static uint64_t whole_pages(uint64_t bytes)
{
    return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

void staging_free(struct io_thread *thread)
{
    if (thread->staging)
        device_free_pinned(thread->staging_device, thread->staging);
    thread->staging = NULL;
    thread->staging_bytes = 0;
}

/* Allocates enough for any batch of this request, because freeing waits for the whole device. */
static kvf_status reserve(struct io_thread *thread, uint64_t needed)
{
    if (needed <= thread->staging_bytes)
        return KVF_OK;
    staging_free(thread);
    uint64_t bytes = max_u64(needed, thread->item.io->batch_bytes +
                                         thread->storage->traits.batch_extents * PAGE_BYTES);
    void *pinned;
    kvf_status status = device_alloc_pinned(thread->gpu, bytes, &pinned);
    if (status)
        return status;
    thread->staging = pinned;
    thread->staging_bytes = bytes;
    thread->staging_device = thread->gpu;
    return KVF_OK;
}

/* Points the extents at pinned memory. */
static kvf_status lay_out(struct io_thread *thread)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < thread->batch.count; i++)
        bytes += whole_pages(thread->extents[i].length);
    kvf_status status = reserve(thread, bytes);
    char *at = thread->staging;
    for (size_t i = 0; !status && i < thread->batch.count; i++) {
        struct kvf_extent *extent = &thread->extents[i];
        thread->vectors[i] = (struct iovec){at, extent->length};
        extent->vectors = &thread->vectors[i];
        extent->vector_count = 1;
        at += whole_pages(extent->length);
    }
    return status;
}

struct copier {
    struct io_thread *thread;
    struct copy_batch *batch;
    bool kernel_can_reach;
};

static kvf_status flush(struct copier *copier)
{
    if (!copier->batch)
        return KVF_OK;
    kvf_status status = copy_batch_launch(copier->batch);
    uint64_t spin_until = clock_ns() + GPU_SPIN_NS;
    while (!status && (status = copy_batch_test(copier->batch)) == KVF_IN_PROGRESS) {
        status = KVF_OK;
        if (clock_ns() < spin_until)
            cpu_relax();
        else
            nanosleep(&(struct timespec){.tv_nsec = GPU_POLL_NS}, NULL);
    }
    copy_batch_release(copier->batch);
    copier->batch = NULL;
    return status;
}

static kvf_status copy_fragment(struct copier *copier, const struct fragment *fragment)
{
    struct io_thread *thread = copier->thread;
    bool to_gpu = thread->batch.op == KVF_READ;
    uint64_t host = (uintptr_t)thread->vectors[fragment->extent].iov_base + fragment->start;
    kvf_status status = KVF_OK;
    for (uint64_t at = 0; !status && at < fragment->length;) {
        if (!copier->batch)
            status = copy_batch_take(thread->gpu, to_gpu ? QUEUE_STAGE_IN : QUEUE_STAGE_OUT, false,
                                     true, &copier->batch);
        if (status)
            break;
        uint64_t length = min_u64(fragment->length - at, copy_batch_room(copier->batch));
        if (!length) {
            status = flush(copier);
            continue;
        }
        uint64_t device = fragment->address + at;
        copy_batch_add(copier->batch,
                       to_gpu ? (struct copy){device, host + at, length}
                              : (struct copy){host + at, device, length},
                       copier->kernel_can_reach);
        at += length;
    }
    return status;
}

/* A WRITE copies all fragments, and a READ those that have arrived. */
static kvf_status copy_fragments(struct io_thread *thread)
{
    struct copier copier = {.thread = thread};
    copier.kernel_can_reach =
        !thread->spans_gpus && (thread->staging_device == thread->gpu ||
                                device_sees(thread->gpu, (uintptr_t)thread->staging));
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < thread->item.fragments; i++) {
        if (thread->batch.op == KVF_WRITE || fragment_is_done(thread, &thread->fragments[i]))
            status = copy_fragment(&copier, &thread->fragments[i]);
    }
    return status ? status : flush(&copier);
}

kvf_status staging_run(struct io_thread *thread)
{
    kvf_status status = lay_out(thread);
    if (!status && thread->batch.op == KVF_WRITE)
        status = copy_fragments(thread);
    if (status)
        return status;
    thread->storage->config.ops->run(&thread->batch);
    return thread->batch.op == KVF_READ ? copy_fragments(thread) : KVF_OK;
}
