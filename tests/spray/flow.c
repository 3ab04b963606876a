/* What the two ends of a flow send and check. */
#include "simulation.h"
#include "support/testing.h"

#define PLACED_CELL (4 * KIB)
#define LABEL_BYTES 16 /* a message's serial, and its turn if it is ordered */

enum {
    CELL_EMPTY,
    CELL_FILLED,
    CELL_HANDED_BACK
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
    uint8_t *message = spray_message_begin(flow->sender.connection, length);
    if (!message)
        return false;
    if (flow->messages_sent == flow->most_messages) {
        uint8_t *times = realloc(flow->times_arrived, flow->most_messages += 1024);
        require(times);
        flow->times_arrived = times;
    }
    uint64_t serial = flow->messages_sent++;
    flow->times_arrived[serial] = 0;
    write_message(message, length, serial, ordered ? ++flow->ordered_sent : 0);
    spray_message_send(flow->sender.connection, length, ordered, (uint8_t)serial);
    flow->queued += length;
    return true;
}

static bool feed_placement(struct flow *flow)
{
    struct placement *placement = flow->placements;
    while (placement->is_out) {
        if (++placement == flow->placements + COUNT_OF(flow->placements))
            return false;
    }
    *placement = (struct placement){
        .parcel.lengths = placement->lengths, .address = flow->queued, .is_out = true};
    uint32_t *count = &placement->parcel.block_count;
    while (*count < COUNT_OF(placement->lengths) && flow->queued < flow->bytes) {
        size_t length = PLACED_CELL * (1 + random_below(&flow->simulation->network.random, 40));
        flow->queued += placement->lengths[(*count)++] =
            min_u64(length, flow->bytes - flow->queued);
    }
    spray_place(flow->sender.connection, &placement->parcel);
    return true;
}

void flow_feed(struct flow *flow)
{
    bool placed = flow->simulation->workload.placed;
    while (flow->queued < flow->bytes && (placed ? feed_placement(flow) : feed_message(flow))) {
    }
}

void flow_start(struct flow *flow, uint64_t bytes)
{
    flow->bytes += bytes;
    flow->started_ns = flow->simulation->network.now_ns;
    flow->sender.due_ns = 0;
    if (!flow->simulation->workload.placed)
        return;
    require(!flow->cell_states);
    flow->cell_states = calloc(bytes / PLACED_CELL, 1);
    require(flow->cell_states);
}

void flow_take_placed(struct flow *flow, const struct datagram *datagram)
{
    if (datagram->generation != flow->generations[datagram->path])
        return;
    uint8_t *cells = flow->cell_states + datagram->address / PLACED_CELL;
    for (size_t i = 0; i < datagram->wire_length / PLACED_CELL; i++) {
        assert_int_not_equal(cells[i], CELL_HANDED_BACK);
        cells[i] = CELL_FILLED;
    }
    spray_receive_placed(flow->receiver.connection, datagram->path, datagram->immediate,
                         datagram->wire_length, datagram->arrived_ns);
}

static void placed(void *owner, struct spray_parcel *parcel)
{
    struct flow *flow = ((struct end *)owner)->flow;
    struct placement *placement = CONTAINER_OF(parcel, struct placement, parcel);
    size_t bytes = 0;
    for (size_t i = 0; i < parcel->block_count; i++)
        bytes += placement->lengths[i];
    uint8_t *cells = flow->cell_states + placement->address / PLACED_CELL;
    assert_int_equal(count_bytes(cells, bytes / PLACED_CELL, CELL_FILLED), bytes / PLACED_CELL);
    memset(cells, CELL_HANDED_BACK, bytes / PLACED_CELL);
    placement->is_out = false;
    arrive(flow, bytes);
}

static void fence(void *owner, unsigned path)
{
    struct flow *flow = ((struct end *)owner)->flow;
    flow->fences++;
    flow->fences_due[path / 64] |= UINT64_C(1) << path % 64;
}

const struct spray_events flow_events = {deliver, placed, fence};
