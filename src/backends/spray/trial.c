/* With wire=auto, queue pairs are tried before they are used: two hosts may have cards that cannot
 * reach each other. If the peer keeps answering by UDP alone, the connection starts again on that.
 *
 * ECHO is answered with ECHOED, by the way that it came. Neither has a body. */
#include "backends/spray/carrier.h"

#include "backends/spray/verbs/verbs.h"

#include <stdio.h>

#define ROUNDS (2 * SECOND / HOUSEKEEPING_NS)
#define PATHS_PER_ROUND 8 /* one on each card */

static void send_echoes(struct spray_channel *channel)
{
    for (unsigned i = 0; i < min_u64(PATHS_PER_ROUND, channel->paths); i++)
        verbs_send_on(channel, channel->trial.next_path++ % channel->paths, PACKET_ECHO);
    channel_signal(channel, PACKET_ECHO, "", 0);
}

bool trial_may_give_up(const struct spray_channel *channel)
{
    return !channel->inbound && channel->wire != WIRE_UDP &&
           channel->port->backend->settings.wire == WIRE_AUTO;
}

void trial_begin(struct spray_channel *channel)
{
    if (!trial_may_give_up(channel) || !channel->peer_is_revised) {
        channel_announce(channel);
        return;
    }
    channel->trial.is_on = true;
    send_echoes(channel);
}

/* Only rounds in which the peer answered count, since it may not have been running. */
void trial_keep_house(struct spray_channel *channel)
{
    channel->trial.rounds += channel->trial.was_answered;
    channel->trial.was_answered = false;
    if (channel->trial.rounds < ROUNDS)
        send_echoes(channel);
    else
        trial_give_up(channel, "nothing comes through the queue pairs");
}

enum drop_reason trial_take_echo(struct spray_channel *channel, struct prefix prefix, bool by_udp)
{
    if (!channel->verbs || prefix.path >= channel->paths)
        return DROP_DAMAGED;
    if (prefix.kind == PACKET_ECHO && by_udp) {
        channel_signal(channel, PACKET_ECHOED, "", 0);
    } else if (prefix.kind == PACKET_ECHO) {
        verbs_send_on(channel, prefix.path, PACKET_ECHOED);
    } else if (by_udp) {
        channel->trial.was_answered = true;
    } else if (channel->trial.is_on) {
        channel->trial.is_on = false;
        channel_announce(channel);
    }
    return DROP_NONE;
}

void trial_give_up(struct spray_channel *channel, const char *reason)
{
    struct spray_backend *backend = channel->port->backend;
    kvf_log(atomic_exchange(&backend->warned_of_udp, true) ? KVF_LOG_INFO : KVF_LOG_WARN,
            "SPRAY reaches peer '%s' over UDP, though both hosts have RDMA cards: %s. Check the "
            "options devices and gid_index on both, or set wire=udp to accept this",
            link_peer_name(channel->link), reason);
    channel_send_close(channel, KVF_ERR_DISCONNECTED, "");
    channel->trial = (struct trial){.has_failed = true};
    handshake_restart_on_udp(channel);
}
