/* An open stream: its buffers, and the frames that arrive on it. */
#include "backends/tcp/tcp.h"

#include <stdlib.h>

#define BUFFER_BYTES (MAX_FRAME_BYTES + 2 * CACHE_LINE)
#define FIRST_BYTE (FRAME_START - PREFIX_BYTES)
/* The size of a read while the frame's length is unknown. Any excess has to be moved. */
#define BLIND_READ_BYTES KVF_SHORT_FRAME_BYTES
#define COMPLETIONS_PER_MESSAGE 6 /* fewer wait for a frame that goes out anyway */
#define READS_PER_POLL 8

char *stream_borrow_buffer(struct stream *stream)
{
    struct tcp_port *port = stream->port;
    if (port->spare_count)
        return port->spare_buffers[--port->spare_count];
    char *buffer = aligned_alloc(CACHE_LINE, BUFFER_BYTES);
    if (!buffer)
        kvf_link_break(stream->channel->conn, KVF_ERR_NO_MEMORY, "out of memory for a frame");
    return buffer;
}

void port_return_buffer(struct tcp_port *port, char **buffer)
{
    if (*buffer && port->spare_count < COUNT_OF(port->spare_buffers))
        port->spare_buffers[port->spare_count++] = *buffer;
    else
        free(*buffer);
    *buffer = NULL;
}

void stream_free(struct pending_conn *pending)
{
    struct stream *stream = CONTAINER_OF(pending, struct stream, pending);
    list_remove(&pending->node);
    if (stream->port->latest == stream)
        stream->port->latest = NULL;
    watch_close(stream->port->host, &stream->watch);
    port_return_buffer(stream->port, &stream->in);
    port_return_buffer(stream->port, &stream->out);
    free(stream);
}

static bool is_zc(uint32_t prefix)
{
    return (prefix >> PREFIX_KIND_SHIFT) - PREFIX_ZC < ZC_SLOTS;
}

static size_t length_after(uint32_t prefix)
{
    if (prefix >> PREFIX_KIND_SHIFT == PREFIX_COMPLETIONS)
        return 0;
    return is_zc(prefix) ? prefix % (1U << PREFIX_KIND_SHIFT) : prefix;
}

static void take(struct stream *stream, uint32_t prefix, const char *frame)
{
    struct tcp_channel *channel = stream->channel;
    size_t length = length_after(prefix);
    if (prefix >> PREFIX_KIND_SHIFT == PREFIX_COMPLETIONS)
        channel->zc.in_flight &= ~prefix;
    if (is_zc(prefix))
        channel->completions |= 1U << ((prefix >> PREFIX_KIND_SHIFT) - PREFIX_ZC);
    if (!length)
        return;
    stream->port->latest = length <= KVF_SHORT_FRAME_BYTES ? stream : NULL;
    channel_note_frame(channel, length);
    kvf_link_receive(channel->conn, frame, length);
    if (__builtin_popcount(channel->completions) >= COMPLETIONS_PER_MESSAGE)
        channel_send_completions(channel);
}

/* Delivers the complete frames. Returns true if there was one, or if the connection has failed. */
static bool deliver(struct stream *stream)
{
    char *start = stream->in + FIRST_BYTE;
    char *next = start;
    while (stream->received >= PREFIX_BYTES) {
        size_t length = length_after(load_u32(next));
        if (length > MAX_FRAME_BYTES) {
            stream->received = 0;
            kvf_link_break(stream->channel->conn, KVF_ERR_MISMATCH, "a frame is too long");
            return true;
        }
        if (stream->received < PREFIX_BYTES + length)
            break;
        take(stream, load_u32(next), next + PREFIX_BYTES);
        next += PREFIX_BYTES + length;
        stream->received -= PREFIX_BYTES + length;
    }
    if (next != start)
        memmove(start, next, stream->received);
    return next != start;
}

static ssize_t check_read(struct stream *stream, ssize_t received)
{
    if (received == 0 || (received < 0 && errno != EAGAIN))
        stream_ended(stream, true, received ? errno_text(errno) : "the peer has closed or died");
    return received;
}

