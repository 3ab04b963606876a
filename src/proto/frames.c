/* Packs blocks into frames, which any transport carries. GPU memory is staged through the host.
 * This is the initiator's side; see frames_target.c for the other. */
#include "conn/inplace.h"
#include "conn/table.h"

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    if (!request_uses_gpu(request))
        return FIT_TAKES;
    const char *what = request->max_block != UINT64_MAX ? "small blocks staged" : "staged";
    if (request->cursor.index || request->cursor.offset)
        what = "the rest staged";
    if (!conn_has_rma(choice->conn))
        request_add_reason(request, what, "no GPUDirect route");
    else if ((request->traits & REQUEST_NO_RKEY) || choice->conn->rma.gpu_only)
        request_add_reason(request, what, NIC_CANNOT_REACH);
    else if (request->rkey_may_be_stale || !request_is_between_gpus(request))
        request_add_reason(request, what,
                           request->rkey_may_be_stale ? "an rkey may be stale"
                                                      : "one side is host memory");
    return FIT_TAKES;
}

/* The two sides work at the same time only on a request of several frames. */
static uint64_t payload_for(const struct request *request)
{
    uint64_t bytes = request->conn->payload_bytes;
    while (bytes > 64 * KIB && 8 * bytes > request->plan.bytes)
        bytes /= 2;
    return bytes;
}

static struct table_limits limits_for(const struct request *request)
{
    return (struct table_limits){entries_for(request->conn->payload_bytes), payload_for(request)};
}

static size_t write_capacity(const struct request *request)
{
    return payload_offset(entries_for(request->conn->payload_bytes)) +
           min_u64(payload_for(request), request->plan.bytes);
}

/* Takes a slot, and moves the cursor. Returns false where there is nothing to send. */
static bool end_message(struct request *request, const struct walk *walk, struct header *header,
                        char *message, uint64_t *bytes)
{
    bool sends = !walk->status && header->value;
    if (sends) {
        bool is_last = walk->at.index == request->plan.count;
        if (request->conn->out.window.size >= 2 * MESSAGES_PER_FRAME &&
            (!is_last || notif_may_precede_acks(request)))
            header->flags |= FLAG_MORE;
        if (is_last)
            header->flags |= FLAG_LAST;
        if (request_is_bulk(request))
            header->flags |= FLAG_BYPASS_CACHE;
        header->tag = window_take(request, header->value);
        header_store(message, header);
        request->operations++;
        *bytes += header->value;
    }
    walk_commit(walk, request);
    return sends;
}

/* Returns where the payload starts. */
static size_t pad_table(char *message, size_t entries)
{
    size_t table_end = HEADER_BYTES + entries * ENTRY_BYTES;
    memset(message + table_end, 0, payload_offset(entries) - table_end);
    return payload_offset(entries);
}

static enum step send_write(struct request *request, uint64_t *bytes)
{
    struct conn *conn = request->conn;
    char *frame = conn_frame_begin(conn, write_capacity(request), false);
    if (!frame)
        return STEP_FULL;
    struct span spans[MAX_ENTRIES];
    struct blocks blocks = {.spans = spans};
    struct header header = table_header(request, MESSAGE_WRITE);
    struct walk walk = walk_from(request, request->cursor);
    request_lock_regions(request);
    table_list(&walk, limits_for(request), frame + HEADER_BYTES, &header, &blocks);
    size_t head_bytes = pad_table(frame, header.count);
    bool is_gathered = end_message(request, &walk, &header, frame, bytes) &&
                       !inplace_send(conn, head_bytes, spans, blocks.count, header.value);
    if (is_gathered)
        conn_gather(conn, frame + head_bytes, spans, blocks.count, header.value);
    request_unlock_regions(request);
    conn->worker->last_block = blocks.count ? spans->data : NULL;
    conn_count_copy(conn, header.value);
    if (is_gathered) {
        conn_frame_send(conn, head_bytes + header.value);
        conn_count_copy(conn, header.value);
    }
    return STEP_MOVED;
}

static void add_write(struct request *request, struct copy_batch *batch, char *frame,
                      uint64_t *bytes)
{
    struct span spans[MAX_ENTRIES];
    struct blocks blocks = {.spans = spans};
    struct header header = table_header(request, MESSAGE_WRITE);
    struct walk walk = walk_from(request, request->cursor);
    table_list(&walk, limits_for(request), frame + HEADER_BYTES, &header, &blocks);
    if (!end_message(request, &walk, &header, frame, bytes))
        return;
    size_t length = pad_table(frame, header.count);
    for (const struct span *span = spans; span < spans + blocks.count; length += span++->length)
        stage_add_block(batch, (uintptr_t)frame + length, (uintptr_t)span->data, span->length);
    stage_add_frame(batch, length);
}

