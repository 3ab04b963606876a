/* Takes acknowledgements: what has arrived, what is lost, and how long it all took.
 *
 * As in RACK (RFC 8985), only a later packet's arrival proves a loss: at once on the same path, and
 * after a time limit on another. A receiver that is merely slow therefore causes no resend. */
#include "spray/engine.h"

#define LOSS_MEMORY 128 /* packets */
#define FENCE_LIMITS 32
#define SHORTEST_FENCE_WAIT_NS (20 * MS)

struct ack {
    struct ack_header header;
    const uint8_t *words, *samples;
    uint64_t end; /* past the newest number that it confirms */
};

static bool parse(const struct sender *sender, const uint8_t *packet, size_t length,
                  struct ack *ack)
{
    if (length < ACK_HEADER_BYTES)
        return false;
    const struct ack_header header = ack_header_load(packet);
    if (length != ACK_HEADER_BYTES + 8 * ((size_t)header.words + header.samples) ||
        header.first > sender->next_number)
        return false;
    *ack = (struct ack){header, packet + ACK_HEADER_BYTES,
                        packet + ACK_HEADER_BYTES + 8 * (size_t)header.words, header.first};
    uint64_t last = header.words ? load_u64(ack->samples - 8) : 0;
    if (last)
        ack->end += 64 * (uint64_t)header.words - (unsigned)__builtin_clzll(last);
    return ack->end <= sender->next_number;
}

static bool confirms(const struct ack *ack, uint64_t number)
{
    if (number < ack->header.first)
        return true;
    uint64_t bit = number - ack->header.first;
    return number < ack->end && (ack->words[bit / 8] >> bit % 8 & 1);
}

static void note_fate(struct sender *sender, bool lost)
{
    sender->signals.loss += (lost - sender->signals.loss) / LOSS_MEMORY;
}

/* Returns the bytes of data that this confirms. */
static uint32_t resolve(struct spray_connection *connection, struct flight *flight)
{
    struct sender *sender = &connection->sender;
    list_remove(&flight->node);
    path_delivered(connection, flight->path, flight->number, !flight->carried_data);
    if (flight->carried_data && flight->state == FLIGHT_OUT)
        sender->bytes_out -= flight->length;
    else if (flight->carried_data)
        sender->backlog -= flight->length;
    flight->state = FLIGHT_RESOLVED;
    if (!flight->carried_data) {
        if (flight->length)
            sizing_probe_ended(connection, flight->length, true);
        return 0;
    }
    note_fate(sender, false);
    sizing_data_ended(connection, flight->length, true);
    parcel_confirm(connection, flight->parcel, flight->length);
    return flight->length;
}

/* The card may still deliver it, into memory that by then belongs to someone else. */
static void await_fence(struct spray_connection *connection, const struct flight *flight,
                        uint64_t now_ns)
{
    struct path *path = &connection->steering.paths[flight->path];
    if (!flight->parcel->is_placed || flight->number < path->newest_acked)
        return;
    if (!path->unfenced) {
        path->unfenced_since_ns = now_ns;
        connection->steering.unfenced_count++;
    }
    path->unfenced = max_u64(path->unfenced, flight->number);
    flight->parcel->unfenced_paths[flight->path / 64] |= UINT64_C(1) << flight->path % 64;
}

void recovery_give_up(struct spray_connection *connection, struct flight *flight, uint64_t now_ns)
{
    struct sender *sender = &connection->sender;
    list_remove(&flight->node);
    flight->was_given_up = true;
    flight->state = flight->carried_data ? FLIGHT_LOST : FLIGHT_RESOLVED;
    if (!flight->carried_data && flight->length) {
        sizing_probe_ended(connection, flight->length, false);
        return;
    }
    if (flight->carried_data) {
        sender->bytes_out -= flight->length;
        sender->backlog += flight->length;
        struct list *later = &sender->lost;
        while (later->previous != &sender->lost &&
               CONTAINER_OF(later->previous, struct flight, node)->number > flight->number)
            later = later->previous;
        list_append(later, &flight->node);
        await_fence(connection, flight, now_ns);
    }
    path_lost(connection, flight->path, !flight->carried_data, now_ns);
}

