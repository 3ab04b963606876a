/* What the two ends of a flow send and check. */
#include "simulation.h"
#include "support/testing.h"

#define WRITE_CELL (4 * KIB)
#define LABEL_BYTES 16 /* a message's serial, and its turn if it is ordered */

enum {
    CELL_EMPTY,
    CELL_FILLED,
    CELL_COMPLETED
};

static uint64_t word_at(uint64_t serial, size_t offset)
{
    return (serial << 24) + offset + 0x0101010101010101;
}

static void write_message(uint8_t *message, size_t length, uint64_t serial, uint64_t turn)
{
    store_u64(message, serial);
    store_u64(message + 8, turn);
    size_t at = LABEL_BYTES;
    for (; at + 8 <= length; at += 8)
        store_u64(message + at, word_at(serial, at));
    memset(message + at, (uint8_t)serial, length - at);
}

static void arrive(struct flow *flow, uint64_t bytes)
{
    flow->arrived += bytes;
    assert_true(flow->arrived <= flow->bytes);
    if (flow->arrived == flow->bytes)
        flow->finished_ns = flow->simulation->network.now_ns;
}

static void deliver(void *owner, uint8_t tag, const void *data, size_t length)
{
    struct flow *flow = ((struct end *)owner)->flow;
    const uint8_t *message = data;
    uint64_t serial = load_u64(message);
    uint64_t turn = load_u64(message + 8);
    require(serial < flow->messages_sent && tag == (uint8_t)serial);
    assert_int_equal(flow->times_arrived[serial]++, 0);
    if (turn)
        assert_int_equal(turn, ++flow->ordered_arrived);
    size_t at = LABEL_BYTES;
    uint64_t wrong = 0;
    for (; at + 8 <= length; at += 8)
        wrong |= load_u64(message + at) ^ word_at(serial, at);
    assert_int_equal(wrong, 0);
    assert_int_equal(count_bytes(message + at, length - at, (uint8_t)serial), length - at);
    arrive(flow, length);
}

static bool feed_message(struct flow *flow)
{
    uint64_t *random = &flow->simulation->network.random;
    uint64_t length = flow->simulation->workload.message_bytes;
    bool ordered = !length && random_below(random, 2);
    if (!length)
        length =
            LABEL_BYTES + random_below(random, random_below(random, 4) ? 3000 : KVF_MAX_PAYLOAD);
    uint64_t left = flow->bytes - flow->queued;
    length = left < length + LABEL_BYTES ? left : length;
    uint8_t *message = spray_message_begin(flow->sender.conn, length);
    if (!message)
        return false;
    if (flow->messages_sent == flow->message_capacity) {
        uint8_t *times = realloc(flow->times_arrived, flow->message_capacity += 1024);
        require(times);
        flow->times_arrived = times;
    }
    uint64_t serial = flow->messages_sent++;
    flow->times_arrived[serial] = 0;
    write_message(message, length, serial, ordered ? ++flow->ordered_sent : 0);
    spray_message_send(flow->sender.conn, length, ordered, (uint8_t)serial);
    flow->queued += length;
    return true;
}

static bool feed_write(struct flow *flow)
{
    struct rdma_write *write = flow->writes;
    while (write->is_posted) {
        if (++write == flow->writes + COUNT_OF(flow->writes))
            return false;
    }
    *write = (struct rdma_write){
        .request.lengths = write->lengths, .address = flow->queued, .is_posted = true};
    uint32_t *count = &write->request.block_count;
    while (*count < COUNT_OF(write->lengths) && flow->queued < flow->bytes) {
        size_t length = WRITE_CELL * (1 + random_below(&flow->simulation->network.random, 40));
        flow->queued += write->lengths[(*count)++] = min_u64(length, flow->bytes - flow->queued);
    }
    spray_write(flow->sender.conn, &write->request);
    return true;
}

void flow_feed(struct flow *flow)
{
    bool uses_writes = flow->simulation->workload.uses_writes;
    while (flow->queued < flow->bytes && (uses_writes ? feed_write(flow) : feed_message(flow))) {
    }
}

void flow_start(struct flow *flow, uint64_t bytes)
{
    flow->bytes += bytes;
    flow->started_ns = flow->simulation->network.now_ns;
    flow->sender.due_ns = 0;
    if (!flow->simulation->workload.uses_writes)
        return;
    require(!flow->cell_states);
    flow->cell_states = calloc(bytes / WRITE_CELL, 1);
    require(flow->cell_states);
}

void flow_receive_write(struct flow *flow, const struct datagram *datagram)
{
    if (datagram->generation != flow->generations[datagram->path])
        return;
    uint8_t *cells = flow->cell_states + datagram->address / WRITE_CELL;
    for (size_t i = 0; i < datagram->wire_length / WRITE_CELL; i++) {
        assert_int_not_equal(cells[i], CELL_COMPLETED);
        cells[i] = CELL_FILLED;
    }
    spray_receive_write(flow->receiver.conn, datagram->path, datagram->immediate,
                        datagram->wire_length, datagram->arrived_ns);
}

static void write_done(void *owner, struct spray_send_request *request)
{
    struct flow *flow = ((struct end *)owner)->flow;
    struct rdma_write *write = CONTAINER_OF(request, struct rdma_write, request);
    size_t bytes = 0;
    for (size_t i = 0; i < request->block_count; i++)
        bytes += write->lengths[i];
    uint8_t *cells = flow->cell_states + write->address / WRITE_CELL;
    assert_int_equal(count_bytes(cells, bytes / WRITE_CELL, CELL_FILLED), bytes / WRITE_CELL);
    memset(cells, CELL_COMPLETED, bytes / WRITE_CELL);
    write->is_posted = false;
    arrive(flow, bytes);
}

static void fence(void *owner, unsigned path)
{
    struct flow *flow = ((struct end *)owner)->flow;
    flow->fences++;
    flow->fences_due[path / 64] |= UINT64_C(1) << path % 64;
}

const struct spray_events flow_events = {deliver, write_done, fence};
