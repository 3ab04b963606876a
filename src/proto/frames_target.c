/* Serves the WRITE and READ frames that frames.c sends. */
#include "conn/inplace.h"
#include "conn/table.h"

#include <stdlib.h>

extern const struct proto_ops frames_target_proto;

/* Messages that found no room in the channel or on a GPU, and READs that share a frame. */
struct backlog {
    struct list messages;
    unsigned count;
};

struct deferred_message {
    struct list node;
    struct header header;
    uint8_t body[];
};

static size_t body_length(const struct header *header)
{
    return header->kind == MESSAGE_READ
               ? header->count * ENTRY_BYTES
               : payload_offset(header->count) - HEADER_BYTES + header->value;
}

static bool is_too_long(const struct conn *conn, const struct header *header)
{
    return header->count > entries_for(conn->payload_bytes) || header->value > conn->payload_bytes;
}

static const uint8_t *payload_of(const struct header *write, const uint8_t *body)
{
    return body + payload_offset(write->count) - HEADER_BYTES;
}

static struct header ack_of(const struct header *write)
{
    return (struct header){
        .kind = MESSAGE_ACK, .flags = write->flags & FLAG_MORE, .tag = write->tag};
}

/* Takes a WRITE's fence and the regions' read lock, which the caller releases. Returns the GPU that
 * it is for, whose check comes with its launch, or else checks the table. */
__attribute__((always_inline)) static inline struct device *
begin_write(struct conn *conn, const struct header *header, const uint8_t *table,
            struct blocks *blocks, enum rejection *why_out, uint64_t *key_out)
{
    table_take_fence(conn, header, table);
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    struct device *gpu = table_device(conn, header, table);
    *why_out = gpu ? REJECT_NONE : table_check(conn, header, table, blocks, key_out);
    return gpu;
}

/* Returns false when it finds no room. */
static bool serve_write(struct conn *conn, const struct header *header, const uint8_t *body)
{
    struct span spans[MAX_ENTRIES];
    struct blocks blocks = {.spans = spans};
    enum rejection why;
    uint64_t key;
    struct device *gpu = begin_write(conn, header, body, &blocks, &why, &key);
    if (!gpu && !why)
        scatter(payload_of(header, body), spans, blocks.count, header->flags & FLAG_BYPASS_CACHE);
    pthread_rwlock_unlock(&conn->agent->regions.lock);

    if (gpu) {
        if ((header->flags & FLAG_LAST) || !(header->flags & FLAG_MORE))
            conn->in.last_tag = max_u64(conn->in.last_tag, header->tag);
        return stage_message(conn, gpu, header, (struct kvf_bytes){body, body_length(header)},
                             header->tag <= conn->in.last_tag);
    }
    conn->worker->last_block = blocks.count ? spans->data : NULL;
    conn_count_copy(conn, header->value);
    if (why)
        target_reject(conn, header->tag, why, key);
    else
        target_acknowledge(conn, ack_of(header));
    return true;
}

/* Each piece is checked anew, since a fence or a deregistration may have come after the last. */
static kvf_status serve_write_in_place(struct conn *conn, const struct header *header,
                                       const struct kvf_partial_frame *frame)
{
    if (header->kind != MESSAGE_WRITE || is_too_long(conn, header) ||
        frame->length != HEADER_BYTES + body_length(header) ||
        frame->start.length < payload_offset(header->count) ||
        !inplace_suits(header->count, header->value))
        return KVF_ERR_UNSUPPORTED;
    const uint8_t *table = (const uint8_t *)frame->start.data + HEADER_BYTES;
    struct span spans[MAX_ENTRIES];
    struct blocks blocks = {.spans = spans};
    enum rejection why;
    uint64_t key;
    struct device *gpu = begin_write(conn, header, table, &blocks, &why, &key);
    bool is_complete =
        !gpu && !why && inplace_receive(frame, payload_offset(header->count), spans, blocks.count);
    pthread_rwlock_unlock(&conn->agent->regions.lock);

    if (gpu)
        return KVF_ERR_UNSUPPORTED;
    if (why) {
        target_reject(conn, header->tag, why, key);
        return KVF_ERR_CANCELED;
    }
    conn->worker->last_block = spans->data;
    conn_count_copy(conn, header->value);
    if (is_complete)
        target_acknowledge(conn, ack_of(header));
    return is_complete ? KVF_OK : KVF_IN_PROGRESS;
}

