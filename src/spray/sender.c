/* What to send next, and when: data within the controller's limits, and pings. */
#include "spray/engine.h"

#define BURSTS_PER_WINDOW 8
#define ACKS_PER_WINDOW 4
#define NUMBERS_FOR_PINGS 256 /* data leaves these free, so that a loss can always be found */
#define PAUSE_LIMITS 2        /* so long without a packet, and the network has drained */
#define SHORTEST_PROBE_NS 100000
#define LONGEST_PROBE_NS (200 * MS)
#define LONG_GAP_NS (50 * MS)
#define MOST_WANTED (64 * MIB)

uint32_t sender_burst_bytes(const struct spray_connection *connection)
{
    const struct sender *sender = &connection->sender;
    return (uint32_t)greater(lesser(sender->limits.window / BURSTS_PER_WINDOW, SPRAY_BURST_BYTES),
                             sender->signals.packet);
}

static const struct flight *oldest_unresolved(const struct sender *sender)
{
    const struct flight *oldest = NULL;
    if (!list_is_empty(&sender->out))
        oldest = CONTAINER_OF(sender->out.next, struct flight, node);
    if (!list_is_empty(&sender->lost)) {
        const struct flight *lost = CONTAINER_OF(sender->lost.next, struct flight, node);
        oldest = oldest && oldest->number < lost->number ? oldest : lost;
    }
    return oldest;
}

static uint64_t free_numbers(const struct sender *sender)
{
    const struct flight *oldest = oldest_unresolved(sender);
    return oldest ? oldest->number + FLIGHTS - sender->next_number : FLIGHTS;
}

static bool uses_credit(const struct spray_connection *connection)
{
    return connection->config.controller->credit_rate != NULL;
}

/* A sender may run ahead of its credit by its opening window, so that it starts at once. */
static bool has_credit(const struct spray_connection *connection)
{
    const struct sender *sender = &connection->sender;
    return !uses_credit(connection) ||
           (double)sender->spent < (double)sender->granted + opening_window(&sender->signals);
}

static bool window_takes(const struct sender *sender, double bytes)
{
    return !sender->bytes_out ||
           (double)sender->bytes_out + bytes <= lesser(sender->limits.window, sender->room);
}

/* A host's pause can pass for a queue, and only the next packet corrects the pace that follows from
 * it. So a long gap ends once every sender has had a round trip to itself. */
static uint64_t next_turn(const struct sender *sender)
{
    const struct spray_signals *signals = &sender->signals;
    if (sender->limits.pace <= 0)
        return 0;
    double longest = greater(LONG_GAP_NS, signals->senders * (signals->base + signals->target));
    return sender->paced_ns +
           (uint64_t)lesser((double)sender->paced_bytes / sender->limits.pace, longest);
}

/* Whether a packet of data could go, pacing aside. */
static bool may_send(const struct spray_connection *connection)
{
    const struct sender *sender = &connection->sender;
    uint64_t reserve = list_is_empty(&sender->lost) ? NUMBERS_FOR_PINGS : 0;
    return sender->backlog && has_credit(connection) && free_numbers(sender) > reserve &&
           window_takes(sender, lesser(sender->signals.packet / 2, (double)sender->backlog));
}

static struct flight *begin_flight(struct sender *sender, const struct flight *cargo, unsigned path,
                                   uint64_t now_ns)
{
    struct flight *flight = flight_numbered(sender, sender->next_number);
    *flight = (struct flight){.parcel = cargo->parcel,
                              .number = sender->next_number++,
                              .sent_ns = now_ns,
                              .offset = cargo->offset,
                              .length = cargo->length,
                              .block = cargo->block,
                              .path = (uint8_t)path,
                              .state = FLIGHT_OUT,
                              .carried_data = cargo->parcel != NULL};
    list_append(&sender->out, &flight->node);
    return flight;
}

static struct spray_packet *add_packet(struct spray_connection *connection,
                                       struct spray_burst *burst, const struct flight *flight,
                                       struct prefix prefix, struct data_header header)
{
    struct sender *sender = &connection->sender;
    uint8_t *encoded = burst->headers + burst->count * DATA_HEADER_BYTES;
    prefix.id = connection->config.peer_id;
    prefix.path = flight->path;
    prefix.flags |= burst->count ? 0 : PACKET_TIMED;
    header.number = flight->number;
    header.wanted = sender->announced = sender->spent + min_u64(sender->backlog, MOST_WANTED);
    header.queue =
        (uint32_t)lesser(QUEUE_UNITS * sender->signals.queue / sender->signals.target, UINT32_MAX);
    sender->last_header_ns = flight->sent_ns;
    prefix_store(encoded, prefix);
    data_header_store(encoded, &header);
    burst->packets[burst->count] = (struct spray_packet){
        .number = flight->number, .header = encoded, .header_length = DATA_HEADER_BYTES};
    return &burst->packets[burst->count++];
}

