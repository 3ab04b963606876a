/* Opens a channel. The initiator repeats CONNECT to each of the target's addresses, and each pair
 * of addresses that gets an ACCEPT becomes a rail. docs/spray.md has the layouts. */
#include "backends/spray/transport.h"

#include <stdio.h>
#include <stdlib.h>

#define ATTEMPTS_FOR_MORE_RAILS 8
#define NAME_BYTES 32

struct connect_packet {
    uint64_t id, initiator_id, serial, oldest_serial;
    uint32_t candidate, reply_port, paths;
    const struct spray_wire *wire; /* NULL if we know no such name, as is the controller */
    const struct spray_controller *controller;
};

static const char *read_name(struct reader *reader, char name[NAME_BYTES])
{
    struct kvf_bytes bytes = read_bytes(reader);
    snprintf(name, NAME_BYTES, "%.*s", (int)bytes.length, bytes.length ? (char *)bytes.data : "");
    return name;
}

/* Returns the best wire that we share with a peer whose best is `theirs`, which may be NULL. */
static const struct spray_wire *common_wire(const struct spray_backend *backend,
                                            const struct spray_wire *theirs)
{
    if (backend->wire->ops->speaks_udp)
        return backend->wire;
    if (!theirs || theirs->ops != backend->wire->ops)
        return backend->udp;
    return theirs > backend->wire ? theirs : backend->wire;
}

/* Whether the option `wire` names another wire than UDP, and the channel would use UDP. */
static bool is_on_forbidden_udp(const struct spray_channel *channel)
{
    const struct spray_backend *backend = channel->port->backend;
    return channel->wire == backend->udp && backend->wire != backend->udp && backend->settings.wire;
}

static kvf_status open_wire(struct spray_channel *channel)
{
    const struct spray_wire_ops *wire = channel->wire->ops;
    kvf_status status = wire->channel_open ? wire->channel_open(channel, &channel->offer) : KVF_OK;
    return channel->offer.failed ? FAIL_NO_MEMORY("a connection") : status;
}

static kvf_status start(struct spray_channel *channel, const struct spray_controller *controller,
                        struct reader *offer)
{
    kvf_status status = channel_start(channel, controller);
    return status || !channel->wire_state ? status : channel->wire->ops->connect(channel, offer);
}

/* ---- The initiator ---- */

static uint64_t oldest_serial_to(const struct spray_port *port, uint64_t token)
{
    LIST_FOR_EACH (node, &port->channels) {
        const struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        if (!channel->inbound && channel->state != CHANNEL_DRAINING && channel->peer_token == token)
            return channel->serial;
    }
    return 0;
}

static void send_connect(struct spray_channel *channel, unsigned candidate)
{
    struct spray_port *port = channel->port;
    const struct rail *rail = &channel->candidates[candidate];
    struct writer body = {0};
    write_u64(&body, channel->id);
    write_u32(&body, SPRAY_VERSION);
    write_u32(&body, candidate);
    write_u32(&body, rail->local_port);
    write_u64(&body, port->initiator_id);
    write_u64(&body, channel->serial);
    write_u64(&body, oldest_serial_to(port, channel->peer_token));
    write_u32(&body, channel->paths);
    write_name(&body, wire_to_peers(port->backend, channel->wire)->name);
    write_name(&body, port->backend->settings.controller->name);
    write_raw(&body, channel->offer.data, channel->offer.length);
    /* It goes twice: only the listener hears of ICMP errors, and its one route may be dead. */
    const struct prefix prefix = {channel->peer_token, PACKET_CONNECT, 0, (uint8_t)candidate};
    for (int copy = 0; !body.failed && copy < 2; copy++)
        port->control->send(port, rail, copy == 0, prefix,
                            (struct kvf_bytes){body.data, body.length});
    free(body.data);
}