static void answer_staged_writes(struct copy_batch *batch)
{
    struct conn *conn = batch->taker;
    target_end_staged_write(conn);
    for (unsigned i = 0; i < batch->frame_count && !conn_has_failed(conn); i++) {
        if (!batch->frames[i].length)
            continue;
        struct header answer = header_load(batch->frames[i].data);
        if (answer.kind == MESSAGE_ACK)
            target_acknowledge(conn, answer);
        else
            target_reject(conn, answer.tag, answer.code, answer.value);
    }
}

/* Each frame's answer waits in the place of its header. */
static bool scatter_staged(struct conn *conn)
{
    struct copy_batch *batch = stage_next_due(conn);
    if (!batch || !target_begin_staged_write(conn))
        return false;
    stage_claim(conn, batch);
    batch->on_done = answer_staged_writes;
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    for (struct batch_frame *frame = batch->frames; frame < batch->frames + batch->frame_count;
         frame++) {
        if (!frame->length)
            continue;
        struct header write = header_load(frame->data);
        struct header answer = ack_of(&write);
        const uint8_t *body = (const uint8_t *)frame->data + HEADER_BYTES;
        struct blocks blocks = {.batch = batch, .packed = (uintptr_t)payload_of(&write, body)};
        uint64_t key;
        enum rejection why = table_check(conn, &write, body, &blocks, &key);
        if (why)
            answer = (struct header){
                .kind = MESSAGE_REJECT, .code = why, .tag = write.tag, .value = key};
        header_store(frame->data, &answer);
    }
    stage_launch(conn, batch, NULL);
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    return true;
}

static void begin_data(struct conn *conn, char *frame, const struct header *read)
{
    header_store(frame, &(struct header){.kind = MESSAGE_DATA,
                                         .count = target_service_us(conn),
                                         .tag = read->tag,
                                         .value = read->value});
    memset(frame + HEADER_BYTES, 0, payload_offset(0) - HEADER_BYTES);
}

static enum rejection add_read(struct conn *conn, struct copy_batch *batch, char *frame,
                               const struct header *read, const uint8_t *table, uint64_t *key_out)
{
    struct blocks blocks = {.batch = batch, .packed = (uintptr_t)frame + payload_offset(0)};
    enum rejection why = table_check(conn, read, table, &blocks, key_out);
    if (!why) {
        begin_data(conn, frame, read);
        stage_add_frame(batch, payload_offset(0) + read->value);
    }
    return why;
}

static void forget(struct backlog *backlog, struct deferred_message *message)
{
    list_remove(&message->node);
    backlog->count--;
    free(message);
}

/* Fills the batch with READs that wait. Those that fail their check get their own turn. */
static void add_waiting_reads(struct conn *conn, struct copy_batch *batch,
                              const struct header *first)
{
    struct backlog *backlog = conn_proto_state(conn, &frames_target_proto);
    LIST_FOR_EACH (node, &backlog->messages) {
        struct deferred_message *message = CONTAINER_OF(node, struct deferred_message, node);
        const struct header *read = &message->header;
        if (read == first)
            continue;
        char *frame = stage_room(conn, batch, payload_offset(0) + read->value);
        if (read->kind != MESSAGE_READ || !frame ||
            add_read(conn, batch, frame, read, message->body, &(uint64_t){0}))
            return;
        forget(backlog, message);
    }
}

