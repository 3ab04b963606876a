/* Sends and receives on the libfabric wire.
 *
 * Nothing wakes a worker when a datagram arrives, so it polls, ever more rarely as the silence
 * grows. A sender that has been silent wakes it by UDP, and so an idle worker can sleep. */
#include "backends/spray/wire/libfabric/dgram.h"

#define COMPLETIONS_PER_TURN 64 /* for each endpoint */
#define WAKE_AFTER_NS MILLISECOND

static void warn_once(struct dgram_endpoint *endpoint, const char *action, const char *reason)
{
    kvf_log(endpoint->has_warned ? KVF_LOG_DEBUG : KVF_LOG_WARN, "SPRAY cannot %s on %s: %s",
            action, libfabric_nic_name(endpoint->nic->info), reason);
    endpoint->has_warned = true;
}

static void free_send(struct dgram_port *dgram, struct dgram_endpoint *endpoint,
                      struct dgram_slot *slot)
{
    dgram_peer_release(dgram, slot->peer);
    slot->peer = NULL;
    slot->next = endpoint->free_sends;
    endpoint->free_sends = slot;
    endpoint->free_send_count++;
}

/* One endpoint is enough, since a NIC that has hung must not stop the others. */
bool dgram_has_room(struct spray_channel *channel)
{
    const struct dgram_port *dgram = channel->port->wire_state;
    for (unsigned i = 0; i < dgram->endpoint_count; i++) {
        if (dgram->endpoints[i].free_send_count >= SPRAY_BURST_PACKETS)
            return true;
    }
    return false;
}

static void wake_peer(struct spray_channel *channel)
{
    struct spray_port *port = channel->port;
    port->control->send(port, &channel->rails[channel->turn++ % channel->rail_count], false,
                        (struct prefix){.id = channel->peer_id, .kind = PACKET_WAKE},
                        (struct kvf_bytes){"", 0});
}

void dgram_send(struct spray_channel *channel, const struct spray_burst *burst)
{
    struct dgram_port *dgram = channel->port->wire_state;
    struct dgram_channel *state = channel->wire_state;
    struct dgram_path path = dgram_path_of(channel, burst->path);
    struct dgram_endpoint *endpoint = &dgram->endpoints[path.ours];
    struct dgram_peer *peer = state->peers[path.theirs];
    if (peer->in_av[path.ours] == FI_ADDR_NOTAVAIL)
        return;
    for (size_t i = 0; i < burst->count && endpoint->free_sends; i++) {
        const struct spray_packet *packet = &burst->packets[i];
        struct dgram_slot *slot = endpoint->free_sends;
        endpoint->free_sends = slot->next;
        endpoint->free_send_count--;
        slot->peer = peer;
        peer->references++;
        size_t length = packet->header_length + packet->length;
        assert(length <= dgram->packet_bytes);
        uint8_t *start = slot->buffer + dgram->prefix_bytes;
        memcpy(start, packet->header, packet->header_length);
        if (packet->length)
            memcpy(start + packet->header_length, packet->payload, packet->length);
        ssize_t error = fi_send(endpoint->ep, slot->buffer, dgram->prefix_bytes + length,
                                fi_mr_desc(endpoint->mr), peer->in_av[path.ours], &slot->context);
        if (error)
            free_send(dgram, endpoint, slot);
        if (error && error != -FI_EAGAIN)
            warn_once(endpoint, "send", libfabric.strerror((int)-error));
    }
    dgram->active_ns = clock_ns();
    if (dgram->active_ns - state->sent_ns >= WAKE_AFTER_NS)
        wake_peer(channel);
    state->sent_ns = dgram->active_ns;
}

/* Returns libfabric's error. What could not be posted waits for the next call. */
int dgram_post_receives(const struct dgram_port *dgram, struct dgram_endpoint *endpoint)
{
    for (struct dgram_slot *slot; (slot = endpoint->free_receives);) {
        ssize_t error =
            fi_recv(endpoint->ep, slot->buffer, dgram->prefix_bytes + dgram->packet_bytes,
                    fi_mr_desc(endpoint->mr), FI_ADDR_UNSPEC, &slot->context);
        if (error)
            return (int)error;
        endpoint->free_receives = slot->next;
    }
    return 0;
}

