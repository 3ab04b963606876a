/* Opening a connection. The initiator repeats CONNECT to each of the target's addresses, by ever
 * different paths, and each pair of addresses that gets an ACCEPT becomes a rail.
 *
 * CONNECT  to the port's token: u64 our id, u32 version, u32 which address this is, u32 the UDP
 * port to answer to, u64 origin, u64 serial, u64 the oldest serial that we still use, u32 wire, u32
 * paths, bytes controller; then what verbs needs ACCEPT   u64 our id, u32 that same address number,
 * u32 paths; then what verbs needs */
#include "backends/spray/carrier.h"

#include "backends/spray/verbs/verbs.h"

#include <stdio.h>
#include <stdlib.h>

#define FIRST_RETRY_NS (2 * MILLISECOND)
#define LONGEST_RETRY_NS (100 * MILLISECOND)
#define ATTEMPTS_FOR_MORE_RAILS 8

struct request {
    uint64_t id, origin, serial, oldest_serial;
    uint32_t version, candidate, reply_port, wire, paths;
    char controller[16];
    bool is_revised;
};

static uint64_t oldest_serial_to(const struct spray_port *port, uint64_t token)
{
    LIST_FOR_EACH (node, &port->channels) {
        const struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        if (!channel->inbound && !channel->is_remnant && channel->peer_token == token)
            return channel->serial;
    }
    return 0;
}

static void send_connect(struct spray_channel *channel, unsigned candidate)
{
    struct spray_port *port = channel->port;
    const struct rail *rail = &channel->candidates[candidate];
    const char *controller = port->backend->settings.controller->name;
    struct writer body = {0};
    write_u64(&body, channel->id);
    write_u32(&body, SPRAY_VERSION);
    write_u32(&body, candidate);
    write_u32(&body, address_port(&rail->local->address));
    write_u64(&body, port->origin);
    write_u64(&body, channel->serial);
    write_u64(&body, oldest_serial_to(port, channel->peer_token));
    write_u32(&body, channel->wire);
    write_u32(&body, channel->paths);
    write_bytes(&body, (struct kvf_bytes){controller, strlen(controller)});
    if (channel->verbs)
        verbs_describe(channel, &body);
    /* Only the listener hears of a refusal, and its one route may be dead. */
    const unsigned paths[] = {FROM_THE_LISTENER, channel->turn++ % channel->paths};
    for (size_t i = 0; !body.failed && i < COUNT_OF(paths); i++)
        udp_send(&port->udp, rail, paths[i],
                 (struct prefix){channel->peer_token, PACKET_CONNECT, PACKET_REVISED,
                                 (uint8_t)candidate},
                 body.data, body.length);
    free(body.data);
}

void handshake_attempt(struct spray_channel *channel, uint64_t now_ns)
{
    for (unsigned i = 0; i < channel->candidate_count; i++) {
        if (channel->unanswered & ~channel->refused & 1U << i)
            send_connect(channel, i);
    }
    uint64_t pause = min_u64(FIRST_RETRY_NS << min_u64(channel->attempts++, 16), LONGEST_RETRY_NS);
    bool goes_on = channel->state == CHANNEL_CONNECTING ||
                   (channel->unanswered && channel->attempts < ATTEMPTS_FOR_MORE_RAILS);
    channel->attempt_due_ns = goes_on ? now_ns + pause : NEVER;
}

static kvf_status find_candidates(struct spray_channel *channel, const struct port_card *card)
{
    struct spray_port *port = channel->port;
    struct address_pair pairs[MOST_ADDRESSES];
    size_t count = pair_addresses(card, &port->backend->interfaces, port->backend->network, pairs,
                                  COUNT_OF(pairs));
    for (size_t i = 0; i < count && channel->candidate_count < MOST_RAILS; i++) {
        struct rail rail = {udp_listener_for(&port->udp, &pairs[i].local),
                            .remote = pairs[i].remote};
        if (!udp_find_route(&port->udp, &rail))
            continue;
        channel->unanswered |= 1U << channel->candidate_count;
        channel->candidates[channel->candidate_count++] = rail;
        if (address_is_loopback(&rail.remote))
            break;
    }
    if (!channel->candidate_count)
        return KVF_FAIL(KVF_ERR_DISCONNECTED,
                        "none of the peer's addresses can be reached from ours; check the options "
                        "interfaces and ip_version of SPRAY on both");
    return KVF_OK;
}

