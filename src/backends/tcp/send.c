/* Sends a channel's frames: from a slot without a copy, in place, or from the stream's buffer. */
#include "backends/tcp/tcp.h"

#include "base/iov.h"

#define MIN_ZC_FRAME_BYTES (100 * KIB)
#define FRAMES_BEFORE_ZC 16 /* setting up costs about what zero-copy saves on this many */
#define ZC_IDLE_NS SECOND

_Static_assert(FRAME_START + MAX_FRAME_BYTES <= SLOT_BYTES, "a frame fits a slot");
_Static_assert(SLOT_BYTES <= 1U << PREFIX_GENERATION_SHIFT, "its length fits a prefix");

void channel_stop_zc(struct tcp_channel *channel)
{
    channel->zc_stream = NULL;
    if (!channel->zc.slots)
        return;
    zc_close(&channel->zc);
    channel->port->zc_channels--;
}

bool channel_tick_zc(struct tcp_channel *channel, uint64_t now_ns)
{
    if (!channel->zc_stream && now_ns >= channel->zc.used_ns + ZC_IDLE_NS)
        channel_stop_zc(channel);
    return channel->zc.slots;
}

static bool start_zc(struct tcp_channel *channel)
{
    struct tcp_port *port = channel->port;
    if (++channel->large_frames < FRAMES_BEFORE_ZC)
        return false;
    channel->large_frames = 0;
    if (port->zc_channels == MAX_ZC_CHANNELS || !zc_open(&channel->zc))
        return false;
    port->zc_channels++;
    kvf_port_request_tick(port->host);
    return true;
}

/* Returns the slot for a zero-copy send, or ZC_SLOTS if the kernel is to copy the frame. */
static unsigned choose_slot(const struct stream *stream, size_t capacity)
{
    struct tcp_channel *channel = stream->channel;
    if (capacity < MIN_ZC_FRAME_BYTES || !stream->takes_slots || channel->zc_stream ||
        channel->port->zc_is_denied || !(channel->zc.slots || start_zc(channel)))
        return ZC_SLOTS;
    unsigned slot = zc_free_slot(&channel->zc);
    /* Slots whose completions were lost with a stream thus count as idle, and are replaced. */
    if (slot < ZC_SLOTS)
        channel->zc.used_ns = kvf_port_now_ns(channel->port->host);
    return slot;
}

static char *frame_being_filled(const struct tcp_channel *channel)
{
    if (channel->filling_slot == ZC_SLOTS)
        return channel->filling->out + FRAME_START;
    return channel->zc.slots + channel->filling_slot * SLOT_BYTES + FRAME_START;
}

static void *begin_on(struct stream *stream, unsigned slot)
{
    struct tcp_channel *channel = stream->channel;
    channel->filling = stream;
    channel->filling_slot = slot;
    bool is_zc = slot < ZC_SLOTS;
    /* A NIC or another core reads the slot, so the frame need not pass through our cache. */
    kvf_link_set_reader_distant(channel->conn, is_zc);
    if (!is_zc && !stream->out)
        stream->out = stream_borrow_buffer(stream);
    return is_zc || stream->out ? frame_being_filled(channel) : NULL;
}

void *tcp_frame_begin(void *state, size_t capacity, bool ordered)
{
    struct stream *stream = channel_choose_stream(state, capacity, ordered);
    return stream ? begin_on(stream, choose_slot(stream, capacity)) : NULL;
}

static ssize_t send_some(struct stream *stream)
{
    struct tcp_channel *channel = stream->channel;
    if (channel->zc_stream == stream && !stream->port->zc_is_denied) {
        ssize_t sent = zc_send(&channel->zc, stream->watch.fd, stream->unsent, stream->to_send);
        if (sent >= 0 || errno != EOPNOTSUPP)
            return sent;
        stream->port->zc_is_denied = true;
        kvf_log(KVF_LOG_INFO, "TCP copies its frames, since vmsplice() or splice() is denied");
    }
    return send(stream->watch.fd, stream->unsent, stream->to_send, MSG_NOSIGNAL);
}

