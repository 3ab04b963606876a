#include "conn/inplace.h"

/* The kernel's copy fetches nothing ahead, so on shorter blocks it loses more than it saves. */
#define MIN_SENT_BLOCK_BYTES (32 * KIB)
#define MIN_RECEIVED_BLOCK_BYTES (3 * KIB)

_Static_assert(KVF_MAX_PAYLOAD / MIN_SENT_BLOCK_BYTES <= KVF_MAX_FRAME_PARTS, "the parts fit");

bool inplace_send(struct conn *conn, size_t head_bytes, const struct span *spans, size_t count,
                  uint64_t bytes)
{
    const struct kvf_carrier_ops *transport = &conn->port->transport;
    if (!transport->frame_sendv || conn->filters || conn->reader_is_distant ||
        bytes < count * MIN_SENT_BLOCK_BYTES)
        return false;
    struct iovec parts[KVF_MAX_FRAME_PARTS];
    for (size_t i = 0; i < count; i++)
        parts[i] = (struct iovec){spans[i].data, spans[i].length};
    transport->frame_sendv(conn->channel, head_bytes, parts, count);
    return true;
}

bool inplace_suits(size_t count, uint64_t bytes)
{
    return bytes >= count * MIN_RECEIVED_BLOCK_BYTES;
}

bool inplace_receive(const struct kvf_partial_frame *frame, size_t position,
                     const struct span *spans, size_t count)
{
    struct iovec parts[KVF_MAX_FRAME_PARTS];
    size_t used = 0;
    for (const struct span *span = spans; span < spans + count && used < COUNT_OF(parts);
         position += span++->length) {
        size_t past = min_u64(frame->received - min_u64(position, frame->received), span->length);
        if (past && inplace_may_decline(frame))
            memcpy(span->data, (const char *)frame->start.data + position, past);
        if (past < span->length)
            parts[used++] = (struct iovec){span->data + past, span->length - past};
    }
    return frame->received + frame->read(frame->context, parts, used) == frame->length;
}