static kvf_status prepare(struct spray_channel *channel, struct kvf_bytes address)
{
    const struct spray_backend *backend = channel->port->backend;
    struct reader reader = {.data = address.data, .left = address.length};
    uint32_t version = read_u32(&reader);
    uint32_t wire = read_u32(&reader);
    struct port_card card;
    if (!reader.failed && version != SPRAY_VERSION)
        return KVF_FAIL(KVF_ERR_MISMATCH, "%s SPRAY is too old: the peer has version %u, and we %u",
                        version < SPRAY_VERSION ? "the peer's" : "our", version, SPRAY_VERSION);
    if (reader.failed || wire > WIRE_UC ||
        !card_read((struct kvf_bytes){reader.data, reader.left}, &card))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's SPRAY address is malformed");
    channel->wire = (enum wire)min_u64(wire, backend->wire);
    if (channel->wire == WIRE_UDP && backend->cards && backend->settings.wire != WIRE_AUTO)
        return KVF_FAIL(
            KVF_ERR_MISMATCH,
            "option wire of SPRAY asks for queue pairs, and the peer uses no RDMA card");
    channel->peer_token = card.token;
    channel->serial = ++channel->port->last_serial;
    channel->paths = backend->settings.paths;
    return find_candidates(channel, &card);
}

kvf_status spray_connect(void *state, struct kvf_bytes address, kvf_link *link, void **channel_out)
{
    struct spray_channel *channel = channel_new(state, false);
    if (!channel)
        return KVF_ERR_NO_MEMORY;
    channel->link = link;
    channel->peer_instance = link_peer_instance(link);
    kvf_status status = prepare(channel, address);
    bool lacks_pairs = !status && channel->wire != WIRE_UDP && verbs_channel_open(channel);
    if (lacks_pairs && !trial_may_give_up(channel))
        status = KVF_ERR_BACKEND;
    if (status) {
        channel_free(channel);
        return status;
    }
    *channel_out = channel;
    if (lacks_pairs)
        trial_give_up(channel, kvf_last_error());
    else
        handshake_attempt(channel, clock_ns());
    channel_wake(channel);
    return KVF_OK;
}

/* Under a new id, so that the target takes it for a new connection. */
void handshake_restart_on_udp(struct spray_channel *channel)
{
    struct spray_port *port = channel->port;
    uint64_t new_id = 0;
    kvf_status status = id_table_add(&port->ids, channel, &new_id);
    if (status) {
        channel_end(channel, status, false, "%s", kvf_last_error());
        return;
    }
    id_table_remove(&port->ids, channel->id);
    verbs_channel_close(channel);
    spray_close(channel->connection);
    channel->connection = NULL;
    channel->id = new_id;
    channel->peer_id = 0;
    channel->wire = WIRE_UDP;
    channel->state = CHANNEL_CONNECTING;
    channel->rail_count = channel->attempts = 0;
    channel->unanswered = (1U << channel->candidate_count) - 1;
    handshake_attempt(channel, clock_ns());
    channel_wake(channel);
}

enum drop_reason handshake_take_accept(struct spray_channel *channel, unsigned flags,
                                       struct reader *body)
{
    uint64_t peer_id = read_u64(body);
    uint32_t candidate = read_u32(body);
    uint32_t paths = read_u32(body);
    if (body->failed || candidate >= channel->candidate_count || !paths || paths > channel->paths)
        return DROP_DAMAGED;
    if (channel->state != CHANNEL_CONNECTING && peer_id != channel->peer_id)
        return DROP_STALE;
    channel->unanswered &= ~(1U << candidate);
    channel_add_rail(channel, &channel->candidates[candidate]);
    if (channel->state != CHANNEL_CONNECTING)
        return DROP_NONE;

    channel->peer_id = peer_id;
    channel->peer_is_revised = flags & PACKET_REVISED;
    channel->paths = paths;
    kvf_status status = channel_start(channel, channel->port->backend->settings.controller);
    if (!status && channel->verbs)
        status = verbs_connect(channel, body);
    if (status == KVF_ERR_BACKEND && trial_may_give_up(channel))
        trial_give_up(channel, kvf_last_error());
    else if (status)
        channel_end(channel, status, true, "%s", kvf_last_error());
    else
        trial_begin(channel);
    return DROP_NONE;
}