void handshake_attempt(struct spray_channel *channel)
{
    for (unsigned i = 0; i < channel->candidate_count; i++) {
        if (channel->unanswered & ~channel->refused & 1U << i)
            send_connect(channel, i);
    }
    uint64_t backoff = backoff_ns(FIRST_RETRY_NS, MAX_RETRY_NS, channel->attempts++);
    bool goes_on = channel->state == CHANNEL_CONNECTING ||
                   (channel->unanswered && channel->attempts < ATTEMPTS_FOR_MORE_RAILS);
    channel->retry_ns = goes_on ? clock_ns() + backoff : NEVER;
}

static void begin_connecting(struct spray_channel *channel)
{
    channel->state = CHANNEL_CONNECTING;
    channel->rail_count = channel->attempts = 0;
    channel->unanswered = (1U << channel->candidate_count) - 1;
    handshake_attempt(channel);
    channel_wake(channel);
}

/* The channel gets a new id, so that the target takes it for a new connection. */
void handshake_fall_back(struct spray_channel *channel, const char *reason)
{
    struct spray_backend *backend = channel->port->backend;
    kvf_log(atomic_exchange(&backend->warned_of_udp, true) ? KVF_LOG_INFO : KVF_LOG_WARN,
            "SPRAY reaches peer '%s' over UDP, though both hosts have %ss: %s. Check the options "
            "devices and gid_index on both, or set wire=udp to accept this",
            link_info(channel->conn).peer_name, channel->wire->ops->hardware, reason);
    channel_shut(channel);
    uint64_t old_id = channel->id;
    kvf_status status = channel_assign_id(channel);
    if (status) {
        channel_end(channel, status, kvf_last_error());
        return;
    }
    id_table_remove(&channel->port->ids, old_id);
    channel->peer_id = 0;
    channel->wire = backend->udp;
    channel->validation = (struct validation){.has_failed = true};
    begin_connecting(channel);
}

static kvf_status find_candidates(struct spray_channel *channel,
                                  const struct address_record *record)
{
    struct spray_port *port = channel->port;
    struct address_pair pairs[MAX_ADDRESSES];
    size_t count = pair_addresses(record, &port->backend->interfaces, port->backend->network, pairs,
                                  COUNT_OF(pairs));
    for (size_t i = 0; i < count && channel->candidate_count < MAX_RAILS; i++) {
        struct rail rail = {.remote = pairs[i].remote};
        if (!port->control->route(port, &pairs[i].local, &rail))
            continue;
        channel->candidates[channel->candidate_count++] = rail;
        if (address_is_loopback(&rail.remote))
            break;
    }
    char text[ERROR_TEXT_BYTES / 2];
    if (!channel->candidate_count)
        return KVF_FAIL(KVF_ERR_DISCONNECTED,
                        "none of the peer's addresses can be reached from ours; check the options "
                        "interfaces and ip_version of SPRAY on both. Its addresses are %s",
                        address_record_text(record, text, sizeof text));
    struct address_record tried = {.count = channel->candidate_count};
    for (size_t i = 0; i < tried.count; i++)
        tried.addresses[i] = channel->candidates[i].remote;
    kvf_link_set_tried(channel->conn, "UDP to %s, for an answer at our UDP port %u",
                       address_record_text(&tried, text, sizeof text),
                       channel->candidates[0].local_port);
    return KVF_OK;
}

static kvf_status read_address(struct spray_channel *channel, struct kvf_bytes address)
{
    const struct spray_backend *backend = channel->port->backend;
    struct reader reader = {.data = address.data, .left = address.length};
    uint32_t version = read_u32(&reader);
    if (!reader.failed && version != SPRAY_VERSION)
        return KVF_FAIL(KVF_ERR_MISMATCH, "%s SPRAY is too old: the peer has version %u, and we %u",
                        version < SPRAY_VERSION ? "the peer's" : "our", version, SPRAY_VERSION);
    char name[NAME_BYTES];
    channel->wire = common_wire(backend, wire_named(read_name(&reader, name)));
    struct address_record record;
    if (reader.failed ||
        !address_record_read((struct kvf_bytes){reader.data, reader.left}, &record))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's SPRAY address is malformed");
    if (is_on_forbidden_udp(channel))
        return KVF_FAIL(KVF_ERR_MISMATCH, "option wire of SPRAY is %s, and the peer uses no %s",
                        backend->settings.wire->name, backend->wire->ops->hardware);
    channel->peer_token = record.token;
    return find_candidates(channel, &record);
}

