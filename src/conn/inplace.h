/* Payloads that a transport moves straight between the network and registered memory. It has that
 * memory for one call, under the regions' read lock, so cancelling, fencing and deregistering have
 * nothing to take back from it. */
#ifndef KVF_CONN_INPLACE_H
#define KVF_CONN_INPLACE_H

#include "conn/conn.h"

/* Sends the frame that has been begun: `head_bytes` of it, and then the blocks. Returns false, and
 * does nothing, where they had better be gathered. Call it under the read lock. */
bool inplace_send(struct conn *conn, size_t head_bytes, const struct span *spans, size_t count,
                  uint64_t bytes);

/* Whether a payload in that many blocks is received faster in place than scattered. */
bool inplace_suits(size_t count, uint64_t bytes);

/* Whether the transport still holds all that it has read, so that the frame may be declined. */
static inline bool inplace_may_decline(const struct kvf_partial_frame *frame)
{
    return frame->received == frame->start.length;
}

/* The bytes of the payload, which begins at `head_bytes`, that earlier calls have put in place. */
static inline size_t inplace_bytes_done(const struct kvf_partial_frame *frame, size_t head_bytes)
{
    return inplace_may_decline(frame) ? 0 : frame->received - head_bytes;
}

/* Fills the blocks, which stand for the frame from `position` on, with what has arrived. Returns
 * whether that completes the frame. Call it under the read lock. */
bool inplace_receive(const struct kvf_partial_frame *frame, size_t position,
                     const struct span *spans, size_t count);

#endif
