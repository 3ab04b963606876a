/* Finds out that a peer has gone, which datagrams do not tell by themselves. A KEEPALIVE to a dead
 * process brings an ICMP error, and one to a port that has forgotten the channel brings a CLOSE. */
#include "backends/spray/transport.h"

#include <stdio.h>

#define KEEPALIVE_NS (4 * SECOND)
#define IDLE_TIMEOUT_NS (600 * SECOND)

static void on_peer_shut(struct spray_channel *channel)
{
    channel->peer_has_shut = true;
    if (channel->state == CHANNEL_DRAINING)
        channel_wake(channel);
}

enum kvf_drop_reason liveness_on_close(struct spray_channel *channel, struct reader *body)
{
    uint32_t code = read_u32(body);
    if (body->failed)
        return KVF_DROP_DAMAGED;
    char reason[MAX_REASON_BYTES + 40];
    snprintf(reason, sizeof reason, "the peer closed the connection%s%.*s", body->left ? ": " : "",
             (int)min_u64(body->left, MAX_REASON_BYTES), (const char *)body->data);
    if (code == -KVF_ERR_BACKEND && channel->state == CHANNEL_CONNECTING &&
        channel_may_fall_back(channel)) {
        handshake_fall_back(channel, reason);
        return KVF_DROP_NONE;
    }
    on_peer_shut(channel);
    bool keeps_code = code == -KVF_ERR_MISMATCH || code == -KVF_ERR_LIMIT;
    if (!channel_has_ended(channel))
        channel_end(channel, keeps_code ? -(int)code : KVF_ERR_DISCONNECTED, reason);
    return KVF_DROP_NONE;
}

/* Returns true once every address has refused the channel. */
static bool note_refusal(struct spray_channel *channel, unsigned candidate)
{
    channel->refused |= 1U << candidate;
    return channel->state == CHANNEL_CONNECTING &&
           channel->refused == (1U << channel->candidate_count) - 1;
}

enum kvf_drop_reason liveness_on_refuse(struct spray_channel *channel, unsigned candidate)
{
    if (candidate >= channel->candidate_count)
        return KVF_DROP_DAMAGED;
    if (note_refusal(channel, candidate))
        channel_end(channel, KVF_ERR_DISCONNECTED,
                    "another agent listens at the peer's port, as after a restart");
    return KVF_DROP_NONE;
}

/* The ICMP error quotes our packet, whose id no third party knows. */
void liveness_on_unreachable(struct spray_port *port, const uint8_t *packet, size_t length)
{
    struct prefix prefix;
    if (!prefix_load(packet, length, &prefix) || length < PREFIX_BYTES + 8)
        return;
    struct spray_channel *channel = id_table_find(&port->ids, load_u64(packet + PREFIX_BYTES));
    if (channel && prefix.kind == PACKET_KEEPALIVE)
        on_peer_shut(channel);
    if (!channel || channel_has_ended(channel))
        return;
    const struct rail *rail = channel->rails;
    if (prefix.kind == PACKET_CONNECT && prefix.path < channel->candidate_count) {
        if (!note_refusal(channel, prefix.path))
            return;
        rail = channel->candidates;
    }
    char address[ADDRESS_TEXT_BYTES];
    char reason[ADDRESS_TEXT_BYTES + 32];
    snprintf(reason, sizeof reason, "nothing listens at %s any more",
             address_text(&rail->remote, address));
    channel_end(channel, KVF_ERR_DISCONNECTED, reason);
}

bool channel_awaits_peer(const struct spray_channel *channel)
{
    const struct wire_rma_ops *rma = channel_rma(channel);
    return !spray_is_idle(channel->engine) || link_info(channel->conn).is_waiting ||
           (rma && (rma->has_pending(channel, KVF_READ) || rma->has_pending(channel, KVF_WRITE)));
}

/* While we wait for a peer, the interval between keepalives grows with its silence. */
void liveness_tick(struct spray_channel *channel, uint64_t now_ns)
{
    uint64_t silence = now_ns - min_u64(now_ns, channel->heard_ns);
    uint64_t interval = KEEPALIVE_NS;
    if (channel_awaits_peer(channel) && silence >= TICK_NS / 2)
        interval = min_u64(silence / 8, SECOND);
    if (now_ns < channel->keepalive_ns + interval)
        return;
    /* Time alone proves nothing, since it may be this process that was not running. */
    channel->unanswered_keepalives =
        channel->heard_ns < channel->keepalive_ns ? channel->unanswered_keepalives + 1 : 0;
    if (channel->inbound && silence > IDLE_TIMEOUT_NS &&
        channel->unanswered_keepalives > IDLE_TIMEOUT_NS / KEEPALIVE_NS / 2) {
        channel_fail(channel, KVF_ERR_DISCONNECTED, "it has been silent for ten minutes");
        return;
    }
    channel->keepalive_ns = now_ns;
    control_send_keepalive(channel, true);
    if (interval == KEEPALIVE_NS)
        control_send_keepalive(channel, false);
}