kvf_status spray_connect(void *state, struct kvf_bytes address, kvf_link *conn, void **channel_out)
{
    struct spray_channel *channel = channel_new(state, false);
    if (!channel)
        return KVF_ERR_NO_MEMORY;
    channel->conn = conn;
    channel->peer_instance = link_info(conn).peer_instance;
    channel->serial = ++channel->port->last_serial;
    channel->paths = channel->port->backend->settings.paths;
    kvf_status status = read_address(channel, address);
    bool wire_failed = !status && open_wire(channel) != KVF_OK;
    if (status || (wire_failed && !channel_may_fall_back(channel))) {
        channel_free(channel);
        return status ? status : KVF_ERR_BACKEND;
    }
    *channel_out = channel;
    if (wire_failed)
        handshake_fall_back(channel, kvf_last_error());
    else
        begin_connecting(channel);
    return KVF_OK;
}

enum kvf_drop_reason handshake_on_accept(struct spray_channel *channel, struct reader *body)
{
    uint64_t peer_id = read_u64(body);
    uint32_t candidate = read_u32(body);
    uint32_t paths = read_u32(body);
    if (body->failed || candidate >= channel->candidate_count || !paths || paths > channel->paths)
        return KVF_DROP_DAMAGED;
    if (channel->state != CHANNEL_CONNECTING && peer_id != channel->peer_id)
        return KVF_DROP_STALE;
    channel->unanswered &= ~(1U << candidate);
    channel_add_rail(channel, &channel->candidates[candidate]);
    if (channel->state != CHANNEL_CONNECTING)
        return KVF_DROP_NONE;

    channel->peer_id = peer_id;
    channel->paths = paths;
    kvf_status status = start(channel, channel->port->backend->settings.controller, body);
    if (status == KVF_ERR_BACKEND && channel_may_fall_back(channel))
        handshake_fall_back(channel, kvf_last_error());
    else if (status)
        channel_fail(channel, status, kvf_last_error());
    else if (channel_may_fall_back(channel))
        validation_begin(channel);
    else
        channel_ready(channel);
    return KVF_DROP_NONE;
}

/* ---- The target ---- */

static bool read_connect(struct reader *body, struct connect_packet *packet)
{
    packet->id = read_u64(body);
    uint32_t version = read_u32(body);
    packet->candidate = read_u32(body);
    packet->reply_port = read_u32(body);
    packet->initiator_id = read_u64(body);
    packet->serial = read_u64(body);
    packet->oldest_serial = read_u64(body);
    packet->paths = read_u32(body);
    char name[NAME_BYTES];
    packet->wire = wire_named(read_name(body, name));
    packet->controller = spray_controller_named(read_name(body, name));
    return !body->failed && version == SPRAY_VERSION && packet->reply_port <= UINT16_MAX &&
           packet->paths && packet->paths <= SPRAY_MAX_PATHS;
}

/* Returns the channel that an earlier copy of the CONNECT opened, or NULL. Also shuts those that
 * the initiator has abandoned, so that their late RDMA writes cannot land on the new channel's. */
