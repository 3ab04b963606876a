/* A channel's life: opening, the messages that arrive for it, keepalives and closing. */
#include "backends/libfabric/backend.h"
#include "sys/identity.h"

#include <stdio.h>

#define KEEPALIVE_NS (5 * SECOND)
#define SILENCE_TIMEOUT_NS (600 * SECOND) /* on a target, which has no request to time out */
#define LINGER_NS SECOND
#define STUCK_TICKS 4 /* with a PONG and no new ACK, before frames count as lost */
#define MAX_CLOSED_CHANNELS 1024
#define MAX_PATHS 256

struct ping {
    uint64_t receiver_token, sender_token, sender_network;
    const uint8_t *leases;
    struct kvf_bytes name;
};

static struct channel **bucket_of(struct port *port, uint64_t id)
{
    return &port->buckets[(id >> 1) % COUNT_OF(port->buckets)];
}

static struct channel *channel_find(struct port *port, uint64_t id)
{
    struct channel *channel = *bucket_of(port, id);
    while (channel && channel->id != id)
        channel = channel->next_in_bucket;
    return channel;
}

static struct channel *channel_new(struct port *port, uint64_t id, uint64_t peer_token,
                                   uint64_t peer_network)
{
    struct channel *channel = malloc(sizeof *channel);
    if (!channel)
        return NULL;
    *channel = (struct channel){.next_in_bucket = *bucket_of(port, id),
                                .port = port,
                                .id = id,
                                .peer_token = peer_token,
                                .is_local = peer_network && peer_network == port->network,
                                .heard_ns = now_of(port)};
    *bucket_of(port, id) = channel;
    list_append(&port->channels, &channel->node);
    list_init(&channel->backlog_node);
    list_init(&channel->paths);
    list_init(&channel->early);
    list_init(&channel->batches);
    port->channel_count++;
    port_tick_by(port, now_of(port) + TICK_NS);
    return channel;
}

/* Operations that are left may hold no frame or batch. */
void channel_free(struct channel *channel)
{
    struct port *port = channel->port;
    rma_flush(channel);
    frames_free(channel);
    leases_close(channel);
    for (struct list *node; (node = list_pop(&channel->paths));) {
        rail_forget_path(PATH_OF(node));
        free(PATH_OF(node));
    }
    struct channel **place = bucket_of(port, channel->id);
    while (*place != channel)
        place = &(*place)->next_in_bucket;
    *place = channel->next_in_bucket;
    list_remove(&channel->node);
    list_remove(&channel->backlog_node);
    port->channel_count--;
    port->closed_count -= channel->closed_ns != 0;
    free(channel);
}

/* ---- Closing ---- */

static void start_closing(struct channel *channel)
{
    channel->link = NULL;
    channel->closed_ns = now_of(channel->port);
    channel->port->closed_count++;
    channel_wake(channel);
    port_tick_by(channel->port, channel->closed_ns + TICK_NS);
}

void channel_disconnect(void *state, bool abandon)
{
    struct channel *channel = state;
    /* Only its CLOSE or its certain death proves that the peer has stopped putting. */
    LIST_FOR_EACH (node, &channel->paths) {
        struct path *path = PATH_OF(node);
        if (path->told_put_generation == path->rail->put_generation &&
            !channel->peer_knows_of_close)
            rail_stop_puts(path->rail);
    }
    start_closing(channel);
    if (abandon)
        channel_end(channel, KVF_ERR_STALLED, "it was abandoned");
}

/* The peer takes CLOSE as proof that our puts and gets are over. Returns whether it has left. */
static bool send_close(struct channel *channel)
{
    if (channel->peer_knows_of_close)
        return true;
    if (channel->unsent || !list_is_empty(&channel->batches))
        return false;
    struct path *path = path_for_frames(channel);
    struct header header = {.kind = MESSAGE_CLOSE,
                            .flags = channel->has_ended ? 0 : FLAG_ORDERED,
                            .sequence = channel->next_sequence};
    if (channel->is_refused)
        header = (struct header){.kind = MESSAGE_REFUSE, .sequence = channel->refused_nic};
    channel->peer_knows_of_close = !path || path_send_control(path, path, header);
    return channel->peer_knows_of_close;
}

static bool has_operations(const struct channel *channel)
{
    LIST_FOR_EACH (node, &channel->paths) {
        if (PATH_OF(node)->operations)
            return true;
    }
    return false;
}

bool channel_flush(struct channel *channel)
{
    bool is_flushed = true;
    LIST_FOR_EACH (node, &channel->paths)
        is_flushed &= !channel->link || channel->has_ended || path_flush(PATH_OF(node));
    is_flushed &= frames_flush(channel);
    is_flushed &= rma_flush(channel);
    if (!channel->link)
        is_flushed &= send_close(channel);
    if (is_flushed && !channel->link && !has_operations(channel))
        channel_free(channel);
    return is_flushed;
}

