/* Send requests, which are messages and RDMA writes, from queueing to completion. */
#include "spray/engine.h"

/* Only enough is queued beyond cwnd to keep the sender busy, so that a short request waits
 * little. */
#define WAITING_BYTES (128 * KIB)

_Static_assert(sizeof(struct message) <= BUFFER_OVERHEAD, "a message shares its buffer");

static void drop_message(struct spray_conn *conn, struct message **slot)
{
    if (*slot)
        buffer_put(conn->host, *slot, (*slot)->capacity);
    *slot = NULL;
}

void *spray_message_begin(struct spray_conn *conn, size_t capacity)
{
    struct sender *sender = &conn->sender;
    bool is_short = capacity <= payload_of(conn->config.base_pmtu) / 2;
    if (sender->messages[sender->next_message % MAX_OPEN_MESSAGES] ||
        (!is_short && (double)sender->unsent_frame_bytes > WAITING_BYTES + sender->limits.cwnd / 4))
        return NULL;
    drop_message(conn, &sender->draft);
    sender->draft = buffer_get(conn->host, capacity);
    if (!sender->draft)
        return NULL;
    sender->draft->capacity = capacity;
    return sender->draft->data;
}

static void enqueue(struct sender *sender, struct list *queue, struct spray_send_request *request)
{
    for (uint32_t i = 0; i < request->block_count; i++)
        request->unacked_bytes += request->lengths[i];
    sender->backlog += request->unacked_bytes;
    sender->open_requests++;
    list_append(queue, &request->node);
}

void spray_message_send(struct spray_conn *conn, size_t length, bool ordered, uint8_t tag)
{
    struct sender *sender = &conn->sender;
    struct message *message = sender->draft;
    sender->draft = NULL;
    *message = (struct message){.request = {.lengths = &message->length, .block_count = 1},
                                .length = length,
                                .capacity = message->capacity,
                                .id = sender->next_message++,
                                .order = ordered ? sender->next_order++ : 0,
                                .ordered = ordered,
                                .tag = tag};
    sender->messages[message->id % MAX_OPEN_MESSAGES] = message;
    sender->unsent_frame_bytes += length;
    bool is_one_packet = length <= payload_of(conn->pmtud.pmtu);
    conn->pmtud.is_wanted |= !is_one_packet;
    enqueue(sender, is_one_packet ? &sender->short_messages : &sender->long_messages,
            &message->request);
}

void spray_write(struct spray_conn *conn, struct spray_send_request *request)
{
    *request = (struct spray_send_request){.lengths = request->lengths,
                                           .block_count = request->block_count,
                                           .preferred_paths = request->preferred_paths,
                                           .is_write = true};
    enqueue(&conn->sender, &conn->sender.writes, request);
}

struct spray_send_request *request_next(const struct sender *sender)
{
    const struct list *frames =
        list_is_empty(&sender->short_messages) ? &sender->long_messages : &sender->short_messages;
    bool is_write_turn =
        list_is_empty(frames) || (!sender->write_went_last && !list_is_empty(&sender->writes));
    const struct list *queue = is_write_turn ? &sender->writes : frames;
    return list_is_empty(queue) ? NULL : CONTAINER_OF(queue->next, struct spray_send_request, node);
}

void request_on_ack(struct spray_conn *conn, struct spray_send_request *request, uint32_t bytes)
{
    struct sender *sender = &conn->sender;
    request->unacked_bytes -= bytes;
    if (request->unacked_bytes)
        return;
    if (request->is_write) {
        list_append(&sender->awaiting_fence, &request->node);
        return;
    }
    sender->open_requests--;
    drop_message(
        conn,
        &sender->messages[CONTAINER_OF(request, struct message, request)->id % MAX_OPEN_MESSAGES]);
}

static bool is_fenced(const struct spray_conn *conn, struct spray_send_request *request)
{
    bool fenced = true;
    for (unsigned i = 0; conn->steering.unfenced_count && i < conn->config.paths; i++) {
        if (!conn->paths[i].unfenced)
            request->unfenced_paths[i / 64] &= ~(UINT64_C(1) << i % 64);
        fenced = fenced && !(request->unfenced_paths[i / 64] >> i % 64 & 1);
    }
    return fenced;
}

void requests_complete_writes(struct spray_conn *conn)
{
    LIST_FOR_EACH (node, &conn->sender.awaiting_fence) {
        struct spray_send_request *request = CONTAINER_OF(node, struct spray_send_request, node);
        if (!is_fenced(conn, request))
            continue;
        list_remove(node);
        conn->sender.open_requests--;
        conn->config.events.write_done(conn->config.owner, request);
    }
}

void requests_close(struct spray_conn *conn)
{
    drop_message(conn, &conn->sender.draft);
    for (size_t i = 0; i < MAX_OPEN_MESSAGES; i++)
        drop_message(conn, &conn->sender.messages[i]);
}