static void add_ping(struct spray_connection *connection, struct spray_burst *burst,
                     uint32_t padded_size, uint64_t now_ns)
{
    static const uint8_t padding[LONGEST_PACKET];
    const struct flight *flight = begin_flight(
        &connection->sender, &(struct flight){.length = padded_size}, burst->path, now_ns);
    struct spray_packet *packet = add_packet(
        connection, burst, flight, (struct prefix){.kind = PACKET_PING, .flags = PACKET_WANTS_ACK},
        (struct data_header){0});
    packet->payload = padding;
    packet->length = padded_size ? padded_size - DATA_HEADER_BYTES : 0;
}

static uint32_t longest_piece(const struct spray_connection *connection,
                              const struct spray_parcel *parcel)
{
    return parcel->is_placed ? connection->config.placed_chunk
                             : payload_of(connection->sizing.size);
}

/* Packets may have become shorter since it was first sent. */
static struct flight cut_lost(struct spray_connection *connection)
{
    struct flight *lost = CONTAINER_OF(connection->sender.lost.next, struct flight, node);
    struct flight piece = *lost;
    piece.length = (uint32_t)min_u64(lost->length, longest_piece(connection, lost->parcel));
    lost->offset += piece.length;
    lost->length -= piece.length;
    if (!lost->length) {
        lost->length = piece.length;
        lost->state = FLIGHT_RESOLVED;
        list_remove(&lost->node);
    }
    return piece;
}

static struct flight cut_new(struct spray_connection *connection, struct spray_parcel *parcel)
{
    size_t left = parcel->lengths[parcel->next_block] - parcel->next_offset;
    struct flight piece = {.parcel = parcel,
                           .block = (uint16_t)parcel->next_block,
                           .offset = parcel->next_offset,
                           .length = (uint32_t)min_u64(left, longest_piece(connection, parcel))};
    parcel->next_offset = piece.length == left ? 0 : piece.offset + piece.length;
    parcel->next_block += piece.length == left;
    if (parcel->next_block == parcel->block_count)
        list_remove(&parcel->node);
    if (!parcel->is_placed)
        connection->sender.unsent_frame_bytes -= piece.length;
    return piece;
}

static void account(struct spray_connection *connection, const struct flight *flight, bool again)
{
    struct sender *sender = &connection->sender;
    struct path *path = &connection->steering.paths[flight->path];
    path->changed = true;
    path->traffic.figures[PATH_SENT_BYTES] += flight->length;
    path->traffic.figures[PATH_RESENT_BYTES] += again ? flight->length : 0;
    path->traffic.figures[PATH_PLACED_BYTES] += flight->parcel->is_placed ? flight->length : 0;
    sender->backlog -= flight->length;
    sender->bytes_out += flight->length;
    sender->bytes_unasked += flight->length;
    sender->spent += flight->length;
    /* Lateness may be made up for, but only by as much as the queue should hold. */
    uint64_t slack = min_u64(flight->sent_ns, (uint64_t)sender->signals.target);
    sender->paced_ns = sender->limits.pace > 0 ? max_u64(next_turn(sender), flight->sent_ns - slack)
                                               : flight->sent_ns;
    sender->paced_bytes = flight->length;
}

static bool wants_ack(struct spray_connection *connection)
{
    struct sender *sender = &connection->sender;
    double window = lesser(sender->limits.window, sender->room);
    if (sender->backlog && has_credit(connection) &&
        (double)sender->bytes_unasked + sender->signals.packet / 2 < window / ACKS_PER_WINDOW)
        return false;
    sender->bytes_unasked = 0;
    return true;
}

/* Returns whether another packet of the same size may follow it. */
static bool add_data(struct spray_connection *connection, struct spray_burst *burst,
                     uint64_t now_ns)
{
    struct sender *sender = &connection->sender;
    bool again = !list_is_empty(&sender->lost);
    struct flight piece = again ? cut_lost(connection) : cut_new(connection, parcel_next(sender));
    const struct flight *flight = begin_flight(sender, &piece, burst->path, now_ns);
    account(connection, flight, again);
    if (piece.parcel->is_placed) {
        burst->packets[burst->count++] = (struct spray_packet){.number = flight->number,
                                                               .length = piece.length,
                                                               .placed = piece.parcel,
                                                               .block = piece.block,
                                                               .offset = piece.offset};
        return false;
    }
    const struct message *message = CONTAINER_OF(piece.parcel, struct message, parcel);
    struct prefix prefix = {.kind = PACKET_DATA,
                            .flags = (uint8_t)((message->ordered ? PACKET_ORDERED : 0) |
                                               (wants_ack(connection) ? PACKET_WANTS_ACK : 0))};
    struct spray_packet *packet =
        add_packet(connection, burst, flight, prefix,
                   (struct data_header){.message = message->id,
                                        .order = message->order,
                                        .offset = piece.offset,
                                        .message_length = (uint32_t)message->length,
                                        .tag = message->tag});
    packet->payload = message->data + piece.offset;
    packet->length = piece.length;
    return piece.length == payload_of(connection->sizing.size);
}

