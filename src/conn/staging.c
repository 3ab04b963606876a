/* A connection's batches on GPUs. Frames pass through their pinned memory, so that the GPU gathers
 * or scatters one while the transport moves another. */
#include "conn/internal.h"

#include "worker/walk.h"

/* Enough to overlap, and few enough that a frozen peer holds little. */
#define MAX_OUTGOING_BATCHES 4

bool stage_has_room(const struct conn *conn, enum device_queue queue)
{
    if (queue != QUEUE_STAGE_IN)
        return conn->gpu[queue].count < MAX_OUTGOING_BATCHES;
    return !conn->gpu[queue].is_full && conn->gpu[queue].count < conn->out.window.size;
}

struct copy_batch *stage_take(struct conn *conn, struct device *gpu, enum device_queue queue,
                              bool with_frame)
{
    if (queue != QUEUE_STAGE_IN && !stage_has_room(conn, queue))
        return NULL;
    struct copy_batch *batch = NULL;
    kvf_status status = copy_batch_take(gpu, queue, with_frame, !conn->gpu[queue].count, &batch);
    if (status < KVF_OK)
        conn_fail_with_last_error(conn, status);
    conn->gpu[queue].is_full |= !batch;
    return batch;
}

bool stage_launch(struct conn *conn, struct copy_batch *batch, struct request *request)
{
    kvf_status status = copy_batch_launch(batch);
    if (status) {
        conn_fail_with_last_error(conn, status);
        copy_batch_release(batch);
        return false;
    }
    batch->owner = request;
    if (request)
        request->batches_out++;
    list_append(&conn->gpu[batch->queue].batches, &batch->node);
    conn->gpu[batch->queue].count++;
    conn_activate(conn);
    return true;
}

/* Returns the length of the payload. */
static size_t add_spans(struct copy_batch *batch, size_t payload_at, const struct span *span,
                        size_t count)
{
    uint64_t start = (uintptr_t)batch->frame + payload_at;
    uint64_t staged = start;
    for (; count--; staged += span++->length) {
        uint64_t block = (uintptr_t)span->data;
        copy_batch_add(batch,
                       batch->queue == QUEUE_STAGE_IN ? (struct copy){block, staged, span->length}
                                                      : (struct copy){staged, block, span->length},
                       true);
    }
    return staged - start;
}

bool stage_out(struct conn *conn, struct copy_batch *batch, struct request *request,
               size_t head_bytes, const struct span *spans, size_t count)
{
    batch->bytes = head_bytes + add_spans(batch, head_bytes, spans, count);
    return stage_launch(conn, batch, request);
}

struct copy_batch *stage_in(struct conn *conn, struct device *gpu, struct request *request,
                            const void *payload, const struct span *spans, size_t count)
{
    struct copy_batch *batch = stage_take(conn, gpu, QUEUE_STAGE_IN, true);
    if (!batch)
        return NULL;
    memcpy(batch->frame + payload_offset(0), payload,
           add_spans(batch, payload_offset(0), spans, count));
    return stage_launch(conn, batch, request) ? batch : NULL;
}

bool request_scatter(struct request *request, enum side side, struct cursor start,
                     const char *payload, uint64_t bytes)
{
    struct span spans[MAX_ENTRIES];
    struct walk walk = walk_from(request, start);
    const bool on_gpu = request->plan.type[side] == KVF_MEM_VRAM;
    bool has_room = true;

    pthread_rwlock_rdlock(&request->regions[side]->lock);
    while (bytes && has_room && !walk.status) {
        uint64_t taken = 0;
        size_t count = 0;
        const struct region *first = NULL;
        while (taken < bytes) {
            uint64_t length = walk_peek(&walk, bytes - taken, side == LOCAL, side == REMOTE);
            if (!length)
                break;
            first = first ? first : walk.region[side];
            if (count == MAX_ENTRIES || (on_gpu && walk.region[side]->device != first->device))
                break;
            spans[count++] = (struct span){(char *)(uintptr_t)walk.address[side], length};
            taken += length;
            walk_advance(&walk, length);
        }
        if (!on_gpu)
            scatter(payload, spans, count, request_is_bulk(request));
        else if (first && !walk.status)
            has_room = stage_in(request->conn, first->device, request, payload, spans, count);
        request->conn->worker->last_block = count ? spans->data : NULL;
        payload += taken;
        bytes -= taken;
    }
    pthread_rwlock_unlock(&request->regions[side]->lock);
    if (walk.status)
        request_set_error(request, walk.status, "%s", kvf_last_error());
    return has_room;
}

static void end_batch(struct conn *conn, struct copy_batch *batch)
{
    struct batch_queue *queue = &conn->gpu[batch->queue];
    struct request *request = batch->owner;
    batch->ended = true;
    queue->is_full = false;
    if (request && conn_has_failed(conn))
        request_set_error(request, conn->failure.status, "%s", conn->failure.text);
    if (queue->on_done)
        queue->on_done(conn, batch);
    if (!request)
        return;
    conn->stall.advanced |= batch->queue != QUEUE_STAGE_OUT;
    request->batches_out--;
    request_update(request);
}

static void release(struct conn *conn, struct copy_batch *batch)
{
    conn->gpu[batch->queue].count--;
    copy_batch_release(batch);
}

static bool reap(struct conn *conn, enum device_queue queue)
{
    bool worked = false;
    LIST_FOR_EACH (node, &conn->gpu[queue].batches) {
        struct copy_batch *batch = CONTAINER_OF(node, struct copy_batch, node);
        kvf_status status = batch->ended ? KVF_OK : copy_batch_test(batch);
        if (status == KVF_IN_PROGRESS) {
            conn->worker->must_poll = true;
            break;
        }
        if (status)
            conn_fail_with_last_error(conn, status);
        worked |= !batch->ended;
        if (!batch->ended)
            end_batch(conn, batch);
        if (queue != QUEUE_STAGE_OUT || conn_has_failed(conn))
            release(conn, batch);
    }
    return worked;
}

/* A gathered frame leaves even if its request was cancelled meanwhile, since it holds a slot. */
static bool send_oldest(struct conn *conn)
{
    struct list *queue = &conn->gpu[QUEUE_STAGE_OUT].batches;
    if (list_is_empty(queue) || conn_has_failed(conn))
        return false;
    struct copy_batch *batch = CONTAINER_OF(queue->next, struct copy_batch, node);
    char *frame = batch->ended ? conn_frame_begin(conn, batch->bytes, false) : NULL;
    if (!frame)
        return false;
    conn_gather(conn, frame, &(struct span){batch->frame, batch->bytes}, 1, batch->bytes);
    conn_frame_send(conn, batch->bytes);
    release(conn, batch);
    return true;
}

bool staging_progress(struct conn *conn)
{
    bool worked = false;
    for (enum device_queue queue = QUEUE_STAGE_IN; queue < QUEUES; queue++)
        worked |= reap(conn, queue);
    return send_oldest(conn) || worked;
}
