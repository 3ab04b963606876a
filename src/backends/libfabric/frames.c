/* Frames, each delivered once whatever paths fail. They are numbered, and kept until the peer has
 * acknowledged them, since a send's completion proves no delivery. */
#include "backends/libfabric/backend.h"

#define WINDOW_BYTES (4 * MIB)
/* Every message carries an ACK. A receiver sends one for its own sake only after this much. */
#define ACK_FRAMES (WINDOW_FRAMES / 4)
#define ACK_BYTES (WINDOW_BYTES / 4)
/* Sends in flight. A NIC holds a buffer for an RTT, and a socket only until it has room. */
#define HARDWARE_SENDS 32
#define KERNEL_SENDS 4
#define SILENT_PINGS 5 /* about half a second */

struct early_frame {
    struct list node;
    uint32_t sequence;
    size_t length;
    char data[];
};

static uint32_t in_window(const struct channel *channel)
{
    return channel->next_sequence - channel->acked;
}

static uint64_t shift_right(uint64_t bits, unsigned count)
{
    return count < 64 ? bits >> count : 0;
}

void *frame_begin(void *state, size_t capacity, bool ordered)
{
    struct channel *channel = state;
    struct port *port = channel->port;
    unsigned most_sends = port->backend->has_hardware ? HARDWARE_SENDS : KERNEL_SENDS;
    /* shm completes sends in order, so a frozen peer holds up those that others acknowledged. */
    unsigned sends = (unsigned)min_u64(channel->sends, in_window(channel));
    if (!channel->has_ended && (channel->unsent || in_window(channel) == WINDOW_FRAMES ||
                                channel->window_bytes >= WINDOW_BYTES || sends >= most_sends))
        return NULL;
    if (channel->filling)
        buffer_drop(port, channel->filling);
    channel->filling = buffer_borrow(port, HEADER_BYTES + capacity);
    if (!channel->filling) {
        kvf_link_break(channel->link, KVF_ERR_NO_MEMORY, "%s", kvf_last_error());
        return NULL;
    }
    port->borrowed_ns = now_of(port);
    channel->filling_is_ordered = ordered;
    return channel->filling->data + HEADER_BYTES;
}

void frame_send(void *state, size_t length)
{
    struct channel *channel = state;
    if (channel->has_ended)
        return;
    channel->unsent |= UINT64_C(1) << in_window(channel);
    channel->window[channel->next_sequence++ % WINDOW_FRAMES] =
        (struct sent_frame){channel->filling, (uint32_t)length, channel->filling_is_ordered, NULL};
    channel->window_bytes += length;
    channel->filling = NULL;
    if (!frames_flush(channel))
        channel_wake(channel);
    port_tick_by(channel->port, now_of(channel->port) + TICK_NS);
}

static bool post(struct channel *channel, uint32_t sequence)
{
    struct sent_frame *frame = &channel->window[sequence % WINDOW_FRAMES];
    struct buffer *buffer = frame->buffer;
    struct path *path = path_for_frames(channel);
    if (path && buffer_register(buffer, path->rail)) {
        channel_end(channel, KVF_ERR_BACKEND, "%s", kvf_last_error());
        return false;
    }
    /* A peer that is not reading would keep operations that other peers need. */
    bool is_open = path && path->unanswered_pings < SILENT_PINGS;
    struct operation *operation = is_open ? operation_begin(path, &path->receiver) : NULL;
    if (!operation)
        return false;
    /* An earlier send may still be reading the header. */
    bool is_first = !frame->path;
    if (is_first)
        header_store(path,
                     (struct header){.kind = MESSAGE_FRAME,
                                     .sequence = sequence,
                                     .flags = frame->is_ordered ? FLAG_ORDERED : 0},
                     buffer->data);
    operation->frame = buffer;
    operation->sequence = sequence;
    if (!operation_posted(operation,
                          fi_send(path->rail->sender.ep, buffer->data, HEADER_BYTES + frame->length,
                                  descriptor_of(buffer->regions[path->rail->slot]),
                                  path->receiver.address, &operation->context)))
        return false;
    if (is_first)
        frames_ack_sent(channel);
    frame->path = path;
    buffer->references++;
    channel->sends++;
    /* The paths take turns when they are equally busy. */
    list_remove(&path->node);
    list_append(&channel->paths, &path->node);
    return true;
}