/* WRITEs from GPU memory, whose frames leave once the GPU has gathered them. */
static enum step stage_writes(struct request *request, unsigned room, uint64_t *bytes)
{
    struct conn *conn = request->conn;
    if (request->frames_out >= MESSAGES_PER_FRAME && room < MESSAGES_PER_FRAME)
        return STEP_FULL;
    struct copy_batch *batch = NULL;
    bool is_blocked = false;
    request_lock_regions(request);
    while (room--) {
        struct device *gpu = request_next_device(request);
        if (!gpu)
            break;
        batch = batch ? batch : stage_take(conn, gpu, QUEUE_STAGE_OUT, true);
        is_blocked = !batch;
        char *frame =
            batch && batch->device == gpu ? stage_room(conn, batch, write_capacity(request)) : NULL;
        if (!frame)
            break;
        add_write(request, batch, frame, bytes);
    }
    if (batch)
        stage_launch(conn, batch, request);
    request_unlock_regions(request);
    return is_blocked ? STEP_BLOCKED : STEP_MOVED;
}

/* Uses the time in which a short READ's answer is on its way. */
static void prefetch_destination(const struct plan *plan)
{
    if (plan->bytes > KVF_SHORT_FRAME_BYTES || plan->type[LOCAL] != KVF_MEM_DRAM)
        return;
    for (const struct segment *block = plan->segments; block < plan->segments + plan->count;
         block++)
        for (uint64_t at = 0; at < block->length; at += CACHE_LINE)
            __builtin_prefetch((const void *)(uintptr_t)(block->address[LOCAL] + at), 1);
}

static enum step send_reads(struct request *request, unsigned room, uint64_t *bytes)
{
    struct conn *conn = request->conn;
    /* A frame costs a system call on most transports, so READs that can wait share one. */
    if (request->frames_out >= MESSAGES_PER_FRAME && room < MESSAGES_PER_FRAME)
        return STEP_FULL;
    size_t messages =
        request->plan.bytes > payload_for(request) ? min_u64(room, MESSAGES_PER_FRAME) : 1;
    char *frame = conn_frame_begin(
        conn, messages * (HEADER_BYTES + entries_for(conn->payload_bytes) * ENTRY_BYTES), false);
    if (!frame)
        return STEP_FULL;

    size_t length = 0;
    request_lock_regions(request);
    while (messages-- && !request->status && request->cursor.index < request->plan.count) {
        struct header header = table_header(request, MESSAGE_READ);
        struct walk walk = walk_from(request, request->cursor);
        table_list(&walk, limits_for(request), frame + length + HEADER_BYTES, &header,
                   &(struct blocks){0});
        if (end_message(request, &walk, &header, frame + length, bytes))
            length += HEADER_BYTES + header.count * ENTRY_BYTES;
    }
    request_unlock_regions(request);
    if (length) {
        conn_frame_send(conn, length);
        prefetch_destination(&request->plan);
    }
    return STEP_MOVED;
}

static enum step progress(struct request *request, uint64_t *bytes)
{
    unsigned room = window_room(request);
    if (!room)
        return STEP_FULL;
    bool is_read = request->op == KVF_READ;
    bool is_staged = request->plan.type[LOCAL] == KVF_MEM_VRAM;
    if ((request->earlier_cancel && frames_need_fence(request)) ||
        (is_staged && !stage_has_room(request->conn, is_read ? QUEUE_STAGE_IN : QUEUE_STAGE_OUT)))
        return STEP_BLOCKED;
    if (is_read)
        return send_reads(request, room, bytes);
    return is_staged ? stage_writes(request, room, bytes) : send_write(request, bytes);
}

/* The answer keeps its slot until its batch is launched, so a cancel need not wait for that. */
static bool stage_data(struct conn *conn, const struct slot *slot, const struct header *data,
                       struct kvf_bytes body)
{
    const struct request *request = slot->request;
    struct walk walk = walk_from(request, slot->start);
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    struct device *gpu = walk_peek(&walk, 1, true, false) ? walk.region[LOCAL]->device : NULL;
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    bool is_urgent = !request_is_bulk(request) || request->frames_out <= conn->arriving.frames + 1;
    return gpu && stage_message(conn, gpu, data, body, is_urgent);
}