/* Only closing the endpoint takes a frame's buffer or the application's memory back. */
static void stop_lingering(struct channel *channel)
{
    bool holds_memory = false;
    channel_end(channel, KVF_ERR_STALLED, "it has timed out");
    LIST_FOR_EACH (node, &channel->paths) {
        struct path *path = PATH_OF(node);
        if (path->rma_operations || (channel->sends && path->operations))
            holds_memory = path->rail->must_reset = true;
    }
    if (!holds_memory)
        channel_free(channel);
}

/* ---- Ticks ---- */

static bool is_busy(const struct channel *channel)
{
    struct kvf_link_info info = {.size = sizeof info};
    return channel->acked != channel->next_sequence || !list_is_empty(&channel->batches) ||
           (kvf_link_describe(channel->link, &info) == KVF_OK && info.is_waiting);
}

uint64_t channel_tick(struct channel *channel, uint64_t now_ns)
{
    if (!channel->link) {
        if (now_ns - channel->closed_ns >= LINGER_NS)
            stop_lingering(channel);
        return now_ns;
    }
    bool is_due = now_ns - channel->heard_ns >= KEEPALIVE_NS;
    bool was_busy = !channel->has_ended && is_busy(channel);
    if (channel->has_ended || !(was_busy || is_due))
        return channel->has_ended ? NEVER : channel->heard_ns + KEEPALIVE_NS;

    if (channel->is_local && !channel->got_pong &&
        port_is_gone(channel->port, channel->peer_token)) {
        channel->peer_knows_of_close = true;
        channel_end(channel, KVF_ERR_DISCONNECTED, "the peer's process is gone");
    }
    if (is_target(channel) && now_ns - channel->heard_ns >= SILENCE_TIMEOUT_NS)
        channel_end(channel, KVF_ERR_DISCONNECTED, "the peer has been silent for ten minutes");
    channel->stuck_ticks += channel->got_pong && channel->acked != channel->next_sequence;
    if (channel->stuck_ticks >= STUCK_TICKS) {
        channel->stuck_ticks = 0;
        frames_retransmit(channel, NULL);
    }
    LIST_FOR_EACH (node, &channel->paths)
        path_tick(PATH_OF(node), now_ns);
    channel->got_pong = false;
    return was_busy ? now_ns : now_ns + SECOND;
}

/* ---- Opening ---- */

static void announce(struct channel *channel, const struct rail *rail, unsigned their_flags)
{
    const struct backend *backend = channel->port->backend;
    unsigned rma = backend->rma & their_flags;
    char description[96];
    snprintf(description, sizeof description, "LIBFABRIC over %s on %s%s", backend->provider,
             rail->nic->name, backend->nic_count > 1 ? " and others" : "");
    channel->is_ready = true;
    kvf_link_ready(channel->link, &(struct kvf_channel_traits){
                                      .size = sizeof(struct kvf_channel_traits),
                                      .payload_bytes = backend->payload_bytes,
                                      .window = KVF_MAX_WINDOW,
                                      .direct_threshold = rma ? backend->direct_threshold : 0,
                                      .description = description,
                                      .direct_gets_only = !(rma & RMA_PUTS),
                                  });
}

static bool bytes_are(struct kvf_bytes bytes, const char *text)
{
    return bytes.length == strlen(text) && memcmp(bytes.data, text, bytes.length) == 0;
}

/* Our rail for one of the peer's: on its subnet if any is, and otherwise in turn. */
static struct rail *choose_rail(const struct channel *channel, size_t turn, struct kvf_bytes subnet,
                                struct kvf_bytes name)
{
    const struct port *port = channel->port;
    struct rail *chosen = NULL;
    for (size_t i = 0; i < port->frame_rail_count; i++) {
        struct rail *rail = port->rails[(turn + i) % port->frame_rail_count];
        if (!rail_fits_name(rail, name))
            continue;
        union ip_address address = {0};
        memcpy(&address, name.data, min_u64(name.length, sizeof address));
        if (ip_address_of(rail->nic->info) && address_is_loopback(&address) && !channel->is_local)
            continue;
        if (bytes_are(subnet, rail->nic->info->fabric_attr->name))
            return rail;
        chosen = chosen ? chosen : rail;
    }
    return chosen;
}

