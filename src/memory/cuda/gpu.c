#include "memory/cuda/gpu.h"

#include "base/error.h"
#include "memory/cuda/batch.h"
#include "sys/clock.h"

#include <stdlib.h>

#define MOST_GPUS 1024

void gpus_init(struct gpus *gpus)
{
    pthread_mutex_init(&gpus->lock, NULL);
}

static void gpu_free(struct gpu *gpu)
{
    struct cuda_visit visit;
    bool entered = cuda_enter(gpu->context, &visit) == KVF_OK;
    gpu_free_batches(gpu);
    for (size_t i = 0; entered && i < QUEUES; i++) {
        if (gpu->streams[i])
            cuda.stream_destroy(gpu->streams[i]);
    }
    if (entered && gpu->module)
        cuda.module_unload(gpu->module);
    if (entered)
        cuda_leave(&visit);
    if (gpu->retained)
        cuda.primary_release(gpu->device);
    pthread_mutex_destroy(&gpu->lock);
    free(gpu);
}

void gpus_close(struct gpus *gpus)
{
    for (struct gpu *gpu = atomic_exchange(&gpus->first, NULL), *next; gpu; gpu = next) {
        next = gpu->next;
        gpu_free(gpu);
    }
}

static int attribute_of(const struct gpu *gpu, unsigned attribute)
{
    int value = 0;
    cuda.device_attribute(&value, attribute, gpu->device);
    return value;
}

static kvf_status equip(struct gpu *gpu, uint64_t wanted_sms)
{
    int lowest = 0;
    int highest = 0;
    kvf_status status = cuda_check(cuda.context_device(&gpu->device), "name a context's device");
    if (!status)
        status = cuda_check(cuda.priority_range(&lowest, &highest), "tell its priorities");
    /* At the highest priority, or a copy would wait behind every queued block of inference. */
    for (size_t i = 0; !status && i < QUEUES; i++)
        status = cuda_check(cuda.stream_create(&gpu->streams[i], STREAM_NON_BLOCKING, highest),
                            "create a stream");
    if (!status)
        status = cuda_check(cuda.module_load(&gpu->module, kernel_ptx), "load the copy kernel");
    if (!status)
        status = cuda_check(cuda.module_function(&gpu->kernel, gpu->module, KERNEL_NAME),
                            "find the copy kernel");
    if (status)
        return status;

    uint64_t sms = max_u64((uint64_t)attribute_of(gpu, DEVICE_SM_COUNT), 1);
    gpu->most_sms = (unsigned)(wanted_sms ? min_u64(wanted_sms, sms) : (sms + 1) / 2);
    /* Where the host cannot flush, as without GPUDirect, CUDA orders writes before later launches.
     */
    gpu->needs_rdma_flush = attribute_of(gpu, DEVICE_RDMA_ORDERING) < RDMA_ORDERED_FOR_OWNER &&
                            (attribute_of(gpu, DEVICE_RDMA_FLUSH_OPTIONS) & RDMA_FLUSH_BY_HOST);
    return KVF_OK;
}

/* Takes over the retained context, even on failure. */
static kvf_status add_gpu(struct gpus *gpus, struct gpu first_facts, struct gpu **gpu_out)
{
    struct gpu *newest = atomic_load(&gpus->first);
    struct gpu *gpu = malloc(sizeof *gpu);
    if (!gpu) {
        if (first_facts.retained)
            cuda.primary_release(first_facts.device);
        return FAIL_NO_MEMORY("a GPU");
    }
    *gpu = first_facts;
    gpu->next = newest;
    gpu->number = newest ? newest->number + 1 : 1;
    pthread_mutex_init(&gpu->lock, NULL);
    list_init(&gpu->spare_batches);

    struct cuda_visit visit;
    kvf_status status =
        gpu->number > MOST_GPUS
            ? KVF_FAIL(KVF_ERR_LIMIT, "an agent can use %d CUDA contexts", MOST_GPUS)
            : cuda_enter(gpu->context, &visit);
    if (!status) {
        status = equip(gpu, gpus->wanted_sms);
        cuda_leave(&visit);
    }
    if (status) {
        gpu_free(gpu);
        return status;
    }
    atomic_store(&gpus->first, gpu);
    *gpu_out = gpu;
    return KVF_OK;
}

kvf_status gpus_get(struct gpus *gpus, cuda_context context, int ordinal, struct gpu **gpu_out)
{
    struct gpu facts = {.context = context, .retained = !context};
    kvf_status status = KVF_OK;
    if (!context)
        status = cuda_check(cuda.device_get(&facts.device, ordinal), "find the device");
    if (!context && !status)
        status = cuda_check(cuda.primary_retain(&facts.context, facts.device), "make a context");
    if (status)
        return status;

    pthread_mutex_lock(&gpus->lock);
    struct gpu *known = atomic_load(&gpus->first);
    while (known && known->context != facts.context)
        known = known->next;
    if (!known) {
        status = add_gpu(gpus, facts, gpu_out);
    } else {
        if (facts.retained && known->retained)
            cuda.primary_release(facts.device);
        known->retained |= facts.retained;
        *gpu_out = known;
    }
    pthread_mutex_unlock(&gpus->lock);
    return status;
}

/* A context that has failed runs nothing any more. */
static bool drain_stream(cuda_stream stream, uint64_t deadline_ns)
{
    cuda_event event;
    if (cuda.event_create(&event, EVENT_NO_TIMING) != CUDA_OK) {
        cuda.stream_synchronize(stream);
        return true;
    }
    cuda_result result = cuda.event_record(event, stream);
    result = result == CUDA_OK ? cuda.event_query(event) : result;
    for (; result == CUDA_NOT_READY && clock_ns() < deadline_ns; result = cuda.event_query(event)) {
        struct timespec pause = to_timespec(20 * MICROSECOND);
        nanosleep(&pause, NULL);
    }
    if (result != CUDA_OK && result != CUDA_NOT_READY)
        cuda.stream_synchronize(stream);
    cuda.event_destroy(event);
    return result != CUDA_NOT_READY;
}

bool gpus_drain(struct gpus *gpus, uint64_t deadline_ns)
{
    bool drained = true;
    for (const struct gpu *gpu = atomic_load(&gpus->first); gpu && drained; gpu = gpu->next) {
        struct cuda_visit visit;
        if (cuda_enter(gpu->context, &visit) != KVF_OK)
            continue;
        for (size_t i = 0; i < QUEUES && drained; i++)
            drained = drain_stream(gpu->streams[i], deadline_ns);
        cuda_leave(&visit);
    }
    return drained;
}

kvf_status gpus_flush_rdma(struct gpus *gpus)
{
    kvf_status status = KVF_OK;
    for (const struct gpu *gpu = atomic_load(&gpus->first); gpu && !status; gpu = gpu->next) {
        struct cuda_visit visit;
        if (!gpu->needs_rdma_flush || cuda_enter(gpu->context, &visit) != KVF_OK)
            continue;
        status = cuda_check(cuda.flush_rdma_writes(RDMA_FLUSH_CURRENT_CONTEXT, RDMA_FLUSH_TO_OWNER),
                            "make RDMA writes visible");
        cuda_leave(&visit);
    }
    return status;
}
