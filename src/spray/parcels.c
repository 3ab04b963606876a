/* Messages and placements, from being queued to being confirmed. */
#include "spray/engine.h"

/* Beyond the window, only enough waits to keep the sender fed, so a short request waits little. */
#define WAITING_BYTES (128 * KIB)

_Static_assert(sizeof(struct message) <= BUFFER_OVERHEAD, "a message shares its buffer");

static void drop_message(struct spray_connection *connection, struct message **slot)
{
    if (*slot)
        buffer_give_back(connection->host, *slot, (*slot)->capacity);
    *slot = NULL;
}

void *spray_message_begin(struct spray_connection *connection, size_t capacity)
{
    struct sender *sender = &connection->sender;
    bool is_short = capacity <= payload_of(connection->config.safe_packet) / 2;
    if (sender->messages[sender->next_message % MESSAGES] ||
        (!is_short &&
         (double)sender->unsent_frame_bytes > WAITING_BYTES + sender->limits.window / 4))
        return NULL;
    drop_message(connection, &sender->draft);
    sender->draft = buffer_take(connection->host, capacity);
    if (!sender->draft)
        return NULL;
    sender->draft->capacity = capacity;
    return sender->draft->data;
}

static void enqueue(struct sender *sender, struct list *queue, struct spray_parcel *parcel)
{
    for (uint32_t i = 0; i < parcel->block_count; i++)
        parcel->unconfirmed += parcel->lengths[i];
    sender->backlog += parcel->unconfirmed;
    sender->open_parcels++;
    list_append(queue, &parcel->node);
}

void spray_message_send(struct spray_connection *connection, size_t length, bool ordered,
                        uint8_t tag)
{
    struct sender *sender = &connection->sender;
    struct message *message = sender->draft;
    sender->draft = NULL;
    *message = (struct message){.parcel = {.lengths = &message->length, .block_count = 1},
                                .length = length,
                                .capacity = message->capacity,
                                .id = sender->next_message++,
                                .order = ordered ? sender->next_order++ : 0,
                                .ordered = ordered,
                                .tag = tag};
    sender->messages[message->id % MESSAGES] = message;
    sender->unsent_frame_bytes += length;
    bool is_one_packet = length <= payload_of(connection->sizing.size);
    connection->sizing.is_wanted |= !is_one_packet;
    enqueue(sender, is_one_packet ? &sender->express : &sender->bulk, &message->parcel);
}

void spray_place(struct spray_connection *connection, struct spray_parcel *parcel)
{
    *parcel = (struct spray_parcel){
        .lengths = parcel->lengths, .block_count = parcel->block_count, .is_placed = true};
    enqueue(&connection->sender, &connection->sender.placements, parcel);
}

struct spray_parcel *parcel_next(struct sender *sender)
{
    struct list *frames = list_is_empty(&sender->express) ? &sender->bulk : &sender->express;
    sender->placement_goes_next = !sender->placement_goes_next;
    bool places = list_is_empty(frames) ||
                  (sender->placement_goes_next && !list_is_empty(&sender->placements));
    struct list *queue = places ? &sender->placements : frames;
    return list_is_empty(queue) ? NULL : CONTAINER_OF(queue->next, struct spray_parcel, node);
}

void parcel_confirm(struct spray_connection *connection, struct spray_parcel *parcel,
                    uint32_t bytes)
{
    struct sender *sender = &connection->sender;
    parcel->unconfirmed -= bytes;
    if (parcel->unconfirmed)
        return;
    if (parcel->is_placed) {
        list_append(&sender->settling, &parcel->node);
        return;
    }
    sender->open_parcels--;
    drop_message(connection,
                 &sender->messages[CONTAINER_OF(parcel, struct message, parcel)->id % MESSAGES]);
}

static bool is_fenced(const struct spray_connection *connection, struct spray_parcel *parcel)
{
    bool fenced = true;
    for (unsigned i = 0; connection->steering.unfenced_count && i < connection->config.paths; i++) {
        if (!connection->steering.paths[i].unfenced)
            parcel->unfenced_paths[i / 64] &= ~(UINT64_C(1) << i % 64);
        fenced = fenced && !(parcel->unfenced_paths[i / 64] >> i % 64 & 1);
    }
    return fenced;
}

void parcels_settle(struct spray_connection *connection)
{
    LIST_FOR_EACH (node, &connection->sender.settling) {
        struct spray_parcel *parcel = CONTAINER_OF(node, struct spray_parcel, node);
        if (!is_fenced(connection, parcel))
            continue;
        list_remove(node);
        connection->sender.open_parcels--;
        connection->config.events->placed(connection->config.owner, parcel);
    }
}

void parcels_close(struct spray_connection *connection)
{
    drop_message(connection, &connection->sender.draft);
    for (size_t i = 0; i < MESSAGES; i++)
        drop_message(connection, &connection->sender.messages[i]);
}
