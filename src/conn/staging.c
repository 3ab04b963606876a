/* A connection's batches on GPUs. Frames pass through their pinned memory, so that the GPU gathers
 * or scatters some while the transport moves others. */
#include "conn/internal.h"

#include "worker/walk.h"

/* Enough to overlap, and few enough that a frozen peer holds little. */
#define MAX_BATCHES 4

bool stage_has_room(const struct conn *conn, enum device_queue queue)
{
    return conn->gpu[queue].count < MAX_BATCHES &&
           (queue != QUEUE_STAGE_IN || !conn->gpu[queue].is_full);
}

struct copy_batch *stage_take(struct conn *conn, struct device *gpu, enum device_queue queue,
                              bool with_area)
{
    if (queue != QUEUE_STAGE_IN && !stage_has_room(conn, queue))
        return NULL;
    bool is_first = !conn->gpu[queue].count && (queue != QUEUE_STAGE_IN || !conn->arriving.frames);
    struct copy_batch *batch = NULL;
    kvf_status status = copy_batch_take(gpu, queue, with_area, is_first, &batch);
    if (status < KVF_OK)
        conn_fail_with_last_error(conn, status);
    conn->gpu[queue].is_full |= !batch;
    if (batch)
        batch->taker = conn;
    return batch;
}

void stage_launch(struct conn *conn, struct copy_batch *batch, struct request *request)
{
    kvf_status status = copy_batch_launch(batch);
    if (status)
        conn_fail_with_last_error(conn, status);
    batch->owner = request;
    batch->launched_ns = conn->worker->now_ns;
    if (request)
        request_count_launch(request);
    list_append(&conn->gpu[batch->queue].batches, &batch->node);
    conn->gpu[batch->queue].count++;
    conn_activate(conn);
}

char *stage_room(const struct conn *conn, const struct copy_batch *batch, size_t length)
{
    bool fits = batch->frame_count < MAX_BATCH_FRAMES &&
                (batch->frame_count + 1) * entries_for(conn->payload_bytes) <= MAX_PACKED_BLOCKS &&
                length <= BATCH_AREA_BYTES - batch->area_used;
    return fits ? batch->area + batch->area_used : NULL;
}

struct batch_frame *stage_add_frame(struct copy_batch *batch, size_t length)
{
    struct batch_frame *frame = &batch->frames[batch->frame_count++];
    *frame = (struct batch_frame){batch->area + batch->area_used, (uint32_t)length, NULL};
    batch->area_used += align_to_line(length);
    return frame;
}

uint64_t stage_add_plan(struct copy_batch *batch, struct request *request, struct cursor start,
                        uint64_t packed, uint64_t bytes, size_t max_blocks)
{
    struct walk walk = walk_from(request, start);
    uint64_t added = 0;
    while (added < bytes && max_blocks--) {
        uint64_t length = walk_peek(&walk, bytes - added, true, false);
        if (!length || walk.region[LOCAL]->device != batch->device)
            break;
        stage_add_block(batch, packed + added, walk.address[LOCAL], length);
        walk_advance(&walk, length);
        added += length;
    }
    if (walk.status)
        request_set_error(request, walk.status, "%s", kvf_last_error());
    else if (added < bytes)
        request_rewind(request, walk.at);
    return added;
}

void request_scatter(struct request *request, enum side side, struct cursor start,
                     const char *payload, uint64_t bytes)
{
    struct span spans[MAX_ENTRIES];
    struct walk walk = walk_from(request, start);
    pthread_rwlock_rdlock(&request->regions[side]->lock);
    while (bytes && !walk.status) {
        uint64_t taken = 0;
        size_t count = 0;
        while (taken < bytes && count < MAX_ENTRIES) {
            uint64_t length = walk_peek(&walk, bytes - taken, side == LOCAL, side == REMOTE);
            if (!length)
                break;
            spans[count++] = (struct span){(char *)(uintptr_t)walk.address[side], length};
            walk_advance(&walk, length);
            taken += length;
        }
        scatter(payload, spans, count, request_is_bulk(request));
        request->conn->worker->last_block = count ? spans->data : NULL;
        payload += taken;
        bytes -= taken;
    }
    pthread_rwlock_unlock(&request->regions[side]->lock);
    if (walk.status)
        request_set_error(request, walk.status, "%s", kvf_last_error());
}

static void tell_request(struct conn *conn, const struct copy_batch *batch, struct request *request)
{
    if (!request)
        return;
    if (conn_has_failed(conn) && !conn->failure.is_reroute)
        request_set_error(request, conn->failure.status, "%s", conn->failure.text);
    conn->stall.advanced |= batch->queue != QUEUE_STAGE_OUT;
    request->batches_out--;
    request_accountant(request)->stats.gpu_batches--;
    request_update(request);
}

static void end_batch(struct conn *conn, struct copy_batch *batch)
{
    batch->ended = true;
    conn->gpu[batch->queue].is_full = false;
    if (conn->inbound)
        conn->service.copy_ns += conn_claim_time(conn, batch->launched_ns);
    if (batch->queue == QUEUE_COPY && batch->owner && !conn_has_failed(conn))
        request_count_done(batch->owner, batch->bytes);
    if (batch->on_done)
        batch->on_done(batch);
    tell_request(conn, batch, batch->owner);
    for (unsigned i = 0; i < batch->frame_count; i++)
        tell_request(conn, batch, batch->frames[i].owner);
}

/* A gathered frame leaves even if its request was cancelled meanwhile, since it holds a slot. */
static bool send_frame(struct conn *conn, const struct batch_frame *staged)
{
    const struct kvf_carrier_ops *transport = &conn->port->transport;
    if (conn->inbound)
        header_store_count(staged->data, target_service_us(conn));
    if (transport->frame_send_from && !conn->filters)
        return transport->frame_send_from(conn->channel, staged->data, staged->length);
    char *frame = conn_frame_begin(conn, staged->length, false);
    if (!frame)
        return false;
    conn_gather(conn, frame, &(struct span){staged->data, staged->length}, 1, staged->length);
    conn_frame_send(conn, staged->length);
    return true;
}

static bool has_unsent_frames(const struct conn *conn, const struct copy_batch *batch)
{
    return batch->queue == QUEUE_STAGE_OUT && batch->frames_sent < batch->frame_count &&
           !conn_has_failed(conn);
}

static bool reap(struct conn *conn, enum device_queue queue)
{
    bool worked = false;
    bool may_send = true; /* one frame in each round, as for host memory */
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
        if (may_send && has_unsent_frames(conn, batch)) {
            bool sent = send_frame(conn, &batch->frames[batch->frames_sent]);
            batch->frames_sent += sent;
            worked |= sent;
            may_send = false;
        }
        if (!has_unsent_frames(conn, batch)) {
            conn->gpu[queue].count--;
            copy_batch_release(batch);
        }
    }
    return worked;
}

bool staging_progress(struct conn *conn)
{
    bool worked = false;
    for (enum device_queue queue = QUEUE_STAGE_IN; queue < QUEUES; queue++)
        worked |= reap(conn, queue);
    return worked;
}
