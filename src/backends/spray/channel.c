/* One connection: its engine, its frames, and its end. */
#include "backends/spray/carrier.h"

#include "backends/spray/verbs/verbs.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define PAYLOAD (120 * KIB)
/* Where packets are this long, a frame that fits one is used where it was received. */
#define ONE_PACKET_PAYLOAD (60 * KIB)
#define BURSTS_PER_TURN 8
#define LINGER_NS SECOND
#define WIRE_FULL_PAUSE_NS (50 * MICROSECOND)
#define HELD_BACK_PAUSE_NS (2 * MILLISECOND)

struct spray_channel *channel_new(struct spray_port *port, bool inbound)
{
    struct spray_channel *channel = calloc(1, sizeof *channel);
    if (!channel) {
        kvf_set_error("out of memory for a connection");
        return NULL;
    }
    if (id_table_add(&port->ids, channel, &channel->id) != KVF_OK) {
        free(channel);
        return NULL;
    }
    channel->port = port;
    channel->inbound = inbound;
    channel->turn = (unsigned)(channel->id >> ID_SLOT_BITS);
    channel->heard_ns = channel->knocked_ns = clock_ns();
    channel->attempt_due_ns = NEVER;
    list_append(&port->channels, &channel->node);
    list_init(&channel->busy_node);
    return channel;
}

void channel_free(struct spray_channel *channel)
{
    if (channel->is_remnant)
        remnant_end(channel);
    verbs_channel_close(channel);
    spray_close(channel->connection);
    id_table_remove(&channel->port->ids, channel->id);
    list_remove(&channel->node);
    list_remove(&channel->busy_node);
    free(channel);
}

static void deliver(void *owner, uint8_t tag, const void *message, size_t length)
{
    struct spray_channel *channel = owner;
    if (channel->state != CHANNEL_OPEN)
        return;
    if (tag == TAG_FRAME)
        kvf_link_receive(channel->link, message, length);
    else if (tag != TAG_VERBS || !channel->verbs || !verbs_take_message(channel, message, length))
        channel_end(channel, KVF_ERR_MISMATCH, true, "the other side broke SPRAY's protocol");
}

static uint32_t largest_udp_packet(const struct spray_channel *channel)
{
    uint64_t largest = LONGEST_PACKET;
    for (size_t i = 0; i < channel->rail_count; i++)
        largest = min_u64(largest, channel->rails[i].largest_packet);
    return (uint32_t)max_u64(largest, SAFE_UDP_PACKET);
}

kvf_status channel_start(struct spray_channel *channel, const struct spray_controller *controller)
{
    static const struct spray_events events = {deliver, verbs_placed, verbs_fence};
    const struct spray_port *port = channel->port;
    bool on_udp = channel->wire == WIRE_UDP;
    const struct spray_config config = {
        .controller = controller,
        .events = &events,
        .owner = channel,
        .peer_id = channel->peer_id,
        .seed = channel->id,
        .paths = channel->paths,
        .safe_packet = on_udp ? SAFE_UDP_PACKET : SAFE_VERBS_PACKET,
        .largest_packet = on_udp ? largest_udp_packet(channel) : SAFE_VERBS_PACKET,
        .placed_chunk = on_udp ? 0 : port->backend->settings.chunk_bytes,
        .room =
            on_udp ? port->udp.room : VERBS_SLOTS / 2 * cards_packet_bytes(port->backend->cards)};
    channel->connection = spray_open(port->engine, &config);
    if (!channel->connection)
        return FAIL_NO_MEMORY("a connection");
    channel->state = CHANNEL_OPEN;
    channel_wake(channel);
    return KVF_OK;
}

unsigned channel_find_rail(const struct spray_channel *channel, const struct rail *rail)
{
    unsigned i = 0;
    while (i < channel->rail_count &&
           (channel->rails[i].local != rail->local ||
            !address_same_host(&channel->rails[i].remote, &rail->remote)))
        i++;
    return i;
}

void channel_add_rail(struct spray_channel *channel, const struct rail *rail)
{
    if (channel_find_rail(channel, rail) < channel->rail_count || channel->rail_count == MOST_RAILS)
        return;
    uint32_t before = largest_udp_packet(channel);
    channel->rails[channel->rail_count++] = *rail;
    if (channel->connection && channel->wire == WIRE_UDP && largest_udp_packet(channel) < before)
        spray_set_largest_packet(channel->connection, largest_udp_packet(channel));
}

void channel_announce(struct spray_channel *channel)
{
    const struct spray_backend *backend = channel->port->backend;
    struct kvf_channel_traits traits = {.size = sizeof traits, .window = KVF_MAX_WINDOW};
    char peer[ADDRESS_TEXT_BYTES];
    char description[160];
    int used;
    if (channel->wire == WIRE_UDP) {
        bool fits =
            largest_udp_packet(channel) >= DATA_HEADER_BYTES + KVF_FRAME_BYTES(ONE_PACKET_PAYLOAD);
        traits.payload_bytes = fits ? ONE_PACKET_PAYLOAD : PAYLOAD;
        const char *why = backend->cards ? ", which has no RDMA card" : "";
        used = snprintf(description, sizeof description, "SPRAY over UDP to %s%s",
                        address_text(&channel->rails[0].remote, peer),
                        channel->trial.has_failed ? ", which the cards cannot reach" : why);
    } else {
        link_set_direct_stoppable(channel->link);
        traits.payload_bytes = PAYLOAD;
        traits.direct_threshold = backend->settings.direct_threshold;
        used = snprintf(description, sizeof description, "SPRAY over %s on %.60s",
                        channel->wire == WIRE_UC ? "UC" : "RC", cards_names(backend->cards));
    }
    snprintf(description + used, sizeof description - (size_t)used, ", %u paths, %s",
             channel->paths, backend->settings.controller->name);
    traits.description = description;
    kvf_link_ready(channel->link, &traits);
}

