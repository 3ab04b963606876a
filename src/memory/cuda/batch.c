#include "memory/cuda/batch.h"

#include "base/error.h"

#include <stdlib.h>

#define TABLE_BYTES (32 * KIB)
#define PINNED_BYTES (TABLE_BYTES + KVF_FRAME_BYTES(KVF_MAX_PAYLOAD))

/* Call it inside the context, or once that is beyond use. */
static void batch_free(struct gpu_batch *batch)
{
    if (batch->event)
        cuda.event_destroy(batch->event);
    if (batch->pieces)
        cuda.host_free(batch->pieces);
    free(batch);
}

static kvf_status batch_new(struct gpu *gpu, struct gpu_batch **batch_out)
{
    struct cuda_visit visit;
    kvf_status status = cuda_enter(gpu->context, &visit);
    if (status)
        return status;
    struct gpu_batch *batch = calloc(1, sizeof *batch);
    void *pinned = NULL;
    status =
        batch ? cuda_check(cuda.host_alloc(&pinned, PINNED_BYTES, HOST_PORTABLE | HOST_DEVICE_MAP),
                           "allocate pinned memory for staging")
              : FAIL_NO_MEMORY("staging");
    if (!status) {
        batch->gpu = gpu;
        batch->pieces = pinned;
        batch->frame = (char *)pinned + TABLE_BYTES;
        status = cuda_check(cuda.event_create(&batch->event, EVENT_NO_TIMING), "create an event");
    }
    if (!status)
        *batch_out = batch;
    else if (batch)
        batch_free(batch);
    cuda_leave(&visit);
    return status;
}

kvf_status gpu_batch_take(struct gpu *gpu, enum gpu_queue queue, bool with_frame, bool is_first,
                          struct gpu_batch **batch_out)
{
    kvf_status status = KVF_IN_PROGRESS;
    struct gpu_batch *batch = NULL;
    pthread_mutex_lock(&gpu->lock);
    if (!list_is_empty(&gpu->spare_batches)) {
        batch = CONTAINER_OF(gpu->spare_batches.previous, struct gpu_batch, node);
        list_remove(&batch->node);
    } else if (is_first || gpu->batch_count < MOST_GPU_BATCHES) {
        status = batch_new(gpu, &batch);
        gpu->batch_count += batch != NULL;
    }
    pthread_mutex_unlock(&gpu->lock);
    if (!batch)
        return status < KVF_OK && is_first ? status : KVF_IN_PROGRESS;

    list_init(&batch->node);
    batch->job = NULL;
    batch->bytes = 0;
    batch->ended = false;
    batch->queue = queue;
    batch->piece_count = 0;
    batch->copy_count = 0;
    /* A frame is short, so it takes small pieces to keep enough warps busy. */
    batch->piece_capacity = (with_frame ? TABLE_BYTES : PINNED_BYTES) / sizeof(struct piece);
    batch->piece_bytes = with_frame ? 4 * KIB : 32 * KIB;
    batch->engine_bytes = with_frame ? 60 * KIB : 2 * MIB;
    *batch_out = batch;
    return KVF_OK;
}

/* It is kept, because freeing pinned memory waits for everything on the device. */
void gpu_batch_give_back(struct gpu_batch *batch)
{
    struct gpu *gpu = batch->gpu;
    list_remove(&batch->node);
    pthread_mutex_lock(&gpu->lock);
    list_append(&gpu->spare_batches, &batch->node);
    pthread_mutex_unlock(&gpu->lock);
}

void gpu_free_batches(struct gpu *gpu)
{
    for (struct list *node; (node = list_pop(&gpu->spare_batches));)
        batch_free(CONTAINER_OF(node, struct gpu_batch, node));
}

static cuda_result launch_kernel(struct gpu_batch *batch, cuda_stream stream)
{
    /* A block takes a whole SM, so each is given at least a few pieces. */
    unsigned blocks = (unsigned)min_u64((batch->piece_count + 7) / 8, batch->gpu->most_sms);
    void *arguments[] = {(void *)&batch->pieces, &batch->piece_count};
    return cuda.launch(batch->gpu->kernel, blocks, 1, 1, KERNEL_THREADS, 1, 1, 0, stream, arguments,
                       NULL);
}

static cuda_result launch_engines(struct gpu_batch *batch, cuda_stream stream)
{
    struct cuda_copy_attributes attributes = {.source_order = SOURCE_IN_STREAM_ORDER};
    size_t first = 0;
    size_t failed;
    if (batch->copy_count > 1 && cuda.copy_batch_13)
        return cuda.copy_batch_13(batch->to, batch->from, batch->lengths, batch->copy_count,
                                  &attributes, &first, 1, stream);
    if (batch->copy_count > 1 && cuda.copy_batch_12)
        return cuda.copy_batch_12(batch->to, batch->from, batch->lengths, batch->copy_count,
                                  &attributes, &first, 1, &failed, stream);
    cuda_result result = CUDA_OK;
    for (size_t i = 0; result == CUDA_OK && i < batch->copy_count; i++)
        result = cuda.copy(batch->to[i], batch->from[i], batch->lengths[i], stream);
    return result;
}

kvf_status gpu_batch_launch(struct gpu_batch *batch)
{
    struct cuda_visit visit;
    kvf_status status = cuda_enter(batch->gpu->context, &visit);
    if (status)
        return status;
    cuda_stream stream = batch->gpu->streams[batch->queue];
    cuda_result result = batch->piece_count ? launch_kernel(batch, stream) : CUDA_OK;
    if (result == CUDA_OK)
        result = launch_engines(batch, stream);
    if (result == CUDA_OK)
        result = cuda.event_record(batch->event, stream);
    if (result != CUDA_OK)
        cuda.stream_synchronize(stream);
    cuda_leave(&visit);
    return cuda_check(result, "start a copy");
}

kvf_status gpu_batch_test(const struct gpu_batch *batch)
{
    struct cuda_visit visit;
    kvf_status status = cuda_enter(batch->gpu->context, &visit);
    if (status)
        return status;
    cuda_result result = cuda.event_query(batch->event);
    if (result != CUDA_OK && result != CUDA_NOT_READY)
        cuda.stream_synchronize(batch->gpu->streams[batch->queue]);
    cuda_leave(&visit);
    return result == CUDA_NOT_READY ? KVF_IN_PROGRESS : cuda_check(result, "finish a copy");
}
