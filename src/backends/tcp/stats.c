/* What the kernel knows of a channel's streams, for a request's report. */
#include "backends/tcp/tcp.h"

#include <sys/ioctl.h>

#define JIFFY_MS 10 /* at most */
/* A socket that nobody reads delays its ACKs, so its last packets come up to this late. */
#define FILLING_NS (100 * MILLISECOND)

/* struct tcp_info as of Linux 4.6. The C library's copy ends sooner. */
struct stream_info {
    union {
        struct tcp_info base;
        struct {
            char known[104];
            uint64_t rates_and_bytes[4];
            uint32_t segs_out, segs_in, notsent_bytes, min_rtt, data_segs_in, data_segs_out;
        };
    };
};

static struct stream_info info_of(const struct stream *stream)
{
    struct stream_info info;
    memset(&info, 0, sizeof info);
    getsockopt(stream->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

void stream_keep_counts(const struct stream *stream)
{
    struct stream_info info = info_of(stream);
    stream->channel->closed_sent_packets += info.data_segs_out;
    stream->channel->closed_retransmits += info.base.tcpi_total_retrans;
}

/* The streams count by their packets, so that one that is idle skews no figure. */
void tcp_channel_stats(void *state, struct kvf_channel_stats *stats)
{
    const struct tcp_channel *channel = state;
    uint64_t weighted_rtt_us = 0;
    uint64_t min_rtt_us = UINT32_MAX;
    stats->send_idle_ns = stats->receive_idle_ns = NEVER;
    for (unsigned i = 0; i < channel->stream_count; i++) {
        struct stream_info info = info_of(channel->streams[i]);
        const struct tcp_info *base = &info.base;
        stats->sent_packets += info.data_segs_out;
        stats->retransmitted_packets += base->tcpi_total_retrans;
        stats->unacknowledged_packets += base->tcpi_unacked;
        if (base->tcpi_last_ack_recv <= base->tcpi_rtt / 1000 + JIFFY_MS)
            stats->moving_packets +=
                base->tcpi_unacked -
                min_u64(base->tcpi_unacked, base->tcpi_sacked + base->tcpi_lost);
        stats->window_bytes += (uint64_t)base->tcpi_snd_cwnd * base->tcpi_snd_mss;
        stats->send_idle_ns = min_u64(stats->send_idle_ns, base->tcpi_last_data_sent * MILLISECOND);
        stats->receive_idle_ns =
            min_u64(stats->receive_idle_ns, base->tcpi_last_data_recv * MILLISECOND);
        weighted_rtt_us += (uint64_t)base->tcpi_rtt * info.data_segs_out;
        min_rtt_us = min_u64(min_rtt_us, info.min_rtt);
    }
    stats->rtt_ns = weighted_rtt_us / max_u64(stats->sent_packets, 1) * MICROSECOND;
    stats->min_rtt_ns = min_u64(min_rtt_us * MICROSECOND, stats->rtt_ns);
    stats->sent_packets += channel->closed_sent_packets;
    stats->retransmitted_packets += channel->closed_retransmits;
}

static uint64_t silence_ns(const struct stream *stream)
{
    return socket_info(stream).tcpi_last_data_recv * MILLISECOND;
}

/* It had not gone to sleep, so it was kept from running. */
static bool was_held_up(const struct tcp_port *port)
{
    return port->polled_ns == port->resumed_ns && port->pause_ns > JIFFY_MS * MILLISECOND &&
           port->armed_ns < port->resumed_ns - port->pause_ns;
}

/* Unread bytes are at least as old as their stream's latest packet. While packets still come, the
 * worker's sleep has held nothing up. */
void stream_count_wait(const struct stream *stream)
{
    struct tcp_channel *channel = stream->channel;
    const struct tcp_port *port = stream->port;
    channel->resumed_ns = port->resumed_ns;
    bool was_awake = was_held_up(port);
    if (port->polled_ns >= port->resumed_ns + PAUSE_NS || !(was_awake || silence_ns(stream)))
        return;
    uint64_t waited_ns = 0;
    for (unsigned i = 0; i < channel->stream_count; i++) {
        int unread = 0;
        if (ioctl(channel->streams[i]->watch.fd, FIONREAD, &unread) || !unread)
            continue;
        uint64_t silent_ns = silence_ns(channel->streams[i]);
        bool has_filled = (size_t)unread >= MAX_SHORT_BYTES && silent_ns > JIFFY_MS * MILLISECOND;
        waited_ns = max_u64(waited_ns, silent_ns + (has_filled ? FILLING_NS : 0));
        if (was_awake && (size_t)unread >= MAX_SHORT_BYTES)
            waited_ns = port->pause_ns;
    }
    kvf_link_count_wait(channel->conn, port->resumed_ns - min_u64(waited_ns, port->pause_ns));
}
