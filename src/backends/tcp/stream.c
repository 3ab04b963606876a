/* An open stream: its buffers, and the frames that arrive on it. */
#include "backends/tcp/tcp.h"

#include <stdlib.h>

/* What a read takes beyond its frame: enough for the next one's header and table of long blocks. */
#define READ_AHEAD_BYTES (2 * KIB)
#define BUFFER_BYTES (FRAME_START + MAX_FRAME_BYTES + READ_AHEAD_BYTES)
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
    if (stream->channel && stream->channel->zc_stream == stream)
        channel_stop_zc(stream->channel);
    if (stream->channel && stream->channel->conn && stream->arriving.lent)
        kvf_link_receive(stream->channel->conn, stream->arriving.lent, 0);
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
    return is_zc(prefix) ? prefix % (1U << PREFIX_GENERATION_SHIFT) : prefix;
}

static void take(struct stream *stream, uint32_t prefix, const char *frame)
{
    struct tcp_channel *channel = stream->channel;
    size_t length = length_after(prefix);
    unsigned generation = (prefix >> PREFIX_GENERATION_SHIFT) % ZC_GENERATIONS;
    if (prefix >> PREFIX_KIND_SHIFT == PREFIX_COMPLETIONS && generation == channel->zc.generation)
        channel->zc.in_flight &= ~prefix;
    if (is_zc(prefix)) {
        if (generation != channel->peer_generation)
            channel->completions = 0;
        channel->peer_generation = generation;
        channel->completions |= 1U << ((prefix >> PREFIX_KIND_SHIFT) - PREFIX_ZC);
    }
    if (!length)
        return;
    stream->port->latest = length <= KVF_SHORT_FRAME_BYTES ? stream : NULL;
    channel_note_frame(channel, length);
    struct arriving_frame arrived = stream->arriving;
    stream->arriving = (struct arriving_frame){0};
    if (!arrived.is_done)
        kvf_link_receive(channel->conn, arrived.lent ? arrived.lent : frame, length);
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

/* One read of a stream. */
struct reading {
    struct stream *stream;
    size_t length, filled; /* of the frame that is arriving */
    size_t wanted;
    ssize_t received;
    int error;
    bool has_peeked; /* the bytes are still in the socket too */
};

/* Reads into memory other than the stream's. What follows the frame goes to its usual place. */
static size_t read_parts(void *context, const struct iovec *parts, size_t count)
{
    struct reading *reading = context;
    struct iovec all[KVF_MAX_FRAME_PARTS + 1];
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        all[i] = parts[i];
        bytes += parts[i].iov_len;
    }
    all[count] = (struct iovec){reading->stream->in + FRAME_START + reading->length,
                                reading->filled + bytes == reading->length ? READ_AHEAD_BYTES : 0};
    reading->wanted = bytes + all[count].iov_len;
    reading->received = recvmsg(reading->stream->watch.fd,
                                &(struct msghdr){.msg_iov = all, .msg_iovlen = count + 1}, 0);
    reading->error = errno;
    return reading->received > 0 ? min_u64((size_t)reading->received, bytes) : 0;
}

/* These two return false where they have made no read. */
static bool read_in_place(struct reading *reading)
{
    struct stream *stream = reading->stream;
    struct arriving_frame *arriving = &stream->arriving;
    size_t start_bytes = arriving->start_bytes ? arriving->start_bytes : reading->filled;
    struct kvf_partial_frame frame = {.size = sizeof frame,
                                      .start = {stream->in + FRAME_START, start_bytes},
                                      .received = reading->filled,
                                      .length = reading->length,
                                      .read = read_parts,
                                      .context = reading};
    kvf_status status = kvf_link_receive_in_place(stream->channel->conn, &frame);
    arriving->is_done = status == KVF_OK || status == KVF_ERR_CANCELED;
    if (reading->received > 0)
        arriving->start_bytes = start_bytes;
    return reading->wanted;
}