static struct spray_channel *find_accepted(struct spray_port *port,
                                           const struct connect_packet *packet)
{
    struct spray_channel *found = NULL;
    LIST_FOR_EACH (node, &port->channels) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        if (!channel->inbound || channel->initiator_id != packet->initiator_id)
            continue;
        if (channel->peer_id == packet->id) {
            found = channel;
        } else if (channel->serial < packet->oldest_serial && channel_rma(channel)) {
            channel_report_metrics(channel);
            channel_end(channel, KVF_ERR_DISCONNECTED, "the peer has connected anew");
            channel_shut(channel);
        }
    }
    return found;
}

static kvf_status open_accepted(struct spray_channel *channel, const struct connect_packet *packet,
                                const struct rail *rail, struct reader *offer)
{
    const struct spray_backend *backend = channel->port->backend;
    channel->wire = common_wire(backend, packet->wire);
    if (!packet->controller || wire_to_peers(backend, channel->wire) != packet->wire)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the target has no such controller or wire");
    if (is_on_forbidden_udp(channel))
        return KVF_FAIL(KVF_ERR_MISMATCH,
                        "the target's option wire of SPRAY is %s, and the initiator has no %s that "
                        "reaches it",
                        backend->settings.wire->name, backend->wire->ops->hardware);
    channel->peer_id = packet->id;
    channel->initiator_id = packet->initiator_id;
    channel->serial = packet->serial;
    channel->paths = (unsigned)min_u64(packet->paths, backend->settings.paths);
    channel_add_rail(channel, rail);
    kvf_status status = open_wire(channel);
    if (!status)
        status = start(channel, packet->controller, offer);
    return status ? status : kvf_port_accept(channel->port->host, channel, &channel->conn);
}

static struct spray_channel *accept_channel(struct spray_port *port,
                                            const struct connect_packet *packet,
                                            const struct rail *rail, struct reader *offer)
{
    struct spray_channel *channel = channel_new(port, true);
    kvf_status status = channel ? open_accepted(channel, packet, rail, offer) : KVF_ERR_NO_MEMORY;
    if (!status) {
        channel_ready(channel);
        return channel;
    }
    control_send_close(port, rail, packet->id, status, kvf_last_error());
    if (channel) {
        channel->peer_id = 0; /* so that no second CLOSE, without the reason, overtakes that one */
        channel_free(channel);
    }
    return NULL;
}

enum kvf_drop_reason handshake_on_connect(struct spray_port *port, uint64_t token,
                                          const struct rail *from, struct reader *body)
{
    struct connect_packet packet;
    if (!read_connect(body, &packet))
        return token == port->token ? KVF_DROP_DAMAGED : KVF_DROP_STRAY;
    struct rail rail = *from;
    address_set_port(&rail.remote, (uint16_t)packet.reply_port);
    if (token != port->token) {
        /* A restarted agent has its predecessor's port number, so no ICMP error would tell. The
         * answer is shorter than the CONNECT, and so of no use for flooding a third party. */
        const struct prefix refusal = {packet.id, PACKET_REFUSE, 0, (uint8_t)packet.candidate};
        port->control->send(port, &rail, false, refusal, (struct kvf_bytes){"", 0});
        return KVF_DROP_STRAY;
    }
    port->control->route(port, NULL, &rail);

    struct spray_channel *channel = find_accepted(port, &packet);
    if (channel && channel->state != CHANNEL_OPEN)
        return KVF_DROP_STALE;
    if (!channel)
        channel = accept_channel(port, &packet, &rail, body);
    if (!channel)
        return KVF_DROP_NONE;
    channel_add_rail(channel, &rail);

    struct writer answer = {0};
    write_u64(&answer, channel->id);
    write_u32(&answer, packet.candidate);
    write_u32(&answer, channel->paths);
    write_raw(&answer, channel->offer.data, channel->offer.length);
    if (!answer.failed)
        port->control->send(port, &rail, false,
                            (struct prefix){.id = channel->peer_id, .kind = PACKET_ACCEPT},
                            (struct kvf_bytes){answer.data, answer.length});
    free(answer.data);
    return KVF_DROP_NONE;
}
