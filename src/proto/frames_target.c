/* Serves the WRITE and READ frames that frames.c sends. Nothing in a frame is trusted, and each
 * field is read once, since the sender may still be able to change it. */
#include "conn/conn.h"

#include <stdlib.h>

extern const struct proto_ops frames_target_proto;

/* Messages that found no room in the channel or on a GPU. */
struct backlog {
    struct list messages;
    unsigned count;
};

struct deferred_message {
    struct list node;
    struct header header;
    uint8_t table[]; /* and then the payload of a WRITE */
};

struct blocks {
    size_t count;
    uint64_t key;       /* the last one named */
    struct device *gpu; /* that of all of them; NULL for host memory */
    struct span spans[MAX_ENTRIES];
};

/* Turns a table into spans, if every block lies in a region whose key it names. */
static enum rejection check_table(struct conn *conn, const struct header *header,
                                  const uint8_t *table, struct blocks *blocks)
{
    const struct region *region = NULL;
    uint64_t bytes = 0;
    blocks->count = blocks->key = 0;
    blocks->gpu = NULL;
    if (header->kind == MESSAGE_WRITE && target_has_fenced(conn, header))
        return REJECT_FENCED;
    for (size_t i = (header->flags & FLAG_CANCELS) != 0; i < header->count; i++) {
        uint64_t offset = load_u64(table + i * ENTRY_BYTES);
        uint64_t length = load_u64(table + i * ENTRY_BYTES + 8);
        atomic_signal_fence(memory_order_seq_cst); /* the compiler must not read them again */
        if (!length) {
            blocks->key = offset;
            region = region_map_by_key(&conn->agent->regions, offset);
            if (!region)
                return REJECT_UNKNOWN_KEY;
            if (region->read_only && header->kind == MESSAGE_WRITE)
                return REJECT_READ_ONLY;
            if (region->domain == DOMAIN_FOREIGN ||
                (blocks->count && region->device != blocks->gpu))
                return REJECT_MALFORMED;
            blocks->gpu = region->device;
            continue;
        }
        if (!region || length > header->value - bytes)
            return REJECT_MALFORMED;
        uint64_t size = region->end - region->start.address;
        if (offset > size || length > size - offset)
            return REJECT_OUT_OF_RANGE;
        blocks->spans[blocks->count++] =
            (struct span){(char *)(uintptr_t)(region->start.address + offset), length};
        bytes += length;
    }
    conn->worker->last_block = blocks->count ? blocks->spans->data : NULL;
    return bytes == header->value ? REJECT_NONE : REJECT_MALFORMED;
}

/* The ACK waits in the batch's frame until the GPU has scattered the payload. */
static bool stage_write(struct conn *conn, const struct blocks *blocks, const struct header *ack,
                        const uint8_t *payload)
{
    if (!target_begin_staged_write(conn))
        return false;
    struct copy_batch *batch =
        stage_in(conn, blocks->gpu, NULL, payload, blocks->spans, blocks->count);
    if (batch)
        header_store(batch->frame, ack);
    else
        target_end_staged_write(conn);
    return batch;
}

static void acknowledge_staged_write(struct conn *conn, const struct copy_batch *batch)
{
    target_end_staged_write(conn);
    if (!conn_has_failed(conn))
        target_acknowledge(conn, header_load(batch->frame));
}

/* Returns false when it finds no room. */
static bool serve_write(struct conn *conn, const struct header *header, const uint8_t *table,
                        const uint8_t *payload)
{
    bool has_cancels = (header->flags & FLAG_CANCELS) && header->count;
    target_take_fence(conn, header, has_cancels ? load_u64(table) : 0);
    struct header ack = {
        .kind = MESSAGE_ACK, .flags = header->flags & FLAG_MORE, .tag = header->tag};
    struct blocks blocks;
    bool served = true;
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    enum rejection why = check_table(conn, header, table, &blocks);
    if (!why && blocks.gpu)
        served = stage_write(conn, &blocks, &ack, payload);
    else if (!why)
        scatter(payload, blocks.spans, blocks.count, header->flags & FLAG_BYPASS_CACHE);
    pthread_rwlock_unlock(&conn->agent->regions.lock);

    if (why)
        target_reject(conn, header->tag, why, blocks.key);
    else if (!blocks.gpu)
        target_acknowledge(conn, ack);
    return served;
}

static void begin_data(char *frame, const struct header *read)
{
    header_store(frame,
                 &(struct header){.kind = MESSAGE_DATA, .tag = read->tag, .value = read->value});
    memset(frame + HEADER_BYTES, 0, payload_offset(0) - HEADER_BYTES);
}