/* Where the bytes go is decided by our own plan. The target has no say in it. */
static void take_data(struct conn *conn, const struct header *data, struct reader *body)
{
    struct kvf_bytes whole = {body->data, body->left};
    read_raw(body, payload_offset(0) - HEADER_BYTES);
    struct slot slot = *window_find(&conn->out.window, data->tag);
    if (slot.tag == data->tag && (body->failed || body->left != slot.bytes)) {
        conn_malformed(conn, "a READ was answered with the wrong number of bytes");
        return;
    }
    const char *payload = (const char *)read_raw(body, body->left);
    bool on_gpu =
        slot.tag == data->tag && slot.request && slot.request->plan.type[LOCAL] == KVF_MEM_VRAM;
    if ((on_gpu && stage_data(conn, &slot, data, whole)) || !window_release(conn, data, &slot) ||
        !slot.request)
        return;
    if (on_gpu)
        request_rewind(slot.request, slot.start);
    else
        request_scatter(slot.request, LOCAL, slot.start, payload, slot.bytes);
    conn_count_copy(conn, slot.bytes);
    request_update(slot.request);
}

/* Lists the local blocks of a READ's answer, without its first `done` bytes, as far as they fit. */
static size_t list_destination(struct walk *walk, uint64_t done, uint64_t bytes,
                               struct span spans[KVF_MAX_FRAME_PARTS])
{
    size_t count = 0;
    for (uint64_t at = 0; at < bytes && count < KVF_MAX_FRAME_PARTS;) {
        uint64_t length = walk_peek(walk, (at < done ? done : bytes) - at, true, false);
        if (!length)
            break;
        if (at >= done)
            spans[count++] = (struct span){(char *)(uintptr_t)walk->address[LOCAL], length};
        walk_advance(walk, length);
        at += length;
    }
    return count;
}

static kvf_status place_data(struct conn *conn, const struct slot *slot,
                             const struct kvf_partial_frame *frame)
{
    struct span spans[KVF_MAX_FRAME_PARTS];
    struct walk walk = walk_from(slot->request, slot->start);
    size_t done = inplace_bytes_done(frame, payload_offset(0));
    kvf_status status = KVF_ERR_UNSUPPORTED;
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    size_t count = list_destination(&walk, done, slot->bytes, spans);
    if (walk.status)
        status = KVF_ERR_CANCELED;
    else if (done || (count < COUNT_OF(spans) && inplace_suits(count, slot->bytes)))
        status = inplace_receive(frame, payload_offset(0) + done, spans, count) ? KVF_OK
                                                                                : KVF_IN_PROGRESS;
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    conn->worker->last_block = count ? spans->data : NULL;
    conn_count_copy(conn, slot->bytes);
    if (walk.status)
        request_set_error(slot->request, walk.status, "%s", kvf_last_error());
    return status;
}

/* The slot is looked up for each piece, since its request may have ended after the last. */
static kvf_status take_data_in_place(struct conn *conn, const struct header *data,
                                     const struct kvf_partial_frame *frame)
{
    struct slot slot = *window_find(&conn->out.window, data->tag);
    bool is_awaited = slot.tag == data->tag && slot.request;
    if (data->kind != MESSAGE_DATA || frame->start.length < payload_offset(0) ||
        (is_awaited
             ? slot.answer != MESSAGE_DATA || frame->length != payload_offset(0) + slot.bytes ||
                   slot.request->plan.type[LOCAL] != KVF_MEM_DRAM
             : inplace_may_decline(frame)))
        return KVF_ERR_UNSUPPORTED;
    kvf_status status = is_awaited ? place_data(conn, &slot, frame) : KVF_ERR_CANCELED;
    if (status != KVF_OK && status != KVF_ERR_CANCELED)
        return status;
    conn_activate(conn);
    if (window_release(conn, data, &slot) && slot.request)
        request_update(slot.request);
    return status;
}

static bool scatter_staged(struct conn *conn, void *state)
{
    (void)state;
    struct copy_batch *batch = conn->arriving.frames ? stage_next_due(conn) : NULL;
    if (!batch)
        return false;
    stage_claim(conn, batch);
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    for (struct batch_frame *frame = batch->frames; frame < batch->frames + batch->frame_count;
         frame++) {
        if (!frame->length)
            continue;
        struct header data = header_load(frame->data);
        struct slot slot;
        if (!window_release(conn, &data, &slot) || !slot.request)
            continue;
        frame->owner = slot.request;
        request_count_launch(slot.request);
        stage_add_plan(batch, slot.request, slot.start, (uintptr_t)frame->data + payload_offset(0),
                       slot.bytes, entries_for(conn->payload_bytes));
    }
    stage_launch(conn, batch, NULL);
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    return true;
}

static bool is_initiator(const struct conn *conn)
{
    return !conn->inbound;
}

static const struct handler handlers[] = {{MESSAGE_DATA, take_data}, {0, NULL}};

extern const struct proto_ops frames_proto; /* for core/protocols.c */
const struct proto_ops frames_proto = {.probe = probe,
                                       .progress = progress,
                                       .handlers = handlers,
                                       .receive_in_place = take_data_in_place,
                                       .suits = is_initiator,
                                       .poll = scatter_staged};
