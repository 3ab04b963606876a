/* Copies that a GPU runs together, with the pinned memory for their table and for one frame. */
#ifndef KVF_MEMORY_CUDA_BATCH_H
#define KVF_MEMORY_CUDA_BATCH_H

#include "memory/cuda/gpu.h"
#include "memory/cuda/kernel.h"
#include "memory/plan.h"

#include <kvferry/backend.h>

/* Besides one for each link, which lets every link advance whatever the others hold. */
#define MOST_GPU_BATCHES 128
#define MOST_ENGINE_COPIES 256

struct gpu_batch {
    /* The taker's. */
    struct list node;
    struct job *job;
    struct cursor start;
    uint64_t bytes;
    bool ended;
    char *frame; /* KVF_FRAME_BYTES(KVF_MAX_PAYLOAD); not to be used unless taken `with_frame` */

    struct gpu *gpu;
    enum gpu_queue queue;
    cuda_event event;
    struct piece *pieces;
    unsigned piece_count, piece_capacity;
    uint64_t piece_bytes, engine_bytes; /* the longest piece, and the shortest engine copy */
    unsigned copy_count;
    cuda_address to[MOST_ENGINE_COPIES], from[MOST_ENGINE_COPIES];
    size_t lengths[MOST_ENGINE_COPIES];
};

/* KVF_IN_PROGRESS when all are in use, unless the taker has none yet. */
kvf_status gpu_batch_take(struct gpu *gpu, enum gpu_queue queue, bool with_frame, bool is_first,
                          struct gpu_batch **batch_out);
void gpu_batch_give_back(struct gpu_batch *batch);
void gpu_free_batches(struct gpu *gpu);

/* The longest copy that is sure to fit. Those of a frame all do, if the kernel can reach them. */
static inline uint64_t gpu_batch_room(const struct gpu_batch *batch)
{
    if (batch->copy_count == MOST_ENGINE_COPIES)
        return 0;
    return (batch->piece_capacity - batch->piece_count) * batch->piece_bytes;
}

/* The kernel can reach only its own context's memory. The copy engines reach all. */
static inline void gpu_batch_add(struct gpu_batch *batch, struct piece copy, bool kernel_can_reach)
{
    if (!kernel_can_reach || copy.length >= batch->engine_bytes) {
        batch->to[batch->copy_count] = copy.to;
        batch->from[batch->copy_count] = copy.from;
        batch->lengths[batch->copy_count++] = copy.length;
        return;
    }
    for (uint64_t at = 0; at < copy.length; at += batch->piece_bytes)
        batch->pieces[batch->piece_count++] = (struct piece){
            copy.to + at, copy.from + at, min_u64(copy.length - at, batch->piece_bytes)};
}

/* After an error from either, the GPU has let go of the batch. */
kvf_status gpu_batch_launch(struct gpu_batch *batch);
kvf_status gpu_batch_test(const struct gpu_batch *batch);

#endif
