/* Path validation. With wire=auto a channel tests its wire before use, since two hosts' NICs may
 * not reach each other. It sends PATH_CHALLENGE by that wire and by UDP, and each is answered the
 * way that it came. If the answers keep coming by UDP alone, the channel falls back to UDP. */
#include "backends/spray/transport.h"

#define ROUNDS (2 * SECOND / TICK_NS)
#define PATHS_PER_ROUND 8 /* one on each NIC */

static const struct kvf_bytes no_body = {"", 0};

static void send_challenges(struct spray_channel *channel)
{
    for (unsigned i = 0; i < min_u64(PATHS_PER_ROUND, channel->paths); i++)
        control_send_on_path(channel, spray_path_rotate(channel->engine), PACKET_PATH_CHALLENGE,
                             no_body);
    control_send(channel, PACKET_PATH_CHALLENGE, no_body);
}

void validation_begin(struct spray_channel *channel)
{
    channel->validation.is_running = true;
    send_challenges(channel);
}

/* Only rounds in which the peer answered count, since it may not have been running. */
void validation_tick(struct spray_channel *channel)
{
    channel->validation.rounds += channel->validation.answered_by_udp;
    channel->validation.answered_by_udp = false;
    if (channel->validation.rounds < ROUNDS)
        send_challenges(channel);
    else
        handshake_fall_back(channel, "no packet comes through them");
}

enum kvf_drop_reason validation_on_packet(struct spray_channel *channel, struct prefix prefix,
                                          bool by_udp)
{
    if (channel->wire == channel->port->backend->udp || prefix.path >= channel->paths)
        return KVF_DROP_DAMAGED;
    if (prefix.kind == PACKET_PATH_CHALLENGE && by_udp) {
        control_send(channel, PACKET_PATH_RESPONSE, no_body);
    } else if (prefix.kind == PACKET_PATH_CHALLENGE) {
        control_send_on_path(channel, prefix.path, PACKET_PATH_RESPONSE, no_body);
    } else if (by_udp) {
        channel->validation.answered_by_udp = true;
    } else if (channel->validation.is_running && channel->state == CHANNEL_OPEN) {
        channel->validation.is_running = false;
        channel_ready(channel);
    }
    return KVF_DROP_NONE;
}