/* Moves what there is of a long frame to the library's memory, if it wants the frame there. */
static bool borrow_from_library(struct stream *stream, const char *start)
{
    size_t length = stream->received >= PREFIX_BYTES ? length_after(load_u32(start)) : 0;
    if (length <= 2 * BLIND_READ_BYTES || length > MAX_FRAME_BYTES ||
        stream->received > BLIND_READ_BYTES + PREFIX_BYTES)
        return false;
    stream->lent = kvf_link_receive_buffer(stream->channel->conn, length);
    if (!stream->lent)
        return false;
    memcpy(stream->lent, start + PREFIX_BYTES, stream->received - PREFIX_BYTES);
    memcpy(stream->prefix, start, PREFIX_BYTES);
    port_return_buffer(stream->port, &stream->in);
    return true;
}

/* The rest of the frame, and the length of the next. */
static bool receive_lent(struct stream *stream)
{
    uint32_t prefix = load_u32(stream->prefix);
    size_t filled = stream->received - PREFIX_BYTES;
    size_t missing = length_after(prefix) - filled;
    struct iovec parts[] = {{stream->lent + filled, missing}, {stream->prefix, PREFIX_BYTES}};
    ssize_t received = check_read(
        stream, recvmsg(stream->watch.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0));
    if (received <= 0)
        return false;
    stream->received += (size_t)received;
    if ((size_t)received >= missing) {
        const char *frame = stream->lent;
        stream->lent = NULL;
        stream->received = (size_t)received - missing;
        take(stream, prefix, frame);
        /* Nothing more may come to announce it. */
        if (stream->received == PREFIX_BYTES && !length_after(load_u32(stream->prefix))) {
            stream->received = 0;
            take(stream, load_u32(stream->prefix), NULL);
        }
    }
    return true;
}

static bool receive(struct stream *stream)
{
    if (stream->lent)
        return receive_lent(stream);
    if (!stream->in) {
        stream->in = stream_borrow_buffer(stream);
        if (!stream->in)
            return true;
        memcpy(stream->in + FIRST_BYTE, stream->prefix, stream->received);
        if (deliver(stream)) /* which checks a prefix that receive_lent() has read */
            return true;
    }
    char *start = stream->in + FIRST_BYTE;
    bool worked = false;
    for (bool more = true; more;) {
        if (borrow_from_library(stream, start))
            return receive_lent(stream) || worked;
        /* The rest of this frame, and the length of the next. */
        size_t wanted =
            stream->received < PREFIX_BYTES
                ? BLIND_READ_BYTES
                : length_after(load_u32(start)) + (size_t)2 * PREFIX_BYTES - stream->received;
        ssize_t received =
            check_read(stream, recv(stream->watch.fd, start + stream->received, wanted, 0));
        if (received <= 0)
            break;
        worked = true;
        stream->received += (size_t)received;
        more = !deliver(stream) && (size_t)received == wanted;
    }
    if (stream->received <= PREFIX_BYTES) {
        memcpy(stream->prefix, start, stream->received);
        port_return_buffer(stream->port, &stream->in);
    }
    return worked;
}

static bool stream_ready(struct kvf_watch *watch, uint32_t events)
{
    struct stream *stream = CONTAINER_OF(watch, struct stream, watch);
    bool worked = (events & ~(uint32_t)EPOLLOUT) && receive(stream);
    if ((events & EPOLLOUT) && stream->to_send)
        worked |= stream_flush(stream);
    return worked;
}

kvf_status stream_begin_frames(struct stream *stream)
{
    stream->watch.handle = stream_ready;
    return kvf_port_watch(stream->port->host, &stream->watch, EPOLLIN);
}

/* In an exchange of short frames the next one arrives on the same stream. Reading that stream
 * directly saves a call of epoll_wait() for each frame. */
bool tcp_progress(void *state)
{
    struct tcp_port *port = state;
    struct stream *stream = port->latest;
    if (list_is_empty(&port->channels))
        return false; /* the worker polls for new ones less often */
    if (stream && stream->watch.events && !stream->to_send &&
        ++port->reads_of_latest % READS_PER_POLL)
        return receive(stream);
    return kvf_port_poll(port->host);
}