static bool read_request(struct reader *body, struct request *request)
{
    *request = (struct request){.id = read_u64(body)};
    request->version = read_u32(body);
    request->candidate = read_u32(body);
    request->reply_port = read_u32(body);
    request->origin = read_u64(body);
    request->serial = read_u64(body);
    request->oldest_serial = read_u64(body);
    request->wire = read_u32(body);
    request->paths = read_u32(body);
    struct kvf_bytes name = read_bytes(body);
    if (body->failed || name.length >= sizeof request->controller)
        return false;
    memcpy(request->controller, name.data, name.length);
    return request->version == SPRAY_VERSION && request->reply_port <= UINT16_MAX &&
           request->paths && request->paths <= SPRAY_MOST_PATHS;
}

/* Also shuts those that the initiator has given up, before a new one can carry later writes. */
static struct spray_channel *find_accepted(struct spray_port *port, const struct request *request)
{
    struct spray_channel *found = NULL;
    LIST_FOR_EACH (node, &port->channels) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        if (!channel->inbound || channel->origin != request->origin)
            continue;
        if (channel->peer_id == request->id) {
            found = channel;
        } else if (channel->serial < request->oldest_serial && channel->verbs) {
            channel_end(channel, KVF_ERR_DISCONNECTED, false, "the peer has connected anew");
            verbs_channel_close(channel);
        }
    }
    return found;
}

static kvf_status open_accepted(struct spray_channel *channel, const struct request *request,
                                struct reader *body)
{
    const struct spray_backend *backend = channel->port->backend;
    const struct spray_controller *controller = spray_controller_named(request->controller);
    if (!controller || request->wire > backend->wire)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the target has no such controller or wire");
    if (request->wire == WIRE_UDP && backend->cards && backend->settings.wire != WIRE_AUTO)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the target's option wire of SPRAY asks for queue pairs, "
                                          "and the initiator has no RDMA card that reaches it");
    channel->peer_id = request->id;
    channel->peer_is_revised = request->is_revised;
    channel->origin = request->origin;
    channel->serial = request->serial;
    channel->wire = request->wire;
    channel->paths = (unsigned)min_u64(request->paths, backend->settings.paths);
    kvf_status status = channel_start(channel, controller);
    if (!status && channel->wire != WIRE_UDP)
        status = verbs_channel_open(channel);
    if (!status && channel->verbs)
        status = verbs_connect(channel, body);
    return status ? status : kvf_port_accept(channel->port->host, channel, &channel->link);
}

static struct spray_channel *accept_channel(struct spray_port *port, const struct request *request,
                                            const struct rail *rail, struct reader *body)
{
    struct spray_channel *channel = channel_new(port, true);
    if (channel)
        channel_add_rail(channel, rail);
    kvf_status status = channel ? open_accepted(channel, request, body) : KVF_ERR_NO_MEMORY;
    if (!status) {
        channel_announce(channel);
        return channel;
    }
    send_close(port, rail, request->id, status, kvf_last_error());
    if (channel)
        channel_free(channel);
    return NULL;
}

enum drop_reason handshake_take_connect(struct spray_port *port, unsigned flags,
                                        const struct arrival *arrival)
{
    struct reader body = {.data = arrival->packet + PREFIX_BYTES,
                          .left = arrival->length - PREFIX_BYTES};
    struct request request;
    if (!read_request(&body, &request))
        return DROP_DAMAGED;
    request.is_revised = flags & PACKET_REVISED;
    struct rail rail = *arrival->from;
    address_set_port(&rail.remote, (uint16_t)request.reply_port);
    udp_find_route(&port->udp, &rail);

    struct spray_channel *channel = find_accepted(port, &request);
    if (channel && channel->state != CHANNEL_OPEN)
        return DROP_STALE;
    if (!channel)
        channel = accept_channel(port, &request, &rail, &body);
    if (!channel)
        return DROP_NONE;
    channel_add_rail(channel, &rail);

    struct writer answer = {0};
    write_u64(&answer, channel->id);
    write_u32(&answer, request.candidate);
    write_u32(&answer, channel->paths);
    if (channel->verbs)
        verbs_describe(channel, &answer);
    if (!answer.failed)
        udp_send(
            &port->udp, &rail, channel->turn++ % channel->paths,
            (struct prefix){.id = channel->peer_id, .kind = PACKET_ACCEPT, .flags = PACKET_REVISED},
            answer.data, answer.length);
    free(answer.data);
    return DROP_NONE;
}