void channel_wake(struct spray_channel *channel)
{
    struct spray_port *port = channel->port;
    channel->due_ns = 0;
    if (list_is_linked(&channel->busy_node))
        return;
    list_append(&port->busy, &channel->busy_node);
    port->housekeeping_ns =
        min_u64(port->housekeeping_ns, port->host->relay->now_ns + HOUSEKEEPING_NS);
}

/* Returns whether it sent any, and sets the time at which there may be more. */
static bool send_bursts(struct spray_channel *channel)
{
    struct spray_port *port = channel->port;
    struct spray_burst *burst = &port->burst;
    if (channel->verbs)
        verbs_send_messages(channel);
    if (remnants_hold_back(channel)) {
        channel->due_ns = clock_ns() + HELD_BACK_PAUSE_NS;
        return false;
    }
    unsigned sent = 0;
    for (; sent < BURSTS_PER_TURN && channel->state != CHANNEL_ENDED; sent++) {
        if (channel->verbs && !verbs_has_room(channel)) {
            channel->due_ns = clock_ns() + WIRE_FULL_PAUSE_NS;
            return sent;
        }
        if (!spray_next_burst(channel->connection, clock_ns(), burst))
            break;
        unsigned rail = burst->packets[0].number ? burst->path : channel->heard_rail;
        if (channel->verbs)
            verbs_send_burst(channel, burst);
        else
            udp_send_burst(&port->udp, &channel->rails[rail % channel->rail_count], burst);
    }
    channel->due_ns = sent == BURSTS_PER_TURN ? 0 : spray_deadline(channel->connection);
    return sent;
}

bool channel_pump(struct spray_channel *channel)
{
    if (channel->is_remnant) {
        if (!remnant_ask(channel, clock_ns()))
            channel_free(channel);
        return false;
    }
    bool sent = false;
    channel->due_ns = NEVER;
    if (channel->state == CHANNEL_OPEN || channel->state == CHANNEL_LINGERING)
        sent = send_bursts(channel);
    if (channel->attempt_due_ns != NEVER && channel->attempt_due_ns <= clock_ns())
        handshake_attempt(channel, clock_ns());
    channel->due_ns = min_u64(channel->due_ns, channel->attempt_due_ns);

    if (!channel->link) {
        channel->due_ns = min_u64(channel->due_ns, channel->linger_until_ns);
        if (channel->state == CHANNEL_LINGERING && !spray_is_idle(channel->connection) &&
            clock_ns() < channel->linger_until_ns)
            return sent;
        channel_send_close(channel, KVF_ERR_DISCONNECTED, "");
        channel_free(channel);
    } else if (channel->state == CHANNEL_ENDED ||
               (channel->due_ns == NEVER && !channel_awaits_peer(channel))) {
        list_remove(&channel->busy_node);
    }
    return sent;
}

void channel_end(struct spray_channel *channel, kvf_status status, bool tell_peer,
                 const char *format, ...)
{
    char reason[240];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    verbs_halt(channel);
    if (tell_peer)
        channel_send_close(channel, status, reason);
    channel->state = CHANNEL_ENDED;
    channel->attempt_due_ns = NEVER;
    if (channel->link)
        kvf_link_break(channel->link, status, "%s", reason);
    else
        channel_wake(channel);
}

void channel_report_traffic(struct spray_channel *channel)
{
    struct path_traffic traffic;
    struct traffic_sink *sink = channel->port->host->relay->agent->traffic_sink;
    /* An initiator has no name until it has been admitted. */
    if (!sink || !channel->link || !channel->connection || !*link_peer_name(channel->link))
        return;
    for (unsigned path = 0; path < channel->paths; path++) {
        if (spray_take_traffic(channel->connection, path, &traffic))
            sink->count_path(sink, link_peer_name(channel->link), path, &traffic);
    }
}

/* Queue pairs never linger, since the peer could go on writing through them. */
void spray_disconnect(void *state, bool abandon)
{
    struct spray_channel *channel = state;
    channel_report_traffic(channel);
    bool lingers = !abandon && channel->state == CHANNEL_OPEN && !channel->verbs;
    channel->link = NULL;
    if (lingers) {
        channel->state = CHANNEL_LINGERING;
        channel->attempt_due_ns = NEVER;
        channel->linger_until_ns = clock_ns() + LINGER_NS;
        channel_wake(channel);
        channel_pump(channel);
    } else if (channel->verbs && verbs_is_writing(channel) && !channel->peer_has_shut) {
        remnant_begin(channel); /* first, since closing ends the requests */
        verbs_channel_close(channel);
        spray_close(channel->connection);
        channel->connection = NULL;
    } else {
        channel_send_close(channel, KVF_ERR_DISCONNECTED, "");
        channel_free(channel);
    }
}

void *spray_frame_begin(void *state, size_t capacity, bool ordered)
{
    struct spray_channel *channel = state;
    channel->frame_is_ordered = ordered;
    return channel->state == CHANNEL_OPEN ? spray_message_begin(channel->connection, capacity)
                                          : NULL;
}

void spray_frame_send(void *state, size_t length)
{
    struct spray_channel *channel = state;
    spray_message_send(channel->connection, length, channel->frame_is_ordered, TAG_FRAME);
    channel_wake(channel);
    if (!channel->port->is_receiving)
        channel_pump(channel);
}
