/* Puts messages together again. A message is delivered once, and a late copy of any part of it
 * finds that out before it touches anything. */
#include "spray/engine.h"

#define CELL_WORDS (SPRAY_LONGEST_MESSAGE / CELL / 64 + 1)

struct assembly {
    uint32_t length, order, missing_cells;
    bool ordered;
    uint8_t tag;
    uint64_t cells[CELL_WORDS];
    _Alignas(CACHE_LINE) uint8_t data[];
};

_Static_assert(sizeof(struct assembly) <= BUFFER_OVERHEAD, "a message shares its buffer");

static uint32_t cells_in(size_t bytes)
{
    return (uint32_t)((bytes + CELL - 1) / CELL);
}

/* Returns how many of them were missing. */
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

static void discard(struct spray_connection *connection, size_t slot)
{
    struct assembly *assembly = connection->receiver.assemblies[slot];
    if (assembly)
        buffer_give_back(connection->host, assembly, assembly->length);
    connection->receiver.assemblies[slot] = NULL;
}

static void deliver(struct spray_connection *connection, size_t slot, bool ordered, uint8_t tag,
                    const uint8_t *message, size_t length)
{
    struct receiver *receiver = &connection->receiver;
    receiver->delivered[slot] = true;
    receiver->next_order += ordered;
    connection->config.events->deliver(connection->config.owner, tag, message, length);
    discard(connection, slot);
}

static bool has_turn(const struct receiver *receiver, bool ordered, uint32_t order)
{
    return !ordered || order == receiver->next_order;
}

/* Orders rise with ids, so one pass finds all whose turn has come. */
static void deliver_whole_ones(struct spray_connection *connection)
{
    struct receiver *receiver = &connection->receiver;
    for (size_t i = 0; receiver->held && i < MESSAGES; i++) {
        size_t slot = (receiver->first_open + i) % MESSAGES;
        const struct assembly *whole = receiver->assemblies[slot];
        if (!whole || whole->missing_cells || !has_turn(receiver, whole->ordered, whole->order))
            continue;
        receiver->held--;
        deliver(connection, slot, whole->ordered, whole->tag, whole->data, whole->length);
    }
    while (receiver->delivered[receiver->first_open % MESSAGES])
        receiver->delivered[receiver->first_open++ % MESSAGES] = false;
}

static bool fits(const struct data_header *header, size_t length)
{
    return length && header->message_length <= SPRAY_LONGEST_MESSAGE &&
           header->offset % CELL == 0 && header->offset + length <= header->message_length &&
           (length % CELL == 0 || header->offset + length == header->message_length);
}

static struct assembly *begin(struct spray_host *host, const struct data_header *header,
                              bool ordered)
{
    struct assembly *assembly = buffer_take(host, header->message_length);
    if (!assembly)
        return NULL;
    assembly->length = header->message_length;
    assembly->order = header->order;
    assembly->missing_cells = cells_in(assembly->length);
    assembly->ordered = ordered;
    assembly->tag = header->tag;
    memset(assembly->cells, 0, (assembly->missing_cells / 64 + 1) * sizeof assembly->cells[0]);
    return assembly;
}

enum drop_reason assembly_add(struct spray_connection *connection, const struct data_header *header,
                              bool ordered, const uint8_t *payload, size_t length)
{
    struct receiver *receiver = &connection->receiver;
    size_t slot = header->message % MESSAGES;
    if (!fits(header, length) || header->message >= receiver->first_open + MESSAGES)
        return DROP_DAMAGED;
    if (header->message < receiver->first_open || receiver->delivered[slot])
        return DROP_DUPLICATE;

    struct assembly *assembly = receiver->assemblies[slot];
    if (!assembly && length == header->message_length &&
        has_turn(receiver, ordered, header->order)) {
        deliver(connection, slot, ordered, header->tag, payload, length);
        deliver_whole_ones(connection);
        return DROP_NONE;
    }
    if (!assembly)
        assembly = receiver->assemblies[slot] = begin(connection->host, header, ordered);
    if (!assembly)
        return DROP_NO_MEMORY;
    if (assembly->length != header->message_length)
        return DROP_DAMAGED;
    uint32_t filled = fill_cells(assembly->cells, header->offset / CELL, cells_in(length));
    if (!filled)
        return DROP_DUPLICATE;
    memcpy(assembly->data + header->offset, payload, length);
    assembly->missing_cells -= filled;
    if (!assembly->missing_cells) {
        receiver->held++;
        deliver_whole_ones(connection);
    }
    return DROP_NONE;
}

void assemblies_close(struct spray_connection *connection)
{
    for (size_t slot = 0; slot < MESSAGES; slot++)
        discard(connection, slot);
}
