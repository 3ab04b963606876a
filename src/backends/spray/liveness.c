/* Finding out that a peer has gone, which datagrams do not tell by themselves.
 *
 * KNOCK  u64 our id, u32 the UDP port to answer to, and padding. A dead process's host refuses it;
 *        a port that has forgotten the connection answers with CLOSE.
 * CLOSE  u32 minus the status; then the reason, which may be empty. Its sender's queue pairs take
 *        no more writes. */
#include "backends/spray/carrier.h"

#include "backends/spray/verbs/verbs.h"

#include <stdio.h>

#define KNOCK_BYTES 16
#define LONGEST_REASON 200
#define KEEPALIVE_NS (4 * SECOND)
#define ABANDONED_NS (600 * SECOND)
#define CLOSE_COPIES 3

static const struct rail *next_rail(struct spray_channel *channel)
{
    return &channel->rails[channel->turn++ % channel->rail_count];
}

static unsigned path_of_turn(const struct spray_channel *channel)
{
    return (unsigned)(mix_u64(channel->turn) % channel->paths);
}

void channel_signal(struct spray_channel *channel, uint8_t kind, const void *body, size_t length)
{
    const struct rail *rail = next_rail(channel);
    udp_send(&channel->port->udp, rail, path_of_turn(channel),
             (struct prefix){.id = channel->peer_id, .kind = kind}, body, length);
}

static size_t write_close(uint8_t *body, kvf_status status, const char *reason)
{
    size_t length = strnlen(reason, LONGEST_REASON);
    store_u32(body, (uint32_t)-status);
    memcpy(body + 4, reason, length);
    return 4 + length;
}

void send_close(struct spray_port *port, const struct rail *rail, uint64_t id, kvf_status status,
                const char *reason)
{
    uint8_t body[4 + LONGEST_REASON];
    udp_send(&port->udp, rail, (unsigned)(clock_ns() % port->udp.path_count),
             (struct prefix){.id = id, .kind = PACKET_CLOSE}, body,
             write_close(body, status, reason));
}

void channel_send_close(struct spray_channel *channel, kvf_status status, const char *reason)
{
    uint8_t body[4 + LONGEST_REASON];
    if (!channel->peer_id || channel->state == CHANNEL_ENDED)
        return;
    verbs_halt(channel);
    for (int i = 0; i < CLOSE_COPIES; i++)
        channel_signal(channel, PACKET_CLOSE, body, write_close(body, status, reason));
}

/* A path's socket drops whatever comes, so the answer must go to the listener. */
static void send_knock(struct spray_channel *channel, unsigned path)
{
    const struct rail *rail = next_rail(channel);
    uint8_t body[KNOCK_BYTES] = {0};
    store_u64(body, channel->id);
    store_u32(body + 8, address_port(&rail->local->address));
    udp_send(&channel->port->udp, rail, path,
             (struct prefix){.id = channel->peer_id, .kind = PACKET_KNOCK}, body, sizeof body);
}

static void knock(struct spray_channel *channel, bool by_a_path_too)
{
    send_knock(channel, FROM_THE_LISTENER);
    if (by_a_path_too)
        send_knock(channel, path_of_turn(channel));
}

void channel_ask_to_shut(struct spray_channel *channel)
{
    send_close(channel->port, next_rail(channel), channel->peer_id, KVF_ERR_DISCONNECTED, "");
    knock(channel, true);
}

void channel_note_shut(struct spray_channel *channel)
{
    channel->peer_has_shut = true;
    if (channel->is_remnant)
        channel_wake(channel);
}

enum drop_reason channel_take_close(struct spray_channel *channel, struct reader *body)
{
    uint32_t code = read_u32(body);
    if (body->failed)
        return DROP_DAMAGED;
    if (code == -KVF_ERR_BACKEND && channel->state == CHANNEL_CONNECTING &&
        trial_may_give_up(channel)) {
        char reason[LONGEST_REASON + 32];
        snprintf(reason, sizeof reason, "the peer says: %.*s",
                 (int)min_u64(body->left, LONGEST_REASON), (const char *)body->data);
        trial_give_up(channel, reason);
        return DROP_NONE;
    }
    channel_note_shut(channel);
    kvf_status status = KVF_ERR_DISCONNECTED;
    if (code == -KVF_ERR_MISMATCH)
        status = KVF_ERR_MISMATCH;
    else if (code == -KVF_ERR_LIMIT)
        status = KVF_ERR_LIMIT;
    channel_end(channel, status, false, "the peer closed the connection%s%.*s",
                body->left ? ": " : "", (int)min_u64(body->left, LONGEST_REASON),
                (const char *)body->data);
    return DROP_NONE;
}

/* The answer is shorter than the question, so it is of no use for flooding a third party. */
void answer_stale_knock(struct spray_port *port, const struct arrival *arrival)
{
    if (arrival->length != PREFIX_BYTES + KNOCK_BYTES)
        return;
    const uint8_t *body = arrival->packet + PREFIX_BYTES;
    struct rail rail = *arrival->from;
    address_set_port(&rail.remote, (uint16_t)load_u32(body + 8));
    send_close(port, &rail, load_u64(body), KVF_ERR_DISCONNECTED, "");
}

bool channel_awaits_peer(const struct spray_channel *channel)
{
    return !spray_is_idle(channel->connection) || (channel->verbs && verbs_awaits_peer(channel)) ||
           link_is_waiting(channel->link);
}

/* The longer a peer has been silent, the less often it is asked. */
void channel_check_liveness(struct spray_channel *channel, uint64_t now_ns)
{
    uint64_t silence = now_ns - min_u64(now_ns, channel->heard_ns);
    uint64_t pause = KEEPALIVE_NS;
    if (channel_awaits_peer(channel) && silence >= HOUSEKEEPING_NS / 2)
        pause = min_u64(silence / 8, SECOND);
    if (now_ns < channel->knocked_ns + pause)
        return;
    /* By the count of knocks too, since it may be this process that was not running. */
    channel->unanswered_knocks =
        channel->heard_ns < channel->knocked_ns ? channel->unanswered_knocks + 1 : 0;
    if (channel->inbound && silence > ABANDONED_NS &&
        channel->unanswered_knocks > ABANDONED_NS / KEEPALIVE_NS / 2) {
        channel_end(channel, KVF_ERR_DISCONNECTED, true, "it has been silent for ten minutes");
        return;
    }
    channel->knocked_ns = now_ns;
    knock(channel, pause == KEEPALIVE_NS);
}

/* The host quotes our packet, whose id nobody else knows. */
void port_take_refusal(void *owner, const uint8_t *packet, size_t length)
{
    const struct spray_port *port = owner;
    struct prefix prefix;
    if (!prefix_load(packet, length, &prefix) || length < PREFIX_BYTES + 8)
        return;
    struct spray_channel *channel = id_table_find(&port->ids, load_u64(packet + PREFIX_BYTES));
    if (channel && prefix.kind == PACKET_KNOCK)
        channel_note_shut(channel);
    if (!channel || channel->state == CHANNEL_ENDED)
        return;
    const struct rail *rail = channel->rails;
    if (prefix.kind == PACKET_CONNECT && prefix.path < channel->candidate_count) {
        channel->refused |= 1U << prefix.path;
        if (channel->state != CHANNEL_CONNECTING ||
            channel->refused != (1U << channel->candidate_count) - 1)
            return;
        rail = channel->candidates;
    }
    char text[ADDRESS_TEXT_BYTES];
    channel_end(channel, KVF_ERR_DISCONNECTED, false, "nothing listens at %s any more",
                address_text(&rail->remote, text));
}
