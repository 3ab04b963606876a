/* A channel's streams: which one takes a frame, and what the end of one means. */
#include "backends/tcp/tcp.h"

#define LINGER_NS SECOND

struct stream *channel_choose_stream(const struct tcp_channel *channel, size_t capacity,
                                     bool ordered)
{
    /* The first stream takes only ordered and short frames, so that they queue behind no bulk. */
    bool may_take_first =
        ordered || capacity <= 2 * KVF_SHORT_FRAME_BYTES || channel->stream_count == 1;
    unsigned others = channel->stream_count - 1;
    for (unsigned i = !may_take_first; i <= (ordered ? 0 : others); i++) {
        struct stream *stream = channel->streams[i ? 1 + (channel->turn + i) % others : 0];
        if (!stream->to_send)
            return stream;
    }
    return NULL;
}

/* The first stream is read to its end, since notifications or their answers may still be on it. */
void stream_ended(struct stream *stream, bool while_reading, const char *why)
{
    struct tcp_channel *channel = stream->channel;
    /* The library may keep the channel for seconds, until its leases have expired. */
    if (while_reading)
        kvf_port_watch(stream->port->host, &stream->watch, 0);
    if (while_reading ? stream == channel->streams[0] : !channel->inbound) {
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "the TCP connection ended: %s", why);
        return;
    }
    if (!channel->break_at_ns)
        channel->break_at_ns = clock_ns() + LINGER_NS;
    kvf_port_request_tick(stream->port->host);
}
