/* A channel's streams: which one takes a frame, and how they end.
 *
 * The target ends an idle bulk stream with a FIN, and goes on reading. The initiator then has all
 * of the target's frames, and answers with a reset once its own have arrived. So no frame is lost,
 * and no socket stays in TIME_WAIT. */
#include "backends/tcp/tcp.h"

#include "sys/spare_fds.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#define LINGER_NS SECOND
#define IDLE_MS 5000
#define QUIET_MS 1000 /* after which the target has surely read what a closing stream sent */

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

static unsigned index_of(const struct stream *stream)
{
    unsigned index = 0;
    while (stream->channel->streams[index] != stream)
        index++;
    return index;
}

static void begin_closing(struct stream *stream)
{
    struct tcp_channel *channel = stream->channel;
    channel->streams[index_of(stream)] = channel->streams[channel->open_count - 1];
    channel->streams[--channel->open_count] = stream;
}

/* Returns false if frames may have been lost. */
static bool take_orderly_end(struct stream *stream)
{
    bool is_closing = index_of(stream) >= stream->channel->open_count;
    if (stream_is_mid_frame(stream))
        return false;
    if (stream->channel->inbound)
        return is_closing;
    if (socket_info(stream).tcpi_state != TCP_CLOSE_WAIT)
        return false;
    if (!is_closing)
        begin_closing(stream);
    return true;
}

static bool is_idle(const struct stream *stream, unsigned for_ms)
{
    struct tcp_info info = socket_info(stream);
    return !stream->to_send && info.tcpi_last_data_sent >= for_ms &&
           info.tcpi_last_data_recv >= for_ms && socket_is_drained(stream);
}

void channel_close_idle(struct tcp_channel *channel)
{
    for (unsigned i = channel->stream_count; i-- > 1;) {
        struct stream *stream = channel->streams[i];
        if (i < channel->open_count) {
            if (channel->inbound && is_idle(stream, IDLE_MS) &&
                shutdown(stream->watch.fd, SHUT_WR) == 0)
                begin_closing(stream);
        } else if (stream->has_ended && (channel->inbound || is_idle(stream, QUIET_MS))) {
            channel->streams[i] = channel->streams[--channel->stream_count];
            stream_keep_counts(stream);
            stream_close(stream);
        }
    }
}

/* The first stream is read to its end, since notifications or their answers may still be on it. */
void stream_ended(struct stream *stream, bool while_reading, const char *why)
{
    struct tcp_channel *channel = stream->channel;
    kvf_port_request_tick(stream->port->host);
    stream->has_ended |= while_reading;
    /* The library may keep the channel for seconds, until its leases have expired. */
    if (while_reading)
        kvf_port_watch(stream->port->host, &stream->watch, stream_events(stream));
    if (while_reading ? stream == channel->streams[0] : !channel->inbound)
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "the TCP connection ended: %s", why);
    else if (!(while_reading && take_orderly_end(stream)) && !channel->break_at_ns)
        channel->break_at_ns = clock_ns() + LINGER_NS;
}