/* Returns false when it finds no room. */
static bool serve_read(struct conn *conn, const struct header *header, const uint8_t *table)
{
    struct span spans[MAX_ENTRIES];
    struct blocks blocks = {.spans = spans};
    size_t length = payload_offset(0) + header->value;
    enum rejection why = REJECT_NONE;
    uint64_t key = 0;
    if (header->value > KVF_SHORT_FRAME_BYTES)
        target_report_trouble(conn);
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    struct device *gpu = table_device(conn, header, table);
    struct copy_batch *batch = gpu ? stage_take(conn, gpu, QUEUE_STAGE_OUT, true) : NULL;
    char *frame = gpu ? NULL : conn_frame_begin(conn, length, false);
    bool is_gathered = false;
    if (batch) {
        why = add_read(conn, batch, batch->area, header, table, &key);
        add_waiting_reads(conn, batch, header);
        stage_launch(conn, batch, NULL);
    } else if (frame) {
        why = table_check(conn, header, table, &blocks, &key);
        begin_data(conn, frame, header);
        is_gathered =
            !why && !inplace_send(conn, payload_offset(0), spans, blocks.count, header->value);
        if (is_gathered)
            conn_gather(conn, frame + payload_offset(0), spans, blocks.count, header->value);
        conn->worker->last_block = blocks.count ? spans->data : NULL;
        conn_count_copy(conn, header->value);
    }
    pthread_rwlock_unlock(&conn->agent->regions.lock);

    if (why) {
        target_reject(conn, header->tag, why, key);
    } else if (is_gathered) {
        if (header->value > KVF_SHORT_FRAME_BYTES)
            header_store_count(frame, target_service_us(conn)); /* now with the gathering */
        conn_frame_send(conn, length);
        conn_count_copy(conn, header->value);
    }
    return batch || frame;
}

static void defer(struct conn *conn, struct backlog *backlog, const struct header *header,
                  const uint8_t *body)
{
    if (backlog->count == conn->max_frames) {
        conn_malformed(conn, "more frames are in flight than the window allows");
        return;
    }
    struct deferred_message *message = malloc(sizeof *message + body_length(header));
    if (!message) {
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for a frame");
        return;
    }
    message->header = *header;
    memcpy(message->body, body, body_length(header));
    list_append(&backlog->messages, &message->node);
    backlog->count++;
    conn_activate(conn);
}

static void take_blocks(struct conn *conn, const struct header *header, struct reader *reader)
{
    struct backlog *backlog = conn_proto_state(conn, &frames_target_proto);
    const uint8_t *body = is_too_long(conn, header) ? NULL : read_raw(reader, body_length(header));
    if (!body || reader->failed)
        conn_malformed(conn, "a frame is cut short or too long");
    else if (conn->arriving.frames > 2 * conn->max_frames)
        conn_malformed(conn, "more frames are in flight than the window allows");
    else if (header->kind == MESSAGE_WRITE
                 ? !serve_write(conn, header, body)
                 : reader->left || backlog->count || !serve_read(conn, header, body))
        defer(conn, backlog, header, body);
}

static bool serve_backlog(struct conn *conn, void *state)
{
    struct backlog *backlog = state;
    bool scattered = conn->arriving.frames && scatter_staged(conn);
    if (!backlog->count)
        return scattered;
    struct deferred_message *message =
        CONTAINER_OF(backlog->messages.next, struct deferred_message, node);
    const struct header *header = &message->header;
    if (!(header->kind == MESSAGE_READ ? serve_read : serve_write)(conn, header, message->body))
        return scattered;
    forget(backlog, message);
    return true;
}

static bool has_backlog(const void *state)
{
    return ((const struct backlog *)state)->count;
}

static bool is_target(const struct conn *conn)
{
    return conn->inbound;
}

static kvf_status open_conn(struct conn *conn, void *state)
{
    (void)conn;
    list_init(&((struct backlog *)state)->messages);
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
    .receive_in_place = serve_write_in_place,
    .conn_state_bytes = sizeof(struct backlog),
    .suits = is_target,
    .open = open_conn,
    .poll = serve_backlog,
    .is_busy = has_backlog,
    .close = close_conn,
};