static kvf_status add_frame_paths(struct channel *channel, struct reader *reader)
{
    for (size_t i = 0; reader->left && i < MAX_FRAME_RAILS; i++) {
        uint32_t nic = read_u32(reader);
        struct kvf_bytes subnet = read_bytes(reader);
        struct kvf_bytes name = read_bytes(reader);
        if (reader->failed || nic >= MAX_NICS)
            return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed");
        struct rail *rail = choose_rail(channel, i, subnet, name);
        if (!rail)
            continue;
        struct path *path = path_new(channel, rail, nic);
        if (!path)
            return FAIL_NO_MEMORY("a path");
        path->takes_frames = true;
        path_set_name(path, name);
        path_ping(path);
    }
    if (list_is_empty(&channel->paths))
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "the peer listens only on its loopback interface, or "
                                              "with another IP version; see the option interfaces");
    return KVF_OK;
}

kvf_status channel_connect(void *state, struct kvf_bytes address, kvf_link *link,
                           void **channel_out)
{
    struct port *port = state;
    struct reader reader = {.data = address.data, .left = address.length};
    uint32_t version = read_u32(&reader);
    if (!reader.failed && version != PROTOCOL_VERSION)
        return KVF_FAIL(KVF_ERR_MISMATCH,
                        "the peer's LIBFABRIC has protocol version %u, and ours %d", version,
                        PROTOCOL_VERSION);
    struct kvf_bytes provider = read_bytes(&reader);
    uint64_t token = read_u64(&reader);
    uint64_t network = read_u64(&reader);
    if (reader.failed)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed");
    if (!bytes_are(provider, port->backend->provider))
        return KVF_FAIL(KVF_ERR_MISMATCH,
                        "the peer uses libfabric's provider '%.*s', and we use '%s'; give both the "
                        "same in the option provider",
                        (int)min_u64(provider.length, 64), (const char *)provider.data,
                        port->backend->provider);
    if (network && network == port->network && port_is_gone(port, token))
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "the peer's process is gone");

    uint64_t id;
    kvf_status status = random_id(&id);
    if (status)
        return status;
    struct channel *channel = channel_new(port, id << 1, token, network);
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    status = add_frame_paths(channel, &reader);
    if (status) {
        channel_free(channel);
        return status;
    }
    channel->link = link;
    kvf_link_set_tried(link, "libfabric's provider %s, from %s", port->backend->provider,
                       PATH_OF(channel->paths.next)->rail->nic->name);
    *channel_out = channel;
    return KVF_OK;
}

/* ---- Receiving ---- */

/* The path that a PING names. Where the peer has just chosen it, this opens our rail. */
static struct path *path_of_ping(struct channel *channel, const struct header *header,
                                 const struct ping *ping)
{
    struct port *port = channel->port;
    struct path *path = path_find(channel, header->to_nic, header->from_nic);
    if (path || !is_target(channel) || header->to_nic >= port->backend->nic_count ||
        channel->accepted_paths == MAX_PATHS)
        return path;
    struct rail *rail = rail_get(port, header->to_nic, false);
    if (!rail)
        kvf_log(KVF_LOG_WARN, "%s", kvf_last_error());
    if (!rail || !rail_fits_name(rail, ping->name))
        return NULL;
    path = path_new(channel, rail, header->from_nic);
    if (!path)
        return NULL;
    channel->accepted_paths++;
    path_set_name(path, ping->name);
    path->takes_frames = rail->takes_frames && (header->flags & FLAG_FRAMES);
    return path;
}

/* A peer that has not been admitted is told nothing, so it cannot have the endpoint closed. */
static bool may_put(const struct channel *channel)
{
    struct kvf_link_info info = {.size = sizeof info};
    return (channel->port->backend->rma & RMA_PUTS) &&
           kvf_link_describe(channel->link, &info) == KVF_OK && info.is_established;
}

/* Without a PONG the peer leaves the path out, which only one that takes no frames can afford. */
static void refuse_puts(struct path *path)
{
    if (!path->was_refused_puts)
        kvf_log(KVF_LOG_WARN, "a peer cannot write by one of our NICs: %s", kvf_last_error());
    path->was_refused_puts = true;
    if (path->takes_frames)
        channel_end(path->channel, KVF_ERR_DISCONNECTED, "there is no endpoint for its puts");
}

static void take_ping(struct channel *channel, const struct header *header, const struct ping *ping)
{
    struct path *path = path_of_ping(channel, header, ping);
    if (!path)
        return;
    /* A target's first frame need not wait for a PING of its own. */
    if (path->state == PATH_NEW && is_target(channel) && !(header->flags & FLAG_INDIRECT))
        path->state = PATH_UP;
    bool allows_puts = (header->flags & FLAG_PUTS) && may_put(channel);
    if (allows_puts && rail_allow_puts(path->rail)) {
        refuse_puts(path);
        return;
    }
    path->owes_pong = true;
    path->pong_flags = (header->flags & FLAG_INDIRECT) | (allows_puts ? FLAG_PUTS : 0);
    channel_wake(channel);
}

