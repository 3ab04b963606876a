/* A channel's sending side: frames go to the engine, and its bursts to the wire. */
#include "backends/spray/transport.h"

#define BURSTS_PER_TURN 8
#define LINGER_NS SECOND
#define WIRE_FULL_RETRY_NS (50 * MICROSECOND)
#define BLOCKED_RETRY_NS (2 * MILLISECOND)

/* Returns whether it sent any, and sets the time at which there may be more. */
static bool send_bursts(struct spray_channel *channel)
{
    const struct spray_wire_ops *wire = channel->wire->ops;
    struct spray_burst *burst = &channel->port->burst;
    unsigned sent = 0;
    for (; sent < BURSTS_PER_TURN && !channel_has_ended(channel); sent++) {
        bool is_full = wire->prepare && !wire->prepare(channel);
        if (is_full || draining_blocks(channel)) {
            channel->due_ns = clock_ns() + (is_full ? WIRE_FULL_RETRY_NS : BLOCKED_RETRY_NS);
            return sent;
        }
        if (!spray_next_burst(channel->engine, clock_ns(), burst))
            break;
        wire->send(channel, burst);
    }
    channel->due_ns = sent == BURSTS_PER_TURN ? 0 : spray_deadline(channel->engine);
    return sent;
}

/* A peer that has forgotten the channel ignores the CLOSE, and answers a KEEPALIVE with its own. */
static void ask_peer_to_shut(struct spray_channel *channel)
{
    control_send_close(channel->port, control_next_rail(channel), channel->peer_id,
                       KVF_ERR_DISCONNECTED, "");
    control_send_keepalive(channel, true);
    control_send_keepalive(channel, false);
    channel->retry_ns = clock_ns() + backoff_ns(FIRST_RETRY_NS, MAX_RETRY_NS, channel->attempts++);
}

bool channel_progress(struct spray_channel *channel)
{
    bool is_draining = channel->state == CHANNEL_DRAINING;
    bool sent = false;
    channel->due_ns = NEVER;
    if (channel->state == CHANNEL_OPEN || channel->state == CHANNEL_LINGERING)
        sent = send_bursts(channel);
    if (channel->retry_ns != NEVER && channel->retry_ns <= clock_ns())
        (is_draining ? ask_peer_to_shut : handshake_attempt)(channel);
    channel->due_ns = min_u64(channel->due_ns, channel->retry_ns);

    if (!channel->conn) {
        bool waits = is_draining
                         ? !channel->peer_has_shut
                         : channel->state == CHANNEL_LINGERING && !spray_is_idle(channel->engine);
        channel->due_ns = min_u64(channel->due_ns, channel->linger_until_ns);
        if (!waits || clock_ns() >= channel->linger_until_ns)
            channel_free(channel);
    } else if (channel_has_ended(channel) ||
               (channel->due_ns == NEVER && !channel_awaits_peer(channel))) {
        list_remove(&channel->busy_node);
    }
    return sent;
}

/* A channel with RDMA writes never lingers, since the peer could go on writing through it. */
void spray_disconnect(void *state, bool abandon)
{
    struct spray_channel *channel = state;
    const struct wire_rma_ops *rma = channel_rma(channel);
    channel_report_metrics(channel);
    channel->conn = NULL;
    if (!abandon && channel->state == CHANNEL_OPEN && !rma) {
        channel->state = CHANNEL_LINGERING;
        channel->retry_ns = NEVER;
        channel->linger_until_ns = clock_ns() + LINGER_NS;
        channel_wake(channel);
        channel_progress(channel);
    } else if (rma && rma->has_pending(channel, KVF_WRITE) && !channel->peer_has_shut) {
        draining_begin(channel); /* first, since shutting ends the requests */
        channel_shut(channel);
        channel->state = CHANNEL_DRAINING;
        channel->attempts = 0;
        channel->retry_ns = 0;
        channel_wake(channel);
    } else {
        channel_free(channel);
    }
}

void *spray_frame_begin(void *state, size_t capacity, bool ordered)
{
    struct spray_channel *channel = state;
    channel->frame_is_ordered = ordered;
    return channel->state == CHANNEL_OPEN ? spray_message_begin(channel->engine, capacity) : NULL;
}

void spray_frame_send(void *state, size_t length)
{
    struct spray_channel *channel = state;
    spray_message_send(channel->engine, length, channel->frame_is_ordered, TAG_FRAME);
    channel_wake(channel);
    if (!channel->port->is_receiving)
        channel_progress(channel);
}
