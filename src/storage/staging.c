/* GPU memory for a backend that cannot reach it. Each thread has one pinned buffer, and threads
 * overlap each other's copies and I/O. */
#include "memory/cuda/batch.h"
#include "memory/cuda/pointer.h"
#include "storage/internal.h"
#include "sys/clock.h"
#include "sys/thread.h"

/* O_DIRECT takes extents that start at multiples of this. */
#define PAGE_BYTES (4 * KIB)
#define GPU_SPIN_NS (100 * MICROSECOND)
#define GPU_POLL_NS (50 * MICROSECOND)

static uint64_t whole_pages(uint64_t bytes)
{
    return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

void staging_free(struct hand *hand)
{
    struct cuda_visit visit;
    if (hand->staging && cuda_enter(hand->staging_context, &visit) == KVF_OK) {
        cuda.host_free(hand->staging);
        cuda_leave(&visit);
    }
    hand->staging = NULL;
    hand->staging_bytes = 0;
}

/* It takes room for any batch of this errand, because freeing waits for the whole device. */
static kvf_status reserve(struct hand *hand, uint64_t needed)
{
    if (needed <= hand->staging_bytes)
        return KVF_OK;
    staging_free(hand);
    uint64_t bytes = max_u64(needed, hand->claim.errand->batch_bytes +
                                         hand->storage->traits.batch_extents * PAGE_BYTES);
    struct cuda_visit visit;
    kvf_status status = cuda_enter(hand->gpu->context, &visit);
    if (status)
        return status;
    void *pinned = NULL;
    status = cuda_check(cuda.host_alloc(&pinned, bytes, HOST_PORTABLE | HOST_DEVICE_MAP),
                        "allocate pinned memory for staging");
    cuda_leave(&visit);
    if (status)
        return status;
    hand->staging = pinned;
    hand->staging_bytes = bytes;
    hand->staging_context = hand->gpu->context;
    return KVF_OK;
}

kvf_status staging_lay_out(struct hand *hand)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < hand->batch.count; i++)
        bytes += whole_pages(hand->extents[i].length);
    kvf_status status = reserve(hand, bytes);
    char *at = hand->staging;
    for (size_t i = 0; !status && i < hand->batch.count; i++) {
        struct extent *extent = &hand->extents[i];
        hand->vectors[i] = (struct iovec){at, extent->length};
        extent->vectors = &hand->vectors[i];
        extent->vector_count = 1;
        at += whole_pages(extent->length);
    }
    return status;
}

struct copier {
    struct hand *hand;
    struct gpu_batch *batch;
    bool kernel_can_reach;
};

static kvf_status flush(struct copier *copier)
{
    if (!copier->batch)
        return KVF_OK;
    kvf_status status = gpu_batch_launch(copier->batch);
    uint64_t spin_until = clock_ns() + GPU_SPIN_NS;
    while (!status && (status = gpu_batch_test(copier->batch)) == KVF_IN_PROGRESS) {
        status = KVF_OK;
        if (clock_ns() < spin_until)
            cpu_relax();
        else
            nanosleep(&(struct timespec){.tv_nsec = GPU_POLL_NS}, NULL);
    }
    gpu_batch_give_back(copier->batch);
    copier->batch = NULL;
    return status;
}

static bool is_one_gpu(const struct hand *hand)
{
    for (size_t i = 0; i < hand->held_count; i++) {
        if (hand->held[i]->gpu && hand->held[i]->gpu != hand->gpu)
            return false;
    }
    return true;
}

static kvf_status copy_share(struct copier *copier, const struct share *share)
{
    struct hand *hand = copier->hand;
    bool to_gpu = hand->batch.op == KVF_READ;
    uint64_t host = (uintptr_t)hand->vectors[share->extent].iov_base + share->start;
    kvf_status status = KVF_OK;
    for (uint64_t at = 0; !status && at < share->length;) {
        if (!copier->batch)
            status = gpu_batch_take(hand->gpu, to_gpu ? QUEUE_STAGE_IN : QUEUE_STAGE_OUT, false,
                                    true, &copier->batch);
        if (status)
            break;
        uint64_t length = min_u64(share->length - at, gpu_batch_room(copier->batch));
        if (!length) {
            status = flush(copier);
            continue;
        }
        uint64_t device = share->address + at;
        gpu_batch_add(copier->batch,
                      to_gpu ? (struct piece){device, host + at, length}
                             : (struct piece){host + at, device, length},
                      copier->kernel_can_reach);
        at += length;
    }
    return status;
}

kvf_status staging_copy(struct hand *hand)
{
    struct copier copier = {.hand = hand};
    copier.kernel_can_reach =
        is_one_gpu(hand) && (hand->staging_context == hand->gpu->context ||
                             context_sees(hand->gpu->context, (uintptr_t)hand->staging));
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < hand->claim.shares; i++) {
        if (hand->batch.op == KVF_WRITE || share_is_done(hand, &hand->shares[i]))
            status = copy_share(&copier, &hand->shares[i]);
    }
    return status ? status : flush(&copier);
}