/* `length` is 0 after an error. Returns whether it brought a packet. */
static bool complete(struct spray_port *port, struct dgram_endpoint *endpoint, void *context,
                     size_t length, uint64_t now_ns)
{
    struct dgram_port *dgram = port->wire_state;
    struct dgram_slot *slot = CONTAINER_OF(context, struct dgram_slot, context);
    if (slot->peer) {
        free_send(dgram, endpoint, slot);
        return false;
    }
    bool is_whole =
        length > dgram->prefix_bytes && length <= dgram->prefix_bytes + dgram->packet_bytes;
    if (is_whole)
        port->events->receive(port, &(struct arrival){.packet = slot->buffer + dgram->prefix_bytes,
                                                      .length = length - dgram->prefix_bytes,
                                                      .at_ns = now_ns,
                                                      .now_ns = now_ns});
    else
        port_count_drop(port, KVF_DROP_DAMAGED);
    slot->next = endpoint->free_receives;
    endpoint->free_receives = slot;
    return is_whole;
}

static bool read_error(struct spray_port *port, struct dgram_endpoint *endpoint)
{
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_readerr(endpoint->cq, &entry, 0) <= 0)
        return false;
    char text[128];
    const char *reason =
        fi_cq_strerror(endpoint->cq, entry.prov_errno, entry.err_data, text, sizeof text);
    warn_once(endpoint, entry.flags & FI_RECV ? "receive" : "send",
              reason ? reason : libfabric.strerror(entry.err));
    if (entry.op_context)
        complete(port, endpoint, entry.op_context, 0, 0);
    return true;
}

static bool poll_endpoint(struct spray_port *port, struct dgram_endpoint *endpoint)
{
    struct fi_cq_msg_entry entries[COMPLETIONS_PER_TURN];
    bool received = false;
    for (ssize_t left = COMPLETIONS_PER_TURN; left > 0;) {
        ssize_t count = fi_cq_read(endpoint->cq, entries, (size_t)left);
        if (count <= 0 && (count != -FI_EAVAIL || !read_error(port, endpoint)))
            break;
        uint64_t now_ns = clock_ns();
        for (ssize_t i = 0; i < count; i++)
            received |= complete(port, endpoint, entries[i].op_context, entries[i].len, now_ns);
        left -= count > 0 ? count : 1;
    }
    int error = dgram_post_receives(port->wire_state, endpoint);
    if (error && error != -FI_EAGAIN && !endpoint->has_warned)
        warn_once(endpoint, "receive", libfabric.strerror(-error));
    return received;
}

bool dgram_poll(struct spray_port *port, uint64_t now_ns)
{
    struct dgram_port *dgram = port->wire_state;
    bool received = false;
    for (unsigned i = 0; i < dgram->endpoint_count; i++)
        received |= poll_endpoint(port, &dgram->endpoints[i]);
    if (received) {
        dgram->active_ns = now_ns;
        port->events->receive(port, NULL);
    }
    return received;
}

/* After a tick's silence it stops. If a WAKE is then lost, the sender's next probe brings one. */
bool dgram_arm(struct spray_port *port)
{
    if (clock_ns() - ((const struct dgram_port *)port->wire_state)->active_ns <= TICK_NS)
        kvf_port_limit_sleep(port->host);
    return true;
}

enum kvf_drop_reason dgram_on_control(struct spray_channel *channel, uint8_t kind,
                                      struct reader *body)
{
    (void)body;
    if (kind != PACKET_WAKE)
        return KVF_DROP_DAMAGED;
    ((struct dgram_port *)channel->port->wire_state)->active_ns = clock_ns();
    return KVF_DROP_NONE;
}
