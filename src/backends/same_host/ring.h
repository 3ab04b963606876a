/* One direction of a shared-memory channel: a queue of frames with one writer and one reader.
 * The other process can change anything that is shared, so each side keeps its own position and
 * checks what it reads. */
#ifndef KVF_SAME_HOST_RING_H
#define KVF_SAME_HOST_RING_H

#include "base/util.h"

#include <kvferry/backend.h>

#include <stdatomic.h>
#include <string.h>

/* Frames of 64 KiB measured a fifth slower, as did a ring that barely exceeds a core's cache. */
#define RING_PAYLOAD (256 * KIB)
#define RING_WINDOW 13 /* 12 for bulk requests, whose READs go in fours */
#define RING_BYTES (4 * MIB)

/* The positions are two cache lines apart, since processors fetch lines in pairs. */
struct ring_memory {
    _Alignas(2 * CACHE_LINE) atomic_uint_least64_t written;
    _Alignas(2 * CACHE_LINE) atomic_uint_least64_t read;
    _Alignas(4096) char records[RING_BYTES];
};

struct ring_writer {
    struct ring_memory *memory;
    uint64_t written, read;
    uint64_t reserved; /* where the frame that is being filled starts */
    size_t last_length;
};

struct ring_reader {
    struct ring_memory *memory;
    uint64_t read, written;
    uint64_t frame_end;
};

enum ring_state {
    RING_EMPTY,
    RING_FRAME,
    RING_DAMAGED
};

/* NULL when there is no room. Frames start on a cache line. */
void *ring_reserve(struct ring_writer *ring, size_t capacity);
void ring_commit(struct ring_writer *ring, size_t length);
bool ring_was_drained(const struct ring_writer *ring); /* since a reservation last failed */
/* Frees the pages that hold no unread frame, in both processes. */
void ring_free_pages(struct ring_writer *ring);

bool ring_has_frames(const struct ring_reader *ring);
/* Polls for new frames. Returns how many nanoseconds the new position took from the writer's cache
 * to ours, or zero if there was nothing to measure. */
uint64_t ring_time_poll(struct ring_reader *ring);
enum ring_state ring_peek(struct ring_reader *ring, struct kvf_bytes *frame_out);
void ring_release(struct ring_reader *ring);
/* Unmaps the pages here, in case the writer never frees them. They keep their contents. */
void ring_unmap_pages(struct ring_reader *ring);

/* Before the commit. The time lies just in front of the frame. */
static inline void ring_stamp(struct ring_writer *ring, uint64_t now_ns)
{
    memcpy(ring->memory->records + ring->reserved % RING_BYTES + CACHE_LINE - sizeof now_ns,
           &now_ns, sizeof now_ns);
}

static inline uint64_t ring_stamp_of(struct kvf_bytes frame)
{
    uint64_t stamp_ns;
    memcpy(&stamp_ns, (const char *)frame.data - sizeof stamp_ns, sizeof stamp_ns);
    return stamp_ns;
}

#endif