/* A PING that we cannot accept gets a channel too, which lives only to answer it. */
static void take_strangers_ping(struct rail *rail, const struct header *header,
                                const struct ping *ping)
{
    struct port *port = rail->port;
    bool is_ours = ping->receiver_token == port->token;
    bool is_opening = is_ours && (header->flags & FLAG_OPEN) && (header->channel & 1) &&
                      header->to_nic == rail->index && !port->is_closing;
    if ((header->flags & FLAG_INDIRECT) || !rail_fits_name(rail, ping->name) ||
        (!is_opening && port->closed_count >= MAX_CLOSED_CHANNELS))
        return;
    struct channel *channel =
        channel_new(port, header->channel, ping->sender_token, ping->sender_network);
    struct path *path = channel ? path_new(channel, rail, header->from_nic) : NULL;
    if (!path) {
        if (channel)
            channel_free(channel);
        return;
    }
    path_set_name(path, ping->name);
    path->state = PATH_UP;
    path->takes_frames = !is_opening || rail->takes_frames;
    if (is_opening && kvf_port_accept(port->host, channel, &channel->link) == KVF_OK) {
        announce(channel, rail, header->flags);
        take_ping(channel, header, ping);
        return;
    }
    channel->is_refused = !is_ours;
    channel->refused_nic = header->to_nic;
    channel->has_ended = true;
    start_closing(channel);
}

static void take_pong(struct channel *channel, const struct header *header, const struct ping *pong)
{
    struct path *path = path_find(channel, header->to_nic, header->from_nic);
    if (!path)
        return;
    path_take_pong(path, header, pong->name);
    if (!channel->is_ready && path->state == PATH_UP)
        announce(channel, path->rail, header->flags);
}

/* Whoever refuses is not the peer, and does not number its NICs as the peer does. */
static void take_refusal(struct channel *channel, const struct header *header)
{
    LIST_FOR_EACH (node, &channel->paths) {
        struct path *path = PATH_OF(node);
        if (path->rail->index == header->to_nic && path->remote_nic == header->sequence)
            path_give_up(path, "another process has its address");
    }
}

void channel_receive(struct rail *rail, const char *message, size_t length)
{
    if (length < HEADER_BYTES || load_u32(message + 20) != PROTOCOL_VERSION)
        return;
    const uint8_t *bytes = (const uint8_t *)message;
    const struct header header = {load_u64(bytes), load_u32(bytes + 8), load_u32(bytes + 12),
                                  bytes[16],       bytes[17],           bytes[18],
                                  bytes[19]};
    struct reader body = {.data = bytes + HEADER_BYTES, .left = length - HEADER_BYTES};
    struct channel *channel = channel_find(rail->port, header.channel);
    struct ping ping = {0};
    if (header.kind == MESSAGE_PING || header.kind == MESSAGE_PONG) {
        ping.receiver_token = read_u64(&body);
        ping.sender_token = read_u64(&body);
        ping.sender_network = read_u64(&body);
        ping.leases = read_raw(&body, LEASES_BYTES);
        ping.name = (struct kvf_bytes){body.data, body.left};
    }
    if (body.failed)
        return;
    if (!channel && header.kind == MESSAGE_PING)
        take_strangers_ping(rail, &header, &ping);
    if (!channel || !channel->link || channel->has_ended)
        return;
    if (header.kind == MESSAGE_REFUSE) {
        take_refusal(channel, &header);
        return;
    }

    channel->heard_ns = now_of(rail->port);
    frames_take_ack(channel, header.ack);
    if (ping.leases)
        leases_receive(channel, ping.leases);
    if (header.kind == MESSAGE_FRAME && channel->is_ready) {
        frames_receive(channel, &header, (struct kvf_bytes){body.data, body.left});
    } else if (header.kind == MESSAGE_PING) {
        take_ping(channel, &header, &ping);
    } else if (header.kind == MESSAGE_PONG) {
        take_pong(channel, &header, &ping);
    } else if (header.kind == MESSAGE_CLOSE) {
        /* It may have overtaken the last frames. If those were lost, a PING gets another CLOSE. */
        channel->peer_knows_of_close = true;
        channel->close_after = header.flags & FLAG_ORDERED ? header.sequence : channel->received;
    }
    if (channel->peer_knows_of_close && (int32_t)(channel->received - channel->close_after) >= 0)
        channel_end(channel, KVF_ERR_DISCONNECTED, "the peer has closed the connection");
}
