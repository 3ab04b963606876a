/* Moves a connection off a path that has died, or onto a faster one that has come back.
 *
 * The connection is given up only once the peer has answered a new stream, the probe. So an outage
 * of all paths, or a frozen peer, is left to the kernel's retransmits and to the stall timeout. */
#include "backends/tcp/tcp.h"

#define SILENT_MS 200
/* Timeouts in a row, which take 0.6 s on a short path. The kernel's own probes count in their place
 * while it cannot send at all, and a live peer leaves some of those unanswered. */
#define MAX_RETRANSMITS 2
#define MAX_KERNEL_PROBES 3
#define FASTER_PATH_INTERVAL_NS (10 * SECOND)

static bool is_unanswered(const struct tcp_info *info)
{
    return info->tcpi_retransmits >= MAX_RETRANSMITS || info->tcpi_probes >= MAX_KERNEL_PROBES;
}

/* A stream that only receives would never miss an ACK, so it sends an empty frame. */
static bool check(const struct stream *stream)
{
    static const char empty_frame[PREFIX_BYTES];
    struct tcp_info info = socket_info(stream);
    if (!stream->has_ended && !stream->to_send && info.tcpi_last_ack_recv >= SILENT_MS &&
        info.tcpi_last_data_recv >= SILENT_MS && socket_is_drained(stream))
        send(stream->watch.fd, empty_frame, sizeof empty_frame, MSG_NOSIGNAL);
    return is_unanswered(&info);
}

static const struct stream *find_dead_stream(const struct tcp_channel *channel)
{
    for (unsigned i = 0; i < channel->stream_count; i++) {
        if (check(channel->streams[i]))
            return channel->streams[i];
    }
    /* The target sends on a stream as soon as it has read the hello. */
    LIST_FOR_EACH (node, &channel->handshakes) {
        const struct stream *stream = STREAM_OF(node);
        if (stream->role == STREAM_BULK && stream_has_sent_hello(stream) && check(stream))
            return stream;
    }
    return NULL;
}

void tcp_overdue(void *state)
{
    struct tcp_channel *channel = state;
    if (find_dead_stream(channel) && !channel->dialer)
        channel_probe(channel, channel->path_count);
}

static bool is_faster(const struct path *path, const struct tcp_channel *channel)
{
    const struct address_pair *first = &channel->streams[0]->path->pair;
    return pair_compare(&path->pair, first) < 0 && path->pair.speed_mbit > first->speed_mbit;
}

void failover_look_for_faster_path(struct tcp_channel *channel)
{
    uint64_t now_ns = kvf_port_now_ns(channel->port->host);
    if (channel->dialer || now_ns < channel->dialed_ns + FASTER_PATH_INTERVAL_NS)
        return;
    size_t count = 0;
    while (is_faster(&channel->paths[count], channel))
        count++;
    if (count)
        channel_probe(channel, count);
}

void failover_take_answer(struct tcp_channel *channel, const struct path *path)
{
    char text[PAIR_TEXT_BYTES];
    const struct stream *dead = find_dead_stream(channel);
    if (dead)
        kvf_link_reroute(channel->conn, "the TCP stream to %s gets no answer",
                         pair_text(&dead->path->pair, text));
    else if (is_faster(path, channel))
        kvf_link_reroute(channel->conn, "the faster path to %s works",
                         pair_text(&path->pair, text));
}