static void restart_after_pause(struct spray_connection *connection, uint64_t now_ns)
{
    struct sender *sender = &connection->sender;
    if (!sender->is_resting)
        return;
    sender->is_resting = false;
    if (sender->last_active_ns &&
        now_ns - sender->last_active_ns < PAUSE_LIMITS * delay_limit(connection))
        return;
    connection->delays.count = 0;
    delay_refresh_signals(connection, now_ns);
    connection->config.controller->restart(sender->controller_state, &sender->signals,
                                           &sender->limits);
    sender->paced_ns = now_ns;
    sender->paced_bytes = 0;
}

static bool send_data(struct spray_connection *connection, uint64_t now_ns,
                      struct spray_burst *burst)
{
    struct sender *sender = &connection->sender;
    if (!sender->backlog)
        return false;
    restart_after_pause(connection, now_ns);
    if (!may_send(connection) || now_ns < next_turn(sender)) {
        if (has_credit(connection) && sender->limits.window < sender->room)
            sender->held_back_until = sender->next_number;
        return false;
    }
    burst->path = path_choose(connection);
    uint32_t most =
        (uint32_t)min_u64(sender_burst_bytes(connection) / payload_of(connection->sizing.size),
                          SPRAY_BURST_BYTES / connection->sizing.size);
    while (add_data(connection, burst, now_ns) &&
           burst->count < min_u64(most, SPRAY_BURST_PACKETS) && may_send(connection)) {
    }
    return true;
}

/* A ping's answer shows what is missing. A peer that is slow to read gets time for that, since the
 * pings of many senders would make it slower still. */
static void schedule_probe(struct spray_connection *connection, uint64_t now_ns)
{
    struct sender *sender = &connection->sender;
    uint64_t wait = max_u64(delay_limit(connection), SHORTEST_PROBE_NS);
    wait = max_u64(wait, min_u64(2 * sender->reading_ns, LONGEST_PROBE_NS));
    /* Two in a row may well have taken dead paths. */
    unsigned doublings = (unsigned)min_u64(sender->probes / 2, 20);
    sender->probe_due_ns = now_ns + max_u64(wait, min_u64(wait << doublings, LONGEST_PROBE_NS));
}

static bool send_probe(struct spray_connection *connection, uint64_t now_ns,
                       struct spray_burst *burst)
{
    struct sender *sender = &connection->sender;
    if (now_ns < sender->probe_due_ns)
        return false;
    burst->path = path_for_probe(connection, sender->probes++);
    sender->last_probe = sender->next_number;
    if (!free_numbers(sender)) {
        struct flight *oldest = flight_numbered(sender, sender->next_number);
        if (oldest->state == FLIGHT_OUT)
            recovery_give_up(connection, oldest, now_ns);
    }
    if (free_numbers(sender)) {
        add_ping(connection, burst, 0, now_ns);
        return true;
    }
    /* The oldest packet goes again whole, to free its number. */
    struct sizing sizing = connection->sizing;
    connection->sizing.size = LONGEST_PACKET;
    sender->bytes_unasked = UINT32_MAX;
    add_data(connection, burst, now_ns);
    connection->sizing = sizing;
    return true;
}

/* Placed packets have no header, and a sender without credit sends none. */
static bool owes_report(const struct spray_connection *connection, uint64_t now_ns)
{
    const struct sender *sender = &connection->sender;
    if (!uses_credit(connection) || !sender->backlog)
        return false;
    return (!has_credit(connection) && sender->announced <= sender->spent) ||
           (sender->last_sent_ns > sender->last_header_ns &&
            (double)(now_ns - sender->last_header_ns) > sender->signals.target);
}

static bool send_ping(struct spray_connection *connection, uint64_t now_ns,
                      struct spray_burst *burst)
{
    if (free_numbers(&connection->sender) < NUMBERS_FOR_PINGS / 2)
        return false;
    uint32_t padded_size = 0;
    if (!path_take_due(connection, now_ns, &burst->path)) {
        padded_size = sizing_next_probe(connection, now_ns);
        if (!padded_size && !owes_report(connection, now_ns))
            return false;
        burst->path = path_choose(connection);
    }
    add_ping(connection, burst, padded_size, now_ns);
    return true;
}

bool sender_next_burst(struct spray_connection *connection, uint64_t now_ns,
                       struct spray_burst *burst)
{
    struct sender *sender = &connection->sender;
    if (!sender->open_parcels)
        return false;
    if (send_data(connection, now_ns, burst))
        sender->last_sent_ns = now_ns;
    else if (!sender->probe_due_ns || !send_probe(connection, now_ns, burst)) {
        if (!sender->probe_due_ns)
            schedule_probe(connection, now_ns);
        return send_ping(connection, now_ns, burst);
    }
    schedule_probe(connection, now_ns);
    return true;
}

uint64_t sender_deadline(const struct spray_connection *connection)
{
    const struct sender *sender = &connection->sender;
    if (!sender->open_parcels)
        return SPRAY_NEVER;
    return may_send(connection) ? min_u64(next_turn(sender), sender->probe_due_ns)
                                : sender->probe_due_ns;
}
