/* A channel's streams: which one takes a frame, what the end of one means, and their timers. */
#include "backends/tcp/tcp.h"

#include "sys/spare_fds.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#define LINGER_NS SECOND
#define IDLE_CHECK_NS (250 * MILLISECOND)

struct tcp_info socket_info(const struct stream *stream)
{
    struct tcp_info info = {0};
    getsockopt(stream->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

bool socket_is_drained(const struct stream *stream)
{
    int unacknowledged = 0;
    return ioctl(stream->watch.fd, SIOCOUTQ, &unacknowledged) == 0 && !unacknowledged;
}

void stream_close(struct stream *stream)
{
    spare_fds_return(stream->is_spare);
    stream_free(&stream->pending);
}

struct stream *channel_choose_stream(struct tcp_channel *channel, size_t capacity, bool ordered)
{
    if (!ordered)
        channel_note_frame(channel, capacity);
    /* The first stream takes only ordered and short frames, so that they queue behind no bulk. */
    bool may_take_first = ordered || capacity <= MAX_SHORT_BYTES || channel->open_count == 1;
    unsigned others = channel->open_count - 1;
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
    kvf_port_request_tick(stream->port->host);
    stream->has_ended |= while_reading;
    /* The library may keep the channel for seconds, until its leases have expired. */
    if (while_reading)
        kvf_port_watch(stream->port->host, &stream->watch, 0);
    if (while_reading ? stream == channel->streams[0] : !channel->inbound)
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "the TCP connection ended: %s", why);
    else if (!(while_reading && bulk_take_end(stream)) && !channel->break_at_ns)
        channel->break_at_ns = clock_ns() + LINGER_NS;
}

void tcp_tick(void *state, uint64_t now_ns)
{
    struct tcp_port *port = state;
    bool again = listener_tick(&port->listener, now_ns) != NEVER;
    bool checks_idle = now_ns >= port->idle_check_ns;
    if (checks_idle)
        port->idle_check_ns = now_ns + IDLE_CHECK_NS;
    LIST_FOR_EACH (node, &port->channels) {
        struct tcp_channel *channel = CONTAINER_OF(node, struct tcp_channel, node);
        again |= handshakes_tick(channel, now_ns);
        again |= channel_tick_zc(channel, now_ns);
        if (checks_idle)
            bulk_close_idle(channel);
        if (channel->break_at_ns && now_ns >= channel->break_at_ns)
            kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "one of the TCP streams ended");
        again |= channel->break_at_ns || channel->stream_count > 1;
    }
    if (again)
        kvf_port_request_tick(port->host);
}
