/* The wire format; docs/protocol.md has each message's fields. Every field is little-endian.
 *
 * A frame is one or more messages, each a header and a body. */
#ifndef KVF_CONN_FRAME_H
#define KVF_CONN_FRAME_H

#include "base/codec.h"
#include "base/util.h"

#include <kvferry/backend.h>

#define WIRE_VERSION 6
#define HEADER_BYTES ((size_t)32)
#define ENTRY_BYTES ((size_t)16)
#define PAYLOAD_PER_ENTRY 256
#define MAX_ENTRIES (KVF_MAX_PAYLOAD / PAYLOAD_PER_ENTRY + 2)
#define FRAMES_PER_SLOT 16 /* of one request, in a window that has grown */
#define MAX_WINDOW_FRAMES (KVF_MAX_WINDOW * FRAMES_PER_SLOT)
#define NOTIF_CREDIT (256 * KIB)

/* A connection's packed batches that may be under way, and the entries of each one's table. */
#define PACK_SLOTS 4
#define UNPACK_SLOT_SHIFT 4 /* where an UNPACK has its slot, among the flags */
#define MAX_PACK_ENTRIES 4100
/* After this long without a buffer, blocks go unpacked: a frozen peer may be holding them all. */
#define PACK_BUFFER_WAIT_NS (50 * MILLISECOND)
/* An initiator posts to a target's buffer only for this long after asking for it. */
#define PACK_TERM_NS (10 * SECOND)

#define MAX_TAGS_BYTES (sizeof(uint32_t) + KVF_MAX_WINDOW * sizeof(uint64_t)) /* in a NOTIF */

/* What HELLO offers and WELCOME confirms: one bit for each optional protocol and filter. */
enum {
    CAPABILITY_MAPPED = 1U << 0,
    CAPABILITY_RMA = 1U << 1,
    CAPABILITY_PACKED = 1U << 2,
    CAPABILITY_TOTALS = 1U << 3, /* always offered; confirmed by a target that exports metrics */
};

enum message_kind {
    /* From the initiator. */
    MESSAGE_HELLO = 1,
    MESSAGE_WRITE = 2,
    MESSAGE_READ = 3,
    MESSAGE_NOTIF = 4,
    MESSAGE_FENCE = 5,
    MESSAGE_LEASE = 6,
    MESSAGE_RETURNED = 7,
    MESSAGE_PROOF = 8,
    MESSAGE_CREDIT_REQUEST = 9,
    MESSAGE_RESUME = 10,
    MESSAGE_ALIVE = 11,
    MESSAGE_PACK = 12,
    MESSAGE_UNPACK = 13,
    MESSAGE_RELEASE = 14,
    MESSAGE_OFFER = 20,
    MESSAGE_COPY = 21,
    MESSAGE_TOTALS = 22,

    /* From the target. */
    MESSAGE_WELCOME = 64,
    MESSAGE_ACK = 65,
    MESSAGE_DATA = 66,
    MESSAGE_REJECT = 67,
    MESSAGE_FENCED = 68,
    MESSAGE_GOODBYE = 69,
    MESSAGE_GRANT = 70,
    MESSAGE_RECALL = 71,
    MESSAGE_CHALLENGE = 72,
    MESSAGE_CREDIT = 73,
    MESSAGE_NOTIF_ACK = 74,
    MESSAGE_PROBE = 75,
    MESSAGE_PACKED = 76,
    MESSAGE_STATS = 77,
    MESSAGE_MAPPED = 80,
};

#define FIRST_TARGET_MESSAGE 64
#define MESSAGE_KINDS 128

enum {
    FLAG_BYPASS_CACHE = 1U << 0,  /* WRITE: part of a request too large to stay in the cache */
    FLAG_MORE = 1U << 1,          /* WRITE: more follows, so the ACK may be delayed */
    FLAG_LAST = 1U << 2,          /* WRITE: its request's last frame */
    FLAG_SAME_HOST = 1U << 2,     /* LEASE: from a process under the target's kernel */
    FLAG_SHARES_POOL = 1U << 2,   /* PACK: the memfd of the connection's buffers came before it */
    FLAG_DROPS_POOL = 1U << 2,    /* RELEASE: of those buffers altogether, and not of a slot */
    FLAG_SHARES_STATES = 1U << 2, /* OFFER: the memfd of the COPY states came before its own */
    FLAG_TO_TARGET = 1U << 2,     /* COPY: of a WRITE */
    FLAG_ON_DEVICE = 1U << 2,     /* PACKED: the buffer is in device memory */
    FLAG_NOT_NOW = 1U << 2,       /* GRANT: this refusal says nothing about later leases */
    FLAG_ALIVE = 1U << 2,         /* GOODBYE: the instance that HELLO named refuses, and lives on */
    FLAG_OPTIONAL = 1U << 2,      /* HELLO: refuse it if descriptors are short */
    FLAG_FIRST_ENDPOINT = 1U << 3, /* HELLO: the connection that standalone notifications take */
    FLAG_RMA = 1U << 4,            /* HELLO: it may put and get. GOODBYE: drain those, then close */
    FLAG_CREDIT = 1U << 5,         /* WELCOME: with a credit of NOTIF_CREDIT */
    /* NOTIF_ACK, GOODBYE: the session's other notifications must not be retransmitted.
     * RETURNED: all leases. */
    FLAG_FINAL = 1U << 6,
    /* WRITE: the table's first entry holds the slots that are cancelled.
     * GOODBYE: nothing of this connection's can land any more. */
    FLAG_CANCELS = 1U << 7,
};

enum rejection {
    REJECT_NONE = 0,
    REJECT_FENCED, /* the initiator sends it again, unless its request has ended */
    REJECT_UNKNOWN_KEY,
    REJECT_OUT_OF_RANGE,
    REJECT_READ_ONLY,
    REJECT_NO_BUFFER, /* only in PACKED */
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

static inline void header_store_count(char *to, uint32_t count)
{
    store_u32(to + 4, count);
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

/* Tags rise on each connection. The unanswered ones in a slot are those of one request. */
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

/* An entry of a COPY is three words: the target's offset, the initiator's, and a length. With a
 * length of zero the first two are keys, and make those regions current. */
#define COPY_ENTRY_BYTES ((size_t)24)
#define MAX_COPY_ENTRIES 512
#define MAX_COPY_BYTES (512 * KIB)

/* The two sides share a word for each slot of the window, with the tag and the state of its COPY.
 */
enum copy_state {
    COPY_POSTED,   /* the target may start it, or the initiator take it back */
    COPY_RUNNING,  /* the target stores bytes only for as long as this holds */
    COPY_STOPPING, /* the initiator has cancelled it, and the target has yet to notice */
    COPY_ENDED,
};
#define COPY_STATES_BYTES (KVF_MAX_WINDOW * sizeof(uint64_t))

static inline uint64_t copy_word(uint64_t tag, enum copy_state state)
{
    return tag << 2 | state;
}

/* What a notification takes of a credit. */
static inline uint64_t notif_cost(uint64_t length)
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
