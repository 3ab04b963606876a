/* The wire format. Every field is little-endian.
 *
 * All     u64 the receiver's id, u32 checksum, u8 magic, u8 kind, u8 flags, u8 path
 * DATA    u64 number, u64 bytes wanted, u32 queue in 1/65536 of the target, u32 order, u64 message,
 * u32 offset, u24 the message's length, u8 tag; then the payload PING    as DATA, with padding for
 * payload ACK     u64 first number, u64 bytes granted, u32 link rate in bytes/ms, u32 room, u16
 * senders, u8 words, u8 samples; u64 words, whose bits tell which numbers from the first on have
 *         arrived; samples of u32 number less the first, and u32 ns that we held it
 *
 * A packet has a new number each time that it is sent, so an acknowledgement names one journey on
 * one path. The other kinds belong to the wires. */
#ifndef KVF_SPRAY_PACKET_H
#define KVF_SPRAY_PACKET_H

#include "base/codec.h"

#define PACKET_MAGIC 0xB7
#define PREFIX_BYTES 16
#define CHECKSUM_AT 8
#define DATA_HEADER_BYTES 56
#define ACK_HEADER_BYTES 44
#define QUEUE_UNITS 65536
#define LONGEST_PACKET 65507

enum packet_kind {
    PACKET_DATA = 1,
    PACKET_PING = 2,
    PACKET_ACK = 3,
    PACKET_OF_THE_WIRE = 16,
};

enum {
    PACKET_WANTS_ACK = 1U << 0,
    PACKET_ORDERED = 1U << 1,
    PACKET_TIMED = 1U << 2, /* a burst's first; the others wait behind their own kind */
};

struct prefix {
    uint64_t id;
    uint8_t kind, flags, path;
};

static inline void prefix_store(uint8_t *to, struct prefix prefix)
{
    store_u64(to, prefix.id);
    store_u32(to + CHECKSUM_AT, 0);
    memcpy(to + 12, (uint8_t[]){PACKET_MAGIC, prefix.kind, prefix.flags, prefix.path}, 4);
}

/* Returns false where this is no packet of ours. */
static inline bool prefix_load(const uint8_t *from, size_t length, struct prefix *prefix_out)
{
    if (length < PREFIX_BYTES || from[12] != PACKET_MAGIC)
        return false;
    *prefix_out = (struct prefix){load_u64(from), from[13], from[14], from[15]};
    return true;
}

struct data_header {
    uint64_t number, wanted, message;
    uint32_t queue, order, offset, message_length;
    uint8_t tag;
};

static inline void data_header_store(uint8_t *packet, const struct data_header *header)
{
    store_u64(packet + 16, header->number);
    store_u64(packet + 24, header->wanted);
    store_u32(packet + 32, header->queue);
    store_u32(packet + 36, header->order);
    store_u64(packet + 40, header->message);
    store_u32(packet + 48, header->offset);
    store_u32(packet + 52, header->message_length | (uint32_t)header->tag << 24);
}

static inline struct data_header data_header_load(const uint8_t *packet)
{
    return (struct data_header){.number = load_u64(packet + 16),
                                .wanted = load_u64(packet + 24),
                                .queue = load_u32(packet + 32),
                                .order = load_u32(packet + 36),
                                .message = load_u64(packet + 40),
                                .offset = load_u32(packet + 48),
                                .message_length = load_u32(packet + 52) & 0xFFFFFF,
                                .tag = packet[55]};
}

struct ack_header {
    uint64_t first, granted;
    uint32_t bytes_per_ms, room;
    uint16_t senders;
    uint8_t words, samples;
};

static inline void ack_header_store(uint8_t *packet, const struct ack_header *header)
{
    store_u64(packet + 16, header->first);
    store_u64(packet + 24, header->granted);
    store_u32(packet + 32, header->bytes_per_ms);
    store_u32(packet + 36, header->room);
    store_u32(packet + 40,
              header->senders | (uint32_t)header->words << 16 | (uint32_t)header->samples << 24);
}

static inline struct ack_header ack_header_load(const uint8_t *packet)
{
    return (struct ack_header){.first = load_u64(packet + 16),
                               .granted = load_u64(packet + 24),
                               .bytes_per_ms = load_u32(packet + 32),
                               .room = load_u32(packet + 36),
                               .senders = (uint16_t)load_u32(packet + 40),
                               .words = packet[42],
                               .samples = packet[43]};
}

#endif