static bool read_into_lent(struct reading *reading)
{
    struct stream *stream = reading->stream;
    struct arriving_frame *arriving = &stream->arriving;
    if (!arriving->lent) {
        arriving->lent = kvf_link_receive_buffer(stream->channel->conn, reading->length);
        if (!arriving->lent)
            return false;
        memcpy(arriving->lent, stream->in + FRAME_START, reading->filled);
    }
    struct iovec rest = {arriving->lent + reading->filled, reading->length - reading->filled};
    read_parts(reading, &rest, 1);
    return true;
}

static bool read_past_buffer(struct reading *reading)
{
    const struct arriving_frame *arriving = &reading->stream->arriving;
    if (arriving->lent)
        return read_into_lent(reading);
    if (arriving->is_done || (!arriving->start_bytes && reading->filled > 2 * BLIND_READ_BYTES))
        return false;
    return read_in_place(reading) || (!arriving->is_done && read_into_lent(reading));
}

static struct reading read_once(struct stream *stream)
{
    struct reading reading = {.stream = stream};
    size_t wanted = BLIND_READ_BYTES;
    if (stream->received >= PREFIX_BYTES) {
        reading.length = length_after(load_u32(stream->in + FIRST_BYTE));
        reading.filled = stream->received - PREFIX_BYTES;
        bool is_long = reading.length > 2 * BLIND_READ_BYTES;
        bool has_header = reading.filled >= READ_AHEAD_BYTES - 2 * PREFIX_BYTES;
        if (is_long && has_header && read_past_buffer(&reading))
            return reading;
        wanted = READ_AHEAD_BYTES + (is_long && !has_header ? 0 : reading.length - reading.filled);
    }
    /* A read that empties the socket of two short segments, such as a notification and the next
     * READ, sends an ACK before it returns. Peeking lets our answer leave first, and carry that. */
    reading.has_peeked =
        !stream->received && stream == stream->port->latest && stream->channel->inbound;
    reading.wanted = wanted;
    reading.received = recv(stream->watch.fd, stream->in + FIRST_BYTE + stream->received, wanted,
                            reading.has_peeked ? MSG_PEEK : 0);
    reading.error = errno;
    return reading;
}

static void discard_peeked(struct reading *reading)
{
    char *unused = reading->stream->in + FIRST_BYTE + BLIND_READ_BYTES;
    for (ssize_t left = reading->received; left && reading->received > 0;) {
        ssize_t discarded = recv(reading->stream->watch.fd, unused, (size_t)left, MSG_TRUNC);
        if (discarded <= 0)
            *reading = (struct reading){.received = -1, .error = ECONNRESET};
        left -= discarded;
    }
}

static bool receive(struct stream *stream)
{
    if (!stream->in)
        stream->in = stream_borrow_buffer(stream);
    if (!stream->in)
        return true;
    if (stream->channel->resumed_ns != stream->port->resumed_ns)
        stream_count_wait(stream);
    bool worked = false;
    struct reading reading;
    for (bool more = true; more;) {
        reading = read_once(stream);
        if (reading.received <= 0)
            break;
        worked = true;
        stream->received += (size_t)reading.received;
        more = !deliver(stream);
        if (reading.has_peeked)
            discard_peeked(&reading);
        more &= reading.received == (ssize_t)reading.wanted;
    }
    if (!stream->received)
        port_return_buffer(stream->port, &stream->in);
    if (!reading.received)
        stream_ended(stream, true, "the peer has closed or died");
    else if (reading.received < 0 && reading.error != EAGAIN)
        stream_ended(stream, true, errno_text(reading.error));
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
    stream->takes_slots = zc_prepare_socket(stream->watch.fd);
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
    uint64_t now_ns = kvf_port_now_ns(port->host);
    if (now_ns - port->polled_ns >= PAUSE_NS) {
        port->pause_ns = now_ns - port->polled_ns;
        port->resumed_ns = now_ns;
    }
    port->polled_ns = now_ns;
    if (stream && stream->watch.events && !stream->to_send &&
        ++port->reads_of_latest % READS_PER_POLL)
        return receive(stream);
    return kvf_port_poll(port->host);
}
