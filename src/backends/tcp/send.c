/* Sending a channel's frames: over its streams in turn, and the large ones from lent slots. */
#include "backends/tcp/tcp.h"
#include "relay/relay.h"
#include "sys/clock.h"

#include <sys/epoll.h>

#define SHORTEST_LENT_FRAME (100 * KIB)
#define FRAMES_BEFORE_LENDING 16 /* opening a lender costs what it saves on about as many */
#define IDLE_LENDER_NS SECOND

_Static_assert(FRAME_START + LONGEST_FRAME <= SLOT_BYTES, "a frame fits a slot");

void channel_stop_lending(struct tcp_channel *channel)
{
    lender_close(&channel->lender);
    for (size_t i = 0; i < MOST_LENDERS; i++) {
        if (channel->port->lenders[i] == channel)
            channel->port->lenders[i] = NULL;
    }
}

static bool start_lending(struct tcp_channel *channel)
{
    if (++channel->large_frames < FRAMES_BEFORE_LENDING)
        return false;
    channel->large_frames = 0;
    for (size_t i = 0; i < MOST_LENDERS; i++) {
        struct tcp_channel **place = &channel->port->lenders[i];
        if (*place && !(*place)->lending && clock_ns() - (*place)->lender.used_ns >= IDLE_LENDER_NS)
            channel_stop_lending(*place);
        if (!*place) {
            *place = lender_open(&channel->lender) ? channel : NULL;
            return *place;
        }
    }
    return false;
}

/* LENDING_SLOTS where the frame is to be copied. */
static unsigned choose_slot(struct tcp_channel *channel, size_t capacity)
{
    if (capacity < SHORTEST_LENT_FRAME || channel->lending || channel->port->cannot_lend ||
        !(channel->lender.slots || start_lending(channel)))
        return LENDING_SLOTS;
    channel->lender.used_ns = clock_ns();
    return lender_free_slot(&channel->lender);
}

static char *frame_being_filled(const struct tcp_channel *channel)
{
    if (channel->filling_slot == LENDING_SLOTS)
        return channel->filling->out + FRAME_START;
    return channel->lender.slots + channel->filling_slot * SLOT_BYTES + FRAME_START;
}

void *tcp_frame_begin(void *state, size_t capacity, bool ordered)
{
    struct tcp_channel *channel = state;
    /* The first stream takes only ordered and short frames, so that they queue behind no bulk. */
    bool may_take_first =
        ordered || capacity <= 2 * SHORT_FRAME_BYTES || channel->stream_count == 1;
    unsigned others = channel->stream_count - 1;
    for (unsigned i = !may_take_first; i <= (ordered ? 0 : others); i++) {
        struct stream *stream = channel->streams[i ? 1 + (channel->turn + i) % others : 0];
        if (stream->to_send)
            continue;
        channel->filling = stream;
        channel->filling_slot = choose_slot(channel, capacity);
        bool is_lent = channel->filling_slot < LENDING_SLOTS;
        /* A card or another core reads a slot, and not this core. */
        link_set_reader_distant(channel->link, is_lent);
        if (!is_lent && !stream->out)
            stream->out = stream_borrow_buffer(stream);
        return is_lent || stream->out ? frame_being_filled(channel) : NULL;
    }
    return NULL;
}

static ssize_t send_some(struct stream *stream)
{
    struct tcp_channel *channel = stream->channel;
    if (channel->lending == stream && !stream->port->cannot_lend) {
        ssize_t sent =
            lender_send(&channel->lender, stream->watch.fd, stream->unsent, stream->to_send);
        if (sent >= 0 || errno != EOPNOTSUPP)
            return sent;
        stream->port->cannot_lend = true;
        kvf_log(KVF_LOG_INFO, "TCP copies its frames, since vmsplice() or splice() is denied");
    }
    return send(stream->watch.fd, stream->unsent, stream->to_send, MSG_NOSIGNAL);
}

bool stream_flush(struct stream *stream)
{
    struct tcp_channel *channel = stream->channel;
    ssize_t sent = send_some(stream);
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
        if (channel->lending == stream && failed)
            channel_stop_lending(channel);
        if (channel->lending == stream)
            channel->lending = NULL;
    }
    if (stream->watch.events && kvf_port_watch(stream->port->host, &stream->watch,
                                               EPOLLIN | (stream->to_send ? EPOLLOUT : 0)))
        kvf_link_break(channel->link, KVF_ERR_BACKEND, "%s", kvf_last_error());
    return sent > 0;
}

static char *put_before(char *start, uint32_t kind, uint32_t value)
{
    store_u32(start - PREFIX_BYTES, kind << PREFIX_KIND_SHIFT | value);
    return start - PREFIX_BYTES;
}

void tcp_frame_send(void *state, size_t length)
{
    struct tcp_channel *channel = state;
    struct stream *stream = channel->filling;
    bool is_lent = channel->filling_slot < LENDING_SLOTS;
    char *frame = frame_being_filled(channel);
    char *start =
        put_before(frame, is_lent ? PREFIX_LENT + channel->filling_slot : 0, (uint32_t)length);
    if (channel->receipts)
        start = put_before(start, PREFIX_RECEIPTS, channel->receipts);
    channel->receipts = 0;
    if (is_lent) {
        channel->lender.lent |= 1U << channel->filling_slot;
        channel->lending = stream;
    }
    if (length > SHORT_FRAME_BYTES)
        channel->turn++;
    stream->unsent = start;
    stream->to_send = (size_t)(frame + length - start);
    stream_flush(stream);
}

void channel_send_receipts(struct tcp_channel *channel)
{
    if (tcp_frame_begin(channel, 0, false))
        tcp_frame_send(channel, 0);
}
