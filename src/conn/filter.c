/* Runs a connection's filters. On the wire a filtered frame is its sequence number, as a u64, and
 * then the last filter's output. */
#include "conn/internal.h"

#include <stdlib.h>

#define SEQUENCE_BYTES sizeof(uint64_t)
#define BUFFER_BYTES KVF_FRAME_BYTES(KVF_MAX_PAYLOAD)

struct filter_chain {
    const struct filter_ops *ops[MAX_FILTERS];
    void *states[MAX_FILTERS];
    size_t count, overhead;
    uint64_t frames_sent;
    bool has_received;
    struct span room; /* the transport's, for the frame that has been begun */
    /* Each filter writes where the one before it read. A handler may send while it reads. */
    _Alignas(16) char tx[2][BUFFER_BYTES], rx[2][BUFFER_BYTES];
};

static kvf_status add_filter(struct conn *conn, const struct filter_ops *ops)
{
    if (!conn->filters)
        conn->filters = calloc(1, sizeof *conn->filters);
    struct filter_chain *chain = conn->filters;
    if (!chain)
        return FAIL_NO_MEMORY("a connection's filters");
    assert(chain->count < MAX_FILTERS);
    kvf_status status =
        ops->open ? ops->open(!conn->inbound, &chain->states[chain->count]) : KVF_OK;
    if (status)
        return status;
    size_t overhead = ops->overhead + (chain->count ? 0 : SEQUENCE_BYTES);
    chain->ops[chain->count++] = ops;
    chain->overhead += overhead;
    conn->payload_bytes -= (uint32_t)align_to_line(overhead);
    return KVF_OK;
}

void filters_open(struct conn *conn)
{
    kvf_status status = KVF_OK;
    for (const struct filter_ops *const *row = conn->agent->filters; *row && !status; row++)
        status = (*row)->capability & conn->capabilities ? add_filter(conn, *row) : KVF_OK;
    if (!status)
        return;
    conn_fail_with_last_error(conn, status);
    filters_close(conn);
}

void filters_close(struct conn *conn)
{
    struct filter_chain *chain = conn->filters;
    for (size_t i = 0; chain && i < chain->count; i++) {
        if (chain->ops[i]->close)
            chain->ops[i]->close(chain->states[i]);
    }
    free(chain);
    conn->filters = NULL;
}

char *filters_frame_begin(struct conn *conn, size_t capacity, bool ordered)
{
    struct filter_chain *chain = conn->filters;
    /* No frame may overtake WELCOME, since the initiator opens its filters only then. */
    ordered |= conn->inbound && !chain->has_received;
    chain->room.length = capacity + chain->overhead;
    chain->room.data =
        conn->port->transport.frame_begin(conn->channel, chain->room.length, ordered);
    return chain->room.data ? chain->tx[0] : NULL;
}

void filters_frame_send(struct conn *conn, size_t length)
{
    struct filter_chain *chain = conn->filters;
    struct span last = {chain->room.data + SEQUENCE_BYTES, chain->room.length - SEQUENCE_BYTES};
    uint64_t sequence = chain->frames_sent++;
    for (size_t i = 0; i < chain->count; i++) {
        struct span out =
            i + 1 == chain->count ? last : (struct span){chain->tx[(i + 1) % 2], BUFFER_BYTES};
        kvf_status status = chain->ops[i]->encode(
            chain->states[i], sequence, (struct kvf_bytes){chain->tx[i % 2], length}, &out);
        if (status) {
            conn_fail_with_last_error(conn, status);
            return;
        }
        length = out.length;
    }
    store_u64(chain->room.data, sequence);
    conn->port->transport.frame_send(conn->channel, SEQUENCE_BYTES + length);
}

struct reader filters_decode(struct conn *conn, struct reader frame)
{
    struct filter_chain *chain = conn->filters;
    uint64_t sequence = read_u64(&frame);
    kvf_status status =
        frame.failed ? KVF_FAIL(KVF_ERR_MISMATCH, "a filtered frame is cut short") : KVF_OK;
    for (size_t i = chain->count; !status && i--;) {
        struct span out = {chain->rx[i % 2], BUFFER_BYTES};
        status = chain->ops[i]->decode(chain->states[i], sequence,
                                       (struct kvf_bytes){frame.data, frame.left}, &out);
        frame = (struct reader){.data = (const uint8_t *)out.data, .left = status ? 0 : out.length};
    }
    if (status)
        conn_fail_with_last_error(conn, status);
    chain->has_received = true;
    return status ? (struct reader){0} : frame;
}