static bool count_sent(struct stream *stream, ssize_t sent)
{
    struct tcp_channel *channel = stream->channel;
    bool failed = sent < 0 && errno != EAGAIN;
    if (failed)
        stream_ended(stream, false, errno_text(errno));
    if (sent > 0) {
        stream->unsent += sent;
        stream->to_send -= (size_t)sent;
    }
    if (failed || !stream->to_send) {
        stream->to_send = 0;
        port_return_buffer(stream->port, &stream->out);
        /* What is left in the pipe must not reach another stream. */
        if (channel->zc_stream == stream && failed)
            channel_stop_zc(channel);
        if (channel->zc_stream == stream)
            channel->zc_stream = NULL;
    }
    if (stream->watch.events &&
        kvf_port_watch(stream->port->host, &stream->watch, stream_events(stream)))
        kvf_link_break(channel->conn, KVF_ERR_BACKEND, "%s", kvf_last_error());
    return sent > 0;
}

bool stream_flush(struct stream *stream)
{
    return count_sent(stream, send_some(stream));
}

static uint32_t prefix_of(uint32_t kind, uint32_t generation)
{
    return kind << PREFIX_KIND_SHIFT | generation << PREFIX_GENERATION_SHIFT;
}

static char *put_before(char *start, uint32_t prefix)
{
    store_u32(start - PREFIX_BYTES, prefix);
    return start - PREFIX_BYTES;
}

static void queue_frame(struct tcp_channel *channel, size_t length)
{
    struct stream *stream = channel->filling;
    bool is_zc = channel->filling_slot < ZC_SLOTS;
    char *frame = frame_being_filled(channel);
    uint32_t zc = is_zc ? prefix_of(PREFIX_ZC + channel->filling_slot, channel->zc.generation) : 0;
    char *start = put_before(frame, zc | (uint32_t)length);
    if (channel->completions)
        start = put_before(start, prefix_of(PREFIX_COMPLETIONS, channel->peer_generation) |
                                      channel->completions);
    channel->completions = 0;
    if (is_zc) {
        channel->zc.in_flight |= 1U << channel->filling_slot;
        channel->zc_stream = stream;
    }
    if (length > KVF_SHORT_FRAME_BYTES)
        channel->turn++;
    stream->unsent = start;
    stream->to_send = (size_t)(frame + length - start);
}

void tcp_frame_send(void *state, size_t length)
{
    struct tcp_channel *channel = state;
    queue_frame(channel, length);
    stream_flush(channel->filling);
}

/* Only what the socket does not take is copied, to the stream's buffer. */
void tcp_frame_sendv(void *state, size_t length, const struct iovec *parts, size_t count)
{
    struct tcp_channel *channel = state;
    struct stream *stream = channel->filling;
    struct iovec all[1 + KVF_MAX_FRAME_PARTS];
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        all[1 + i] = parts[i];
        bytes += parts[i].iov_len;
    }
    queue_frame(channel, length + bytes);
    all[0] = (struct iovec){stream->unsent, stream->to_send - bytes};
    ssize_t sent = sendmsg(stream->watch.fd,
                           &(struct msghdr){.msg_iov = all, .msg_iovlen = 1 + count}, MSG_NOSIGNAL);
    size_t done = max_u64(sent > 0 ? (size_t)sent : 0, all[0].iov_len);
    if (done < stream->to_send && (sent >= 0 || errno == EAGAIN)) {
        struct iov_cursor rest = iov_seek(all, done);
        iov_copy(&rest, stream->unsent + done, stream->to_send - done, false);
    }
    count_sent(stream, sent);
}

bool tcp_frame_send_from(void *state, const void *frame, size_t length)
{
    struct stream *stream = channel_choose_stream(state, length, false);
    if (!stream || !begin_on(stream, ZC_SLOTS))
        return false;
    tcp_frame_sendv(state, 0, &(struct iovec){(void *)frame, length}, 1);
    return true;
}

void channel_send_completions(struct tcp_channel *channel)
{
    if (tcp_frame_begin(channel, 0, false))
        tcp_frame_send(channel, 0);
}
