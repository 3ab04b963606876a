/* The engine's packets: DATA, PING and ACK. docs/spray.md has the layouts.
 *
 * As in QUIC, a retransmission gets a new packet number, so an ACK names one transmission on one
 * path. */
#ifndef KVF_SPRAY_PACKET_H
#define KVF_SPRAY_PACKET_H

#include "base/codec.h"

#define PACKET_MAGIC 0xB7
#define PREFIX_BYTES 16
#define CHECKSUM_AT 8
#define DATA_HEADER_BYTES 56
#define ACK_HEADER_BYTES 44
#define QUEUE_UNITS 65536
#define MAX_PACKET_BYTES 65507

enum packet_kind {
    PACKET_DATA = 1,
    PACKET_PING = 2,
    PACKET_ACK = 3,
    PACKET_FIRST_CONTROL = 16,
};

enum {
    PACKET_ACK_ELICITING = 1U << 0,
    PACKET_ORDERED = 1U << 1,
    PACKET_TIMED = 1U << 2, /* asks for an RTT sample; only a burst's first packet does */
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

/* Returns false if the bytes are no SPRAY packet. */
static inline bool prefix_load(const uint8_t *from, size_t length, struct prefix *prefix_out)
{
    if (length < PREFIX_BYTES || from[12] != PACKET_MAGIC)
        return false;
    *prefix_out = (struct prefix){load_u64(from), from[13], from[14], from[15]};
    return true;
}

struct data_header {
    uint64_t number, demand, message;
    uint32_t queue_ratio, order, offset, message_length;
    uint8_t tag;
};

static inline void data_header_store(uint8_t *packet, const struct data_header *header)
{
    store_u64(packet + 16, header->number);
    store_u64(packet + 24, header->demand);
    store_u32(packet + 32, header->queue_ratio);
    store_u32(packet + 36, header->order);
    store_u64(packet + 40, header->message);
    store_u32(packet + 48, header->offset);
    store_u32(packet + 52, header->message_length | (uint32_t)header->tag << 24);
}

static inline struct data_header data_header_load(const uint8_t *packet)
{
    return (struct data_header){.number = load_u64(packet + 16),
                                .demand = load_u64(packet + 24),
                                .queue_ratio = load_u32(packet + 32),
                                .order = load_u32(packet + 36),
                                .message = load_u64(packet + 40),
                                .offset = load_u32(packet + 48),
                                .message_length = load_u32(packet + 52) & 0xFFFFFF,
                                .tag = packet[55]};
}

struct ack_header {
    uint64_t first, granted;
    uint32_t bytes_per_ms, rwnd;
    uint16_t senders;
    uint8_t words, samples;
};

static inline void ack_header_store(uint8_t *packet, const struct ack_header *header)
{
    store_u64(packet + 16, header->first);
    store_u64(packet + 24, header->granted);
    store_u32(packet + 32, header->bytes_per_ms);
    store_u32(packet + 36, header->rwnd);
    store_u32(packet + 40,
              header->senders | (uint32_t)header->words << 16 | (uint32_t)header->samples << 24);
}

static inline struct ack_header ack_header_load(const uint8_t *packet)
{
    return (struct ack_header){.first = load_u64(packet + 16),
                               .granted = load_u64(packet + 24),
                               .bytes_per_ms = load_u32(packet + 32),
                               .rwnd = load_u32(packet + 36),
                               .senders = (uint16_t)load_u32(packet + 40),
                               .words = packet[42],
                               .samples = packet[43]};
}

#endif
