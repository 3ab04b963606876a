/* The relay's wire format. Every field is little-endian.
 *
 * A frame is one or more messages, each a header and a body. READ has its table as body. HELLO,
 * PROOF, WRITE, NOTE, DATA, GRANT and GOODBYE take the rest of the frame. The other kinds have no
 * body, so more messages may follow them. A token fills tag, epoch and value. */
#ifndef KVF_RELAY_FRAME_H
#define KVF_RELAY_FRAME_H

#include "base/codec.h"
#include "base/util.h"

#define RELAY_VERSION 3
#define HEADER_BYTES ((size_t)32)
#define ENTRY_BYTES ((size_t)16)
#define PAYLOAD_PER_ENTRY 256
#define MOST_ENTRIES (KVF_MAX_PAYLOAD / PAYLOAD_PER_ENTRY + 2)
#define NOTE_ALLOWANCE (256 * KIB)

enum message_kind {
    /* From the initiator. */
    MESSAGE_HELLO = 1,    /* code: version, count: payload size, tag: its alias, value: the
                             target's instance, epoch; body: its name */
    MESSAGE_WRITE = 2,    /* count: entries, tag, epoch, code: generation, value: bytes; body:
                             table, then payload */
    MESSAGE_READ = 3,     /* as WRITE, without the payload */
    MESSAGE_NOTE = 4,     /* count: offset, value: whole length; body: that part of a notification.
                             The last part of a WRITE's has tag, epoch and code as a WRITE has, and
                             its body starts with bytes: the tags that must land first */
    MESSAGE_FENCE = 5,    /* epoch, tag: above all so far, value: the slots that are cancelled */
    MESSAGE_LEASE = 6,    /* tag: a region's key, value: an address in it */
    MESSAGE_RETURNED = 7, /* tag: the key of a region that is no longer mapped. FLAG_FINAL: all */
    MESSAGE_PROOF = 8,    /* token: its proof; body: its nonce */
    MESSAGE_ASK = 9,      /* value: the allowance for notifications that it wants */
    MESSAGE_RESUME = 10,  /* tag: the ticket of a broken link, whose last TALLY it wants */
    MESSAGE_ALIVE = 11,   /* value: the generation of the PROBE that it answers */

    /* From the target. */
    MESSAGE_WELCOME = 64, /* code: version, count: payload size, token: its proof, or zeros */
    MESSAGE_ACK = 65,     /* tag */
    MESSAGE_DATA = 66,    /* tag, value: bytes; body: payload */
    MESSAGE_REJECT = 67,  /* tag, code: enum rejection, value: the key at fault, or our generation,
                             epoch: ours */
    MESSAGE_FENCED = 68,  /* value: as TALLY's */
    MESSAGE_GOODBYE = 69, /* code: minus the status, value: as TALLY's; body: the reason */
    MESSAGE_GRANT = 70,   /* code: enum share_kind or 0; body: start, length, handle, or why not.
                             On the network, code: 1 or 0, value: the term in ns; no body */
    MESSAGE_RECALL = 71,  /* tag: the key of a region to unmap */
    MESSAGE_CHALLENGE = 72, /* token: its nonce */
    MESSAGE_ALLOW = 73, /* value: the allowance, counted from the ASK on; 0: the inbox is full */
    MESSAGE_TALLY = 74, /* tag: a link's ticket, value: the notifications that it has delivered. The
                           first shares WELCOME's frame */
    MESSAGE_PROBE = 75, /* value: the link's generation, which each removal of the peer raises */
};

enum {
    FLAG_BYPASS_CACHE = 1U << 0, /* part of a request too large to stay in the cache */
    FLAG_MORE = 1U << 1,         /* more of the request follows, so the ACK may wait for company */
    FLAG_NOT_NOW = 1U << 2,      /* a refused lease says nothing about later ones */
    FLAG_ALIVE = 1U << 2,        /* GOODBYE: the instance that HELLO named refuses, and lives on */
    FLAG_FIRST_LANE = 1U << 3,   /* HELLO: the link that standalone notifications take */
    FLAG_HARDWARE = 1U << 4,     /* HELLO: it may put and get. GOODBYE: so drain, and then close */
    FLAG_ALLOWANCE = 1U << 5,    /* WELCOME: with an allowance of NOTE_ALLOWANCE */
    FLAG_FINAL = 1U << 6, /* TALLY, GOODBYE: that link's other notifications must not come again */
    /* WRITE: the table's first entry holds the slots that are cancelled.
     * GOODBYE: nothing of this link's can land any more. */
    FLAG_CANCELS = 1U << 7,
};

enum rejection {
    REJECT_NONE = 0,
    REJECT_FENCED, /* the initiator sends it again, unless its request has ended */
    REJECT_UNKNOWN_KEY,
    REJECT_OUT_OF_RANGE,
    REJECT_READ_ONLY,
    REJECT_MALFORMED, /* never sent: it ends the connection */
};

struct header {
    uint8_t kind, flags;
    uint16_t code;
    uint32_t count;
    uint64_t tag, epoch, value;
};

static inline void header_store(char *to, const struct header *header)
{
    store_u32(to, header->kind | (uint32_t)header->flags << 8 | (uint32_t)header->code << 16);
    store_u32(to + 4, header->count);
    store_u64(to + 8, header->tag);
    store_u64(to + 16, header->epoch);
    store_u64(to + 24, header->value);
}

static inline struct header header_load(const char *from)
{
    uint32_t first = load_u32(from);
    return (struct header){.kind = (uint8_t)first,
                           .flags = (uint8_t)(first >> 8),
                           .code = (uint16_t)(first >> 16),
                           .count = load_u32(from + 4),
                           .tag = load_u64(from + 8),
                           .epoch = load_u64(from + 16),
                           .value = load_u64(from + 24)};
}

/* Tags rise on each link. Each unanswered one has a slot of its own in the window. */
static inline unsigned slot_of_tag(uint64_t tag)
{
    return tag % KVF_MAX_WINDOW;
}

/* A table entry is two 64-bit words: an offset and a length within the current region, or a key
 * and zero to make that region current. */
static inline void entry_store(char *table, size_t index, uint64_t offset_or_key, uint64_t length)
{
    store_u64(table + index * ENTRY_BYTES, offset_or_key);
    store_u64(table + index * ENTRY_BYTES + 8, length);
}

/* What a notification takes of an allowance. */
static inline uint64_t note_cost(uint64_t length)
{
    return length + 256;
}

static inline size_t entries_for(size_t payload_bytes)
{
    return payload_bytes / PAYLOAD_PER_ENTRY + 2;
}

/* A payload starts on a cache line of its frame. */
static inline size_t payload_offset(size_t entries)
{
    return align_to_line(HEADER_BYTES + entries * ENTRY_BYTES);
}

#endif
