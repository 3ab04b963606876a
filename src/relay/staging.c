/* A link's batches on GPUs. Frames pass through their pinned memory, so that the GPU gathers or
 * scatters one while the carrier moves another. */
#include "relay/gpu.h"

/* Enough to overlap, and few enough that a frozen peer holds little. */
#define MOST_OUTGOING 4

static bool break_for_gpu(kvf_link *link, kvf_status status)
{
    kvf_link_break(link, status, "%s", kvf_last_error());
    return false;
}

struct gpu_batch *stage_take(kvf_link *link, struct gpu *gpu, enum gpu_queue queue, bool with_frame)
{
    if (queue != QUEUE_STAGE_IN && link->batch_counts[queue] >= MOST_OUTGOING)
        return NULL;
    struct gpu_batch *batch = NULL;
    kvf_status status = gpu_batch_take(gpu, queue, with_frame, !link->batch_counts[queue], &batch);
    if (status < KVF_OK)
        break_for_gpu(link, status);
    return batch;
}

bool stage_launch(kvf_link *link, struct gpu_batch *batch, struct job *job)
{
    kvf_status status = gpu_batch_launch(batch);
    if (status) {
        gpu_batch_give_back(batch);
        return break_for_gpu(link, status);
    }
    batch->job = job;
    if (job)
        job->batches_out++;
    list_append(&link->batches[batch->queue], &batch->node);
    link->batch_counts[batch->queue]++;
    link_activate(link);
    return true;
}

/* Returns the length of the payload. */
static size_t add_spans(const kvf_link *link, struct gpu_batch *batch, size_t payload_at,
                        size_t count)
{
    uint64_t start = (uintptr_t)batch->frame + payload_at;
    uint64_t staged = start;
    for (const struct span *span = link->relay->spans; count--; staged += span++->length) {
        uint64_t block = (uintptr_t)span->data;
        gpu_batch_add(batch,
                      batch->queue == QUEUE_STAGE_IN ? (struct piece){block, staged, span->length}
                                                     : (struct piece){staged, block, span->length},
                      true);
    }
    return staged - start;
}

bool stage_out(kvf_link *link, struct gpu_batch *batch, struct job *job, size_t head_bytes,
               size_t spans)
{
    batch->bytes = head_bytes + add_spans(link, batch, head_bytes, spans);
    return stage_launch(link, batch, job);
}

bool stage_in(kvf_link *link, struct gpu *gpu, struct job *job, const void *payload, size_t spans,
              const struct header *answer)
{
    struct gpu_batch *batch = stage_take(link, gpu, QUEUE_STAGE_IN, true);
    if (!batch)
        return false;
    if (answer)
        header_store(batch->frame, answer);
    memcpy(batch->frame + payload_offset(0), payload,
           add_spans(link, batch, payload_offset(0), spans));
    return stage_launch(link, batch, job);
}

static void batch_ended(kvf_link *link, struct gpu_batch *batch)
{
    struct job *job = batch->job;
    batch->ended = true;
    if (link->inbound && batch->queue == QUEUE_STAGE_IN)
        target_staged_write_ended(link, header_load(batch->frame));
    if (!job)
        return;
    link->out.staging_is_full &= batch->queue != QUEUE_STAGE_IN;
    if (link->state == LINK_BROKEN) {
        kvf_set_error("%s", link->error);
        job_note_failure(job, link->failure);
    }
    link->advanced |= batch->queue != QUEUE_STAGE_OUT;
    if (batch->queue == QUEUE_COPY)
        copy_ended(batch);
    job->batches_out--;
    if (job->status)
        job_fail(job, job->status);
    else
        job_settle(job);
}

static void release(kvf_link *link, enum gpu_queue queue, struct gpu_batch *batch)
{
    link->batch_counts[queue]--;
    gpu_batch_give_back(batch);
}

static bool reap(kvf_link *link, enum gpu_queue queue)
{
    bool worked = false;
    LIST_FOR_EACH (node, &link->batches[queue]) {
        struct gpu_batch *batch = CONTAINER_OF(node, struct gpu_batch, node);
        kvf_status status = batch->ended ? KVF_OK : gpu_batch_test(batch);
        if (status == KVF_IN_PROGRESS) {
            link->relay->must_poll = true;
            break;
        }
        if (status)
            break_for_gpu(link, status);
        worked |= !batch->ended;
        if (!batch->ended)
            batch_ended(link, batch);
        if (queue != QUEUE_STAGE_OUT || link->state == LINK_BROKEN)
            release(link, queue, batch);
    }
    return worked;
}

/* It leaves even if its request was cancelled meanwhile, like any frame that is on its way. */
static bool send_oldest(kvf_link *link)
{
    struct list *queue = &link->batches[QUEUE_STAGE_OUT];
    if (list_is_empty(queue) || link->state == LINK_BROKEN)
        return false;
    struct gpu_batch *batch = CONTAINER_OF(queue->next, struct gpu_batch, node);
    char *frame = batch->ended ? link_frame_begin(link, batch->bytes, false) : NULL;
    if (!frame)
        return false;
    gather(frame, &(struct span){batch->frame, batch->bytes}, 1,
           link_bypasses_cache(link, batch->bytes));
    link_frame_send(link, batch->bytes);
    release(link, QUEUE_STAGE_OUT, batch);
    return true;
}

bool staging_progress(kvf_link *link)
{
    bool worked = false;
    for (enum gpu_queue queue = QUEUE_STAGE_IN; queue < QUEUES; queue++)
        worked |= reap(link, queue);
    return send_oldest(link) || worked;
}
