/* Packs blocks into frames, which any transport carries. GPU memory is staged through the host.
 * This is the initiator's side; see frames_target.c for the other. */
#include "conn/conn.h"
#include "worker/walk.h"

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    if (!(request->traits & REQUEST_FOREIGN))
        return FIT_TAKES;
    request_set_error(
        request, KVF_ERR_UNSUPPORTED,
        "GPU memory that is not CUDA's needs a transport that can put and get it (%s%s)",
        choice->conn->out.reason, request->reason);
    return FIT_DECLINED;
}

/* The two sides work at the same time only on a request of several frames. */
static uint64_t payload_for(const struct request *request)
{
    uint64_t bytes = request->conn->payload_bytes;
    while (bytes > 64 * KIB && 8 * bytes > request->plan.bytes)
        bytes /= 2;
    return bytes;
}

/* Fills the table, and for a WRITE the spans. Returns how many spans there are. On each side, a
 * frame keeps to one memory domain. */
static inline size_t list_pieces(struct walk *walk, char *table, struct header *header,
                                 struct span *spans)
{
    const struct conn *conn = walk->request->conn;
    const size_t max_entries = entries_for(conn->payload_bytes);
    const struct region *current = NULL;
    const struct device *gpu = NULL;
    const bool local = spans || walk->request->plan.type[LOCAL] == KVF_MEM_VRAM;
    const uint64_t max_bytes = payload_for(walk->request);
    uint64_t room = max_bytes;
    size_t entries = 0;
    size_t pieces = 0;
    /* This frame may overtake the cancelled ones, and their FENCE. */
    if (spans && conn->out.fence.slots) {
        header->flags |= FLAG_CANCELS;
        entry_store(table, entries++, conn->out.fence.slots, 0);
    }
    while (room && entries + 2 <= max_entries) {
        uint64_t length = walk_peek(walk, room, local, true);
        if (!length || (local && current && walk->region[LOCAL]->device != gpu))
            break;
        gpu = local ? walk->region[LOCAL]->device : NULL;
        if (!current || walk->region[REMOTE] != current) {
            if (current && current->domain != walk->region[REMOTE]->domain)
                break;
            current = walk->region[REMOTE];
            entry_store(table, entries++, current->key, 0);
        }
        entry_store(table, entries++, walk->address[REMOTE] - current->start.address, length);
        if (spans)
            spans[pieces++] = (struct span){(char *)(uintptr_t)walk->address[LOCAL], length};
        room -= length;
        walk_advance(walk, length);
    }
    header->count = (uint32_t)entries;
    header->value = max_bytes - room;
    return pieces;
}

static struct header begin_message(const struct request *request)
{
    return (struct header){.kind = request->op == KVF_WRITE ? MESSAGE_WRITE : MESSAGE_READ,
                           .code = (uint16_t)request->conn->out.generation,
                           .epoch = atomic_load(&request->conn->out.peer->epoch)};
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
    char *frame = conn_frame_begin(conn,
                                   payload_offset(entries_for(conn->payload_bytes)) +
                                       min_u64(payload_for(request), request->plan.bytes),
                                   false);
    if (!frame)
        return STEP_FULL;
    struct span spans[MAX_ENTRIES];
    struct header header = begin_message(request);
    struct walk walk = walk_from(request, request->cursor);
    request_lock_regions(request);
    size_t pieces = list_pieces(&walk, frame + HEADER_BYTES, &header, spans);
    size_t head_bytes = pad_table(frame, header.count);
    conn_gather(conn, frame + head_bytes, spans, pieces, header.value);
    request_unlock_regions(request);
    conn->worker->last_block = pieces ? spans->data : NULL;
    if (end_message(request, &walk, &header, frame, bytes))
        conn_frame_send(conn, head_bytes + header.value);
    return STEP_MOVED;
}

/* A WRITE from GPU memory, whose frame leaves once the GPU has gathered it. */
static enum step stage_write(struct request *request, uint64_t *bytes)
{
    struct span spans[MAX_ENTRIES];
    struct header header = begin_message(request);
    struct walk walk = walk_from(request, request->cursor);
    request_lock_regions(request);
    bool any = walk_peek(&walk, 1, true, true);
    struct copy_batch *batch =
        any ? stage_take(request->conn, walk.region[LOCAL]->device, QUEUE_STAGE_OUT, true) : NULL;
    if (batch) {
        size_t pieces = list_pieces(&walk, batch->frame + HEADER_BYTES, &header, spans);
        if (end_message(request, &walk, &header, batch->frame, bytes))
            stage_out(request->conn, batch, request, pad_table(batch->frame, header.count), spans,
                      pieces);
        else
            copy_batch_release(batch);
    } else {
        walk_commit(&walk, request);
    }
    request_unlock_regions(request);
    return batch || !any ? STEP_MOVED : STEP_BLOCKED;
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
        struct header header = begin_message(request);
        struct walk walk = walk_from(request, request->cursor);
        list_pieces(&walk, frame + length + HEADER_BYTES, &header, NULL);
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
    return is_staged ? stage_write(request, bytes) : send_write(request, bytes);
}

/* Where the bytes go is decided by our own plan. The target has no say in it. */
static void take_data(struct conn *conn, const struct header *data, struct reader *body)
{
    read_raw(body, payload_offset(0) - HEADER_BYTES);
    const struct slot *expected = &conn->out.window.slots[slot_of_tag(data->tag)];
    struct slot slot;
    if (expected->tag == data->tag && (body->failed || body->left != expected->bytes)) {
        conn_malformed(conn, "a READ was answered with the wrong number of bytes");
        return;
    }
    const char *payload = (const char *)read_raw(body, body->left);
    if (!window_release(conn, data, &slot) || !slot.request)
        return;
    if (!request_scatter(slot.request, LOCAL, slot.start, payload, slot.bytes))
        request_rewind(slot.request, slot.start);
    request_update(slot.request);
}

static const struct handler handlers[] = {{MESSAGE_DATA, take_data}, {0, NULL}};

extern const struct proto_ops frames_proto; /* for core/protocols.c */
const struct proto_ops frames_proto = {.probe = probe, .progress = progress, .handlers = handlers};
