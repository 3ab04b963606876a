/* Frames on an open stream, each behind its length. */
#include "backends/tcp/tcp.h"
#include "sys/clock.h"

#include <stdlib.h>
#include <sys/epoll.h>

#define LONGEST_FRAME KVF_FRAME_BYTES(TCP_PAYLOAD)
#define BUFFER_BYTES (LONGEST_FRAME + 2 * CACHE_LINE)
/* A buffer's bytes start here, which puts the frame itself on a cache line. */
#define FIRST_BYTE (CACHE_LINE - PREFIX_BYTES)
/* Before the length is known. What belongs to a later frame has to be moved. */
#define BLIND_READ_BYTES (16 * KIB)
#define LAST_WORDS_NS SECOND

static char *borrow_buffer(struct stream *stream)
{
    struct tcp_port *port = stream->port;
    if (port->spare_count)
        return port->spare_buffers[--port->spare_count];
    char *buffer = aligned_alloc(CACHE_LINE, BUFFER_BYTES);
    if (!buffer)
        kvf_link_break(stream->channel->link, KVF_ERR_NO_MEMORY, "out of memory for a frame");
    return buffer;
}

static void return_buffer(struct tcp_port *port, char **buffer)
{
    if (*buffer && port->spare_count < COUNT_OF(port->spare_buffers))
        port->spare_buffers[port->spare_count++] = *buffer;
    else
        free(*buffer);
    *buffer = NULL;
}

void stream_free(struct stream *stream)
{
    list_remove(&stream->node);
    shutdown(stream->watch.fd, SHUT_WR); /* a forked child may hold the descriptor too */
    watch_close(stream->port->host, &stream->watch);
    return_buffer(stream->port, &stream->in);
    return_buffer(stream->port, &stream->out);
    free(stream);
}

/* A target reads the first stream to its end, since notifications may still be on their way. */
static void stream_ended(struct stream *stream, bool while_reading, const char *why)
{
    struct tcp_channel *channel = stream->channel;
    if (!channel->inbound || (while_reading && stream == channel->streams[0])) {
        kvf_link_break(channel->link, KVF_ERR_DISCONNECTED, "the TCP connection ended: %s", why);
        return;
    }
    if (while_reading)
        kvf_port_watch(stream->port->host, &stream->watch, 0);
    if (!channel->break_at_ns)
        channel->break_at_ns = clock_ns() + LAST_WORDS_NS;
    kvf_port_request_tick(stream->port->host);
}

static bool flush(struct stream *stream)
{
    ssize_t sent = send(stream->watch.fd, stream->out + FIRST_BYTE + stream->sent,
                        stream->to_send - stream->sent, MSG_NOSIGNAL);
    bool failed = sent < 0 && errno != EAGAIN;
    if (failed)
        stream_ended(stream, false, errno_text(errno));
    stream->sent += sent > 0 ? (size_t)sent : 0;
    if (failed || stream->sent == stream->to_send) {
        stream->to_send = 0;
        return_buffer(stream->port, &stream->out);
    }
    if (stream->watch.events && kvf_port_watch(stream->port->host, &stream->watch,
                                               EPOLLIN | (stream->to_send ? EPOLLOUT : 0)))
        kvf_link_break(stream->channel->link, KVF_ERR_BACKEND, "%s", kvf_last_error());
    return sent > 0;
}

void *tcp_frame_begin(void *state, size_t capacity, bool ordered)
{
    (void)capacity;
    struct tcp_channel *channel = state;
    for (unsigned i = 0; i < (ordered ? 1 : channel->stream_count); i++) {
        struct stream *stream =
            channel->streams[ordered ? 0 : (channel->turn + i) % channel->stream_count];
        if (stream->to_send)
            continue;
        if (!stream->out)
            stream->out = borrow_buffer(stream);
        if (!stream->out)
            return NULL;
        channel->filling = stream;
        return stream->out + FIRST_BYTE + PREFIX_BYTES;
    }
    return NULL;
}

void tcp_frame_send(void *state, size_t length)
{
    struct tcp_channel *channel = state;
    struct stream *stream = channel->filling;
    store_u32(stream->out + FIRST_BYTE, (uint32_t)length);
    stream->sent = 0;
    stream->to_send = PREFIX_BYTES + length;
    if (length > BLIND_READ_BYTES)
        channel->turn++;
    flush(stream);
}

/* Hands over the complete frames. Returns whether there was one, or the stream is beyond use. */
static bool deliver(struct stream *stream)
{
    char *start = stream->in + FIRST_BYTE;
    char *next = start;
    while (stream->received >= PREFIX_BYTES) {
        size_t length = load_u32(next);
        if (length > LONGEST_FRAME) {
            stream->received = 0;
            kvf_link_break(stream->channel->link, KVF_ERR_MISMATCH, "a frame is too long");
            return true;
        }
        if (stream->received < PREFIX_BYTES + length)
            break;
        kvf_link_receive(stream->channel->link, next + PREFIX_BYTES, length);
        next += PREFIX_BYTES + length;
        stream->received -= PREFIX_BYTES + length;
    }
    if (next != start)
        memmove(start, next, stream->received);
    return next != start;
}

static bool receive(struct stream *stream)
{
    if (!stream->in) {
        stream->in = borrow_buffer(stream);
        if (!stream->in)
            return true;
        memcpy(stream->in + FIRST_BYTE, stream->prefix, stream->received);
    }
    char *start = stream->in + FIRST_BYTE;
    bool worked = false;
    for (bool more = true; more;) {
        /* The rest of this frame, and the length of the next. */
        size_t wanted = stream->received < PREFIX_BYTES
                            ? BLIND_READ_BYTES
                            : load_u32(start) + (size_t)2 * PREFIX_BYTES - stream->received;
        ssize_t received = recv(stream->watch.fd, start + stream->received, wanted, 0);
        if (received == 0 || (received < 0 && errno != EAGAIN))
            stream_ended(stream, true,
                         received ? errno_text(errno) : "the peer has closed or died");
        if (received <= 0)
            break;
        worked = true;
        stream->received += (size_t)received;
        more = !deliver(stream) && (size_t)received == wanted;
    }
    if (stream->received <= PREFIX_BYTES) {
        memcpy(stream->prefix, start, stream->received);
        return_buffer(stream->port, &stream->in);
    }
    return worked;
}

static bool stream_ready(struct kvf_watch *watch, uint32_t events)
{
    struct stream *stream = CONTAINER_OF(watch, struct stream, watch);
    bool worked = (events & ~(uint32_t)EPOLLOUT) && receive(stream);
    if ((events & EPOLLOUT) && stream->to_send)
        worked |= flush(stream);
    return worked;
}

kvf_status stream_begin_frames(struct stream *stream)
{
    stream->watch.handle = stream_ready;
    return kvf_port_watch(stream->port->host, &stream->watch, EPOLLIN);
}