static bool ack_is_due(const struct channel *channel)
{
    uint32_t untold = channel->received - channel->told;
    return !channel->has_ended && untold &&
           (untold >= ACK_FRAMES || channel->untold_bytes >= ACK_BYTES);
}

bool frames_flush(struct channel *channel)
{
    while (channel->unsent) {
        unsigned index = (unsigned)__builtin_ctzll(channel->unsent);
        if (!post(channel, channel->acked + index))
            return false;
        channel->unsent &= ~(UINT64_C(1) << index);
    }
    if (!ack_is_due(channel))
        return true;
    struct path *path = path_for_frames(channel);
    return path_send_control(path, path, (struct header){.kind = MESSAGE_ACK});
}

void frames_ack_sent(struct channel *channel)
{
    if (channel->told != channel->received)
        channel->untold_bytes = 0;
    channel->told = channel->received;
}

void frame_done(struct operation *operation, int error)
{
    struct channel *channel = operation->path->channel;
    uint32_t index = operation->sequence - channel->acked;
    channel->sends--;
    buffer_drop(channel->port, operation->frame);
    if (error && index < in_window(channel))
        channel->unsent |= UINT64_C(1) << index;
}

void frames_retransmit(struct channel *channel, const struct path *path)
{
    for (uint32_t i = 0; i < in_window(channel); i++) {
        if (!path || channel->window[(channel->acked + i) % WINDOW_FRAMES].path == path)
            channel->unsent |= UINT64_C(1) << i;
    }
    channel_wake(channel);
}

void frames_take_ack(struct channel *channel, uint32_t ack)
{
    uint32_t count = ack - channel->acked;
    if (!count || count > in_window(channel))
        return;
    for (; channel->acked != ack; channel->acked++) {
        const struct sent_frame *frame = &channel->window[channel->acked % WINDOW_FRAMES];
        channel->window_bytes -= frame->length;
        buffer_drop(channel->port, frame->buffer);
    }
    channel->unsent = shift_right(channel->unsent, count);
    channel->stuck_ticks = 0;
}

static void deliver(const struct channel *channel, const void *frame, size_t length)
{
    if (channel->link && !channel->has_ended)
        kvf_link_receive(channel->link, frame, length);
}

static void hold(struct channel *channel, uint32_t sequence, struct kvf_bytes frame)
{
    struct early_frame *early = malloc(sizeof *early + frame.length);
    if (!early) {
        channel_end(channel, KVF_ERR_NO_MEMORY, "out of memory for a frame that came early");
        return;
    }
    early->sequence = sequence;
    early->length = frame.length;
    memcpy(early->data, frame.data, frame.length);
    list_append(&channel->early, &early->node);
}

static void deliver_if_held(struct channel *channel, uint32_t sequence)
{
    LIST_FOR_EACH (node, &channel->early) {
        struct early_frame *early = CONTAINER_OF(node, struct early_frame, node);
        if (early->sequence == sequence) {
            list_remove(node);
            deliver(channel, early->data, early->length);
            free(early);
            return;
        }
    }
}

void frames_receive(struct channel *channel, const struct header *header, struct kvf_bytes frame)
{
    uint32_t index = header->sequence - channel->received;
    if (index >= WINDOW_FRAMES || channel->arrived >> index & 1)
        return; /* a duplicate */
    channel->arrived |= UINT64_C(1) << index;
    channel->untold_bytes += frame.length;
    if (index && (header->flags & FLAG_ORDERED)) {
        hold(channel, header->sequence, frame);
        return;
    }
    /* The answer to this frame then acknowledges it. */
    if (!index) {
        channel->received++;
        channel->arrived >>= 1;
    }
    deliver(channel, frame.data, frame.length);
    while (channel->arrived & 1) {
        channel->arrived >>= 1;
        deliver_if_held(channel, channel->received++);
    }
    if (ack_is_due(channel))
        channel_wake(channel);
}

void frames_drop(struct channel *channel)
{
    frames_take_ack(channel, channel->next_sequence);
}

void frames_free(struct channel *channel)
{
    frames_drop(channel);
    if (channel->filling)
        buffer_drop(channel->port, channel->filling);
    for (struct list *node; (node = list_pop(&channel->early));)
        free(CONTAINER_OF(node, struct early_frame, node));
}
