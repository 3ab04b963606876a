/* Filters change each frame of an established connection on its way to and from the transport. */
#ifndef KVF_CONN_FILTER_H
#define KVF_CONN_FILTER_H

#include "device/host/copy.h"

#include <kvferry/backend.h>

#define MAX_FILTERS 4

/* A connection uses those that both sides announce: in the table's order to send, and in reverse to
 * receive. Frames overtake each other, so each has a sequence number, counted in each direction. */
struct filter_ops {
    uint64_t capability; /* its bit in the handshake */
    size_t overhead;     /* the most that encoding adds to a frame; up to 256 */

    /* Optional, as a pair. */
    kvf_status (*open)(bool is_initiator, void **state_out);
    void (*close)(void *state);

    /* out->length comes as the room that there is, and leaves as the length of the result. The
     * input to `decode` is a peer's, and may change during the call. An error ends the connection.
     */
    kvf_status (*encode)(void *state, uint64_t sequence, struct kvf_bytes in, struct span *out);
    kvf_status (*decode)(void *state, uint64_t sequence, struct kvf_bytes in, struct span *out);
};

#endif