/* Returns the time, by our clock and a way back later, up to which the receiver has seen all. */
static uint64_t take_samples(struct spray_connection *connection, const struct ack *ack,
                             uint64_t arrived_ns, uint64_t now_ns)
{
    struct sender *sender = &connection->sender;
    uint64_t horizon = 0;
    uint64_t least_held = SPRAY_NEVER;
    for (size_t i = 0; i < ack->header.samples; i++) {
        uint64_t number = ack->header.first + (uint64_t)(int32_t)load_u32(ack->samples + 8 * i);
        uint64_t held = load_u32(ack->samples + 8 * i + 4);
        const struct flight *flight = flight_numbered(sender, number);
        if (!number || flight->number != number)
            continue;
        uint64_t whole = arrived_ns - min_u64(arrived_ns, flight->sent_ns);
        uint64_t round_trip = max_u64(whole - min_u64(whole, held), 1);
        horizon = max_u64(horizon, flight->sent_ns + round_trip);
        if (held >= whole) /* the two clocks disagree */
            continue;
        uint64_t queue = delay_add(connection, number, round_trip, flight->length, now_ns);
        path_sampled(connection, flight->path, round_trip, queue,
                     flight->carried_data && !flight->was_given_up);
        if (flight->was_given_up)
            path_delivered(connection, flight->path, number, false);
        if (flight->was_given_up && flight->carried_data)
            path_was_late(connection, flight->path, now_ns);
        else if (flight->was_given_up && flight->length > connection->sizing.size &&
                 flight->length <= connection->config.largest_packet)
            sizing_restart(connection, flight->length);
        least_held = min_u64(least_held, held);
    }
    /* The last to arrive waited for no company. A rare long stall says little about the next. */
    if (least_held != SPRAY_NEVER) {
        sender->reading_ns = least_held + now_ns - min_u64(now_ns, arrived_ns);
        double lag = (double)sender->reading_ns;
        sender->signals.lag += (lesser(lag, 4 * sender->signals.target) - sender->signals.lag) / 8;
    }
    return horizon;
}

static uint64_t resolve_all(struct spray_connection *connection, const struct ack *ack,
                            struct list *flights)
{
    struct sender *sender = &connection->sender;
    uint64_t bytes = 0;
    LIST_FOR_EACH (node, flights) {
        struct flight *flight = CONTAINER_OF(node, struct flight, node);
        if (flight->number >= ack->end)
            break;
        if (!confirms(ack, flight->number))
            continue;
        sender->signals.held_back |= flight->number < sender->held_back_until;
        bytes += resolve(connection, flight);
    }
    return bytes;
}

static void find_losses(struct spray_connection *connection, const struct ack *ack,
                        uint64_t horizon, uint64_t now_ns)
{
    struct sender *sender = &connection->sender;
    uint64_t limit = delay_limit(connection);
    LIST_FOR_EACH (node, &sender->out) {
        struct flight *flight = CONTAINER_OF(node, struct flight, node);
        const struct path *path = &connection->steering.paths[flight->path];
        if (flight->number >= ack->end)
            break;
        if (flight->number > path->newest_acked && flight->sent_ns + limit > horizon)
            continue;
        /* A path that is already in doubt says nothing about congestion. */
        bool is_news = flight->carried_data && path->state == PATH_GOOD;
        if (flight->carried_data && !flight->parcel->is_placed)
            sizing_data_ended(connection, flight->length, false);
        recovery_give_up(connection, flight, now_ns);
        if (!is_news && flight->number > path->newest_acked)
            continue;
        if (flight->carried_data) {
            note_fate(sender, true);
            connection->config.controller->lost(sender->controller_state, &sender->signals,
                                                &sender->limits);
        }
    }
}

static void fence_silent_paths(struct spray_connection *connection, uint64_t horizon)
{
    uint64_t patience = max_u64(FENCE_LIMITS * delay_limit(connection), SHORTEST_FENCE_WAIT_NS);
    for (unsigned i = 0; connection->steering.unfenced_count && i < connection->config.paths; i++) {
        struct path *path = &connection->steering.paths[i];
        if (!path->unfenced || path->fence_asked || path->unfenced_since_ns + patience > horizon)
            continue;
        path->fence_asked = true;
        connection->config.events->fence(connection->config.owner, i);
    }
}

enum drop_reason recovery_take_ack(struct spray_connection *connection, const uint8_t *packet,
                                   size_t length, uint64_t arrived_ns, uint64_t now_ns)
{
    struct sender *sender = &connection->sender;
    struct ack ack;
    if (!parse(sender, packet, length, &ack))
        return DROP_DAMAGED;
    sender->granted = max_u64(sender->granted, ack.header.granted);
    sender->room = ack.header.room;
    sender->reported_rate = (double)ack.header.bytes_per_ms / (double)MS;
    sender->signals.senders = greater(ack.header.senders, 1);
    sender->signals.held_back = false;

    uint64_t bytes = resolve_all(connection, &ack, &sender->out);
    bytes += resolve_all(connection, &ack, &sender->lost);
    uint64_t horizon = take_samples(connection, &ack, arrived_ns, now_ns);
    delay_refresh_signals(connection, now_ns);
    if (bytes)
        connection->config.controller->acked(sender->controller_state, &sender->signals,
                                             (double)bytes, &sender->limits);
    find_losses(connection, &ack, horizon, now_ns);
    fence_silent_paths(connection, horizon);
    /* Or the late answer to each ping would set off several more. */
    if (horizon && connection->delays.newest_number >= sender->last_probe)
        sender->probes = 0;
    if (bytes && !sender->bytes_out && !sender->backlog) {
        sender->is_resting = true;
        sender->last_active_ns = now_ns;
    }
    parcels_settle(connection);
    if (!sender->open_parcels)
        sender->probe_due_ns = 0;
    return DROP_NONE;
}