static bool stage_read(struct conn *conn, const struct blocks *blocks, const struct header *header)
{
    struct copy_batch *batch = stage_take(conn, blocks->gpu, QUEUE_STAGE_OUT, true);
    if (!batch)
        return false;
    begin_data(batch->frame, header);
    return stage_out(conn, batch, NULL, payload_offset(0), blocks->spans, blocks->count);
}

/* Returns false when it finds no room. */
static bool serve_read(struct conn *conn, const struct header *header, const uint8_t *table)
{
    struct agent_state *agent = conn->agent;
    size_t length = payload_offset(0) + header->value;
    char *frame = conn_frame_begin(conn, length, false);
    /* A GPU can gather while the channel is full. */
    if (!frame && !atomic_load(&agent->devices.first))
        return false;

    struct blocks blocks;
    pthread_rwlock_rdlock(&agent->regions.lock);
    enum rejection why = check_table(conn, header, table, &blocks);
    bool staged = !why && blocks.gpu && stage_read(conn, &blocks, header);
    bool gathered = !why && !blocks.gpu && frame;
    if (gathered)
        conn_gather(conn, frame + payload_offset(0), blocks.spans, blocks.count, header->value);
    pthread_rwlock_unlock(&agent->regions.lock);

    if (why)
        target_reject(conn, header->tag, why, blocks.key);
    if (gathered) {
        begin_data(frame, header);
        conn_frame_send(conn, length);
    }
    return why || staged || gathered;
}

static void defer(struct conn *conn, struct backlog *backlog, const struct header *header,
                  const uint8_t *table, const uint8_t *payload)
{
    if (backlog->count == KVF_MAX_WINDOW) {
        conn_malformed(conn, "more frames are in flight than the window allows");
        return;
    }
    size_t table_bytes = header->count * ENTRY_BYTES;
    struct deferred_message *message =
        malloc(sizeof *message + table_bytes + (payload ? header->value : 0));
    if (!message) {
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for a frame");
        return;
    }
    message->header = *header;
    memcpy(message->table, table, table_bytes);
    if (payload)
        memcpy(message->table + table_bytes, payload, header->value);
    list_append(&backlog->messages, &message->node);
    backlog->count++;
    conn_activate(conn);
}

static void take_blocks(struct conn *conn, const struct header *header, struct reader *body)
{
    struct backlog *backlog = conn_proto_state(conn, &frames_target_proto);
    size_t table_bytes = header->count * ENTRY_BYTES;
    const uint8_t *table = read_raw(body, table_bytes);
    const uint8_t *payload = NULL;
    if (header->kind == MESSAGE_WRITE) {
        read_raw(body, payload_offset(header->count) - HEADER_BYTES - table_bytes);
        payload = read_raw(body, header->value);
    }
    if (body->failed || header->count > entries_for(conn->payload_bytes) ||
        header->value > conn->payload_bytes)
        conn_malformed(conn, "a frame is cut short or too long");
    else if (payload ? !serve_write(conn, header, table, payload)
                     : body->left || backlog->count || !serve_read(conn, header, table))
        defer(conn, backlog, header, table, payload);
}

static bool serve_backlog(struct conn *conn, void *state)
{
    struct backlog *backlog = state;
    if (!backlog->count)
        return false;
    struct deferred_message *message =
        CONTAINER_OF(backlog->messages.next, struct deferred_message, node);
    const struct header *header = &message->header;
    if (header->kind == MESSAGE_READ ? !serve_read(conn, header, message->table)
                                     : !serve_write(conn, header, message->table,
                                                    message->table + header->count * ENTRY_BYTES))
        return false;
    list_remove(&message->node);
    backlog->count--;
    free(message);
    return true;
}

static bool has_backlog(const void *state)
{
    return ((const struct backlog *)state)->count;
}

static kvf_status open_conn(struct conn *conn, void *state)
{
    list_init(&((struct backlog *)state)->messages);
    if (conn->inbound)
        conn->gpu[QUEUE_STAGE_IN].on_done = acknowledge_staged_write;
    return KVF_OK;
}

static void close_conn(void *state)
{
    for (struct list *node; (node = list_pop(&((struct backlog *)state)->messages));)
        free(CONTAINER_OF(node, struct deferred_message, node));
}

static const struct handler handlers[] = {
    {MESSAGE_WRITE, take_blocks}, {MESSAGE_READ, take_blocks}, {0, NULL}};

const struct proto_ops frames_target_proto = {
    .handlers = handlers,
    .conn_state_bytes = sizeof(struct backlog),
    .open = open_conn,
    .poll = serve_backlog,
    .is_busy = has_backlog,
    .close = close_conn,
};
