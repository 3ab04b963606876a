/* Reassembles messages. Each is delivered once, and a late duplicate is dropped before it is
 * copied. */
#include "spray/engine.h"

#define CELL_WORDS (SPRAY_MAX_MESSAGE_BYTES / CELL / 64 + 1)

struct reassembly {
    uint32_t length, order, missing_cells;
    bool ordered;
    uint8_t tag;
    uint64_t cells[CELL_WORDS];
    _Alignas(CACHE_LINE) uint8_t data[];
};

_Static_assert(sizeof(struct reassembly) <= BUFFER_OVERHEAD, "a message shares its buffer");

static uint32_t cells_in(size_t bytes)
{
    return (uint32_t)((bytes + CELL - 1) / CELL);
}

/* Marks the cells as received. Returns how many of them were missing. */
static uint32_t fill_cells(uint64_t *cells, uint32_t first, uint32_t count)
{
    uint32_t filled = 0;
    for (uint32_t at = first, end = first + count, run; at < end; at += run) {
        run = (uint32_t)min_u64(64 - at % 64, end - at);
        uint64_t mask = (run == 64 ? UINT64_MAX : (UINT64_C(1) << run) - 1) << at % 64;
        filled +=
            cells[at / 64] & mask ? (uint32_t)__builtin_popcountll(mask & ~cells[at / 64]) : run;
        cells[at / 64] |= mask;
    }
    return filled;
}

static void discard(struct spray_conn *conn, size_t slot)
{
    struct reassembly *reassembly = conn->receiver.reassemblies[slot];
    if (reassembly)
        buffer_put(conn->host, reassembly, reassembly->length);
    conn->receiver.reassemblies[slot] = NULL;
}

static void deliver(struct spray_conn *conn, size_t slot, bool ordered, uint8_t tag,
                    const uint8_t *message, size_t length)
{
    struct receiver *receiver = &conn->receiver;
    receiver->delivered[slot] = true;
    receiver->next_order += ordered;
    conn->config.events.deliver(conn->config.owner, tag, message, length);
    discard(conn, slot);
}

static bool is_in_order(const struct receiver *receiver, bool ordered, uint32_t order)
{
    return !ordered || order == receiver->next_order;
}

/* Delivers the complete messages that are next in order. Order rises with id, so one pass does. */
static void deliver_complete(struct spray_conn *conn)
{
    struct receiver *receiver = &conn->receiver;
    for (size_t i = 0; receiver->held && i < MAX_OPEN_MESSAGES; i++) {
        size_t slot = (receiver->first_open + i) % MAX_OPEN_MESSAGES;
        const struct reassembly *whole = receiver->reassemblies[slot];
        if (!whole || whole->missing_cells || !is_in_order(receiver, whole->ordered, whole->order))
            continue;
        receiver->held--;
        deliver(conn, slot, whole->ordered, whole->tag, whole->data, whole->length);
    }
    while (receiver->delivered[receiver->first_open % MAX_OPEN_MESSAGES])
        receiver->delivered[receiver->first_open++ % MAX_OPEN_MESSAGES] = false;
}

static bool fits(const struct data_header *header, size_t length)
{
    return length && header->message_length <= SPRAY_MAX_MESSAGE_BYTES &&
           header->offset % CELL == 0 && header->offset + length <= header->message_length &&
           (length % CELL == 0 || header->offset + length == header->message_length);
}

static struct reassembly *begin(struct spray_host *host, const struct data_header *header,
                                bool ordered)
{
    struct reassembly *reassembly = buffer_get(host, header->message_length);
    if (!reassembly)
        return NULL;
    reassembly->length = header->message_length;
    reassembly->order = header->order;
    reassembly->missing_cells = cells_in(reassembly->length);
    reassembly->ordered = ordered;
    reassembly->tag = header->tag;
    memset(reassembly->cells, 0,
           (reassembly->missing_cells / 64 + 1) * sizeof reassembly->cells[0]);
    return reassembly;
}

enum kvf_drop_reason reassembly_add(struct spray_conn *conn, const struct data_header *header,
                                    bool ordered, const uint8_t *payload, size_t length)
{
    struct receiver *receiver = &conn->receiver;
    size_t slot = header->message % MAX_OPEN_MESSAGES;
    if (!fits(header, length) || header->message >= receiver->first_open + MAX_OPEN_MESSAGES)
        return KVF_DROP_DAMAGED;
    if (header->message < receiver->first_open || receiver->delivered[slot])
        return KVF_DROP_DUPLICATE;

    struct reassembly *reassembly = receiver->reassemblies[slot];
    if (!reassembly && length == header->message_length &&
        is_in_order(receiver, ordered, header->order)) {
        deliver(conn, slot, ordered, header->tag, payload, length);
        deliver_complete(conn);
        return KVF_DROP_NONE;
    }
    if (!reassembly)
        reassembly = receiver->reassemblies[slot] = begin(conn->host, header, ordered);
    if (!reassembly)
        return KVF_DROP_NO_MEMORY;
    if (reassembly->length != header->message_length)
        return KVF_DROP_DAMAGED;
    uint32_t filled = fill_cells(reassembly->cells, header->offset / CELL, cells_in(length));
    if (!filled)
        return KVF_DROP_DUPLICATE;
    memcpy(reassembly->data + header->offset, payload, length);
    reassembly->missing_cells -= filled;
    if (!reassembly->missing_cells) {
        receiver->held++;
        deliver_complete(conn);
    }
    return KVF_DROP_NONE;
}

void reassemblies_close(struct spray_conn *conn)
{
    for (size_t slot = 0; slot < MAX_OPEN_MESSAGES; slot++)
        discard(conn, slot);
}
