/* A record is a cache line that holds the frame's length and time, and then the frame. One that
 * would not fit before the end starts at the beginning, and leaves SKIP_TO_START behind. */
#include "backends/same_host/ring.h"

#include "sys/clock.h"

#include <sys/mman.h>
#include <unistd.h>

#define SKIP_TO_START UINT32_MAX
#define SHORT_FRAME_BYTES (32 * KIB)
#define PREFETCH_BYTES (8 * KIB)
#define SHORT_LAP_BYTES (32 * KIB)

static atomic_uint *length_at(struct ring_memory *memory, uint64_t position)
{
    return (void *)(memory->records + position % RING_BYTES);
}

static size_t record_bytes(size_t length)
{
    return CACHE_LINE + align_to_line(length);
}

static size_t bytes_to_end(uint64_t position)
{
    return RING_BYTES - position % RING_BYTES;
}

/* For the whole pages between two offsets. Failing, as on locked memory, only keeps them. */
static void advise(struct ring_memory *memory, size_t from, size_t to, int advice)
{
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t start = ((uintptr_t)memory->records + from + page - 1) & ~(page - 1);
    uintptr_t end = ((uintptr_t)memory->records + to) & ~(page - 1);
    if (start < end)
        madvise((void *)start, end - start, advice);
}

static const char *line_at(const struct ring_memory *memory, uint64_t position)
{
    return memory->records + position % RING_BYTES;
}

/* Takes the lines of the next frame from the reader's cache, if it is like the last. */
static void claim_next_lines(const struct ring_writer *ring)
{
    uint64_t end =
        min_u64(ring->written + record_bytes(ring->last_length), ring->read + RING_BYTES);
    for (uint64_t at = ring->written; at < end; at += CACHE_LINE) {
#ifdef __x86_64__
        /* NOLINTNEXTLINE(portability-no-assembler) */
        __asm__("prefetchw %0"
                :
                : "m"(*line_at(ring->memory, at))); /* compilers want a flag for it */
#else
        __builtin_prefetch(line_at(ring->memory, at), 1);
#endif
    }
}

/* Short frames keep to the beginning, so the rest of the ring needs no memory until it is used, and
 * they meet no page faults. */
static bool may_start_over(struct ring_writer *ring, size_t capacity)
{
    size_t offset = ring->written % RING_BYTES;
    if (ring->last_length > SHORT_FRAME_BYTES || offset < SHORT_LAP_BYTES + record_bytes(capacity))
        return false;
    ring->read = atomic_load(&ring->memory->read);
    return ring->written - ring->read < SHORT_LAP_BYTES / 4;
}

void *ring_reserve(struct ring_writer *ring, size_t capacity)
{
    uint64_t start = ring->written;
    if (record_bytes(capacity) > bytes_to_end(start) || may_start_over(ring, capacity))
        start += bytes_to_end(start);
    uint64_t end = start + record_bytes(capacity);
    if (end - ring->read > RING_BYTES) {
        /* Pairs with ring_release(): the reader is done with what we will overwrite. */
        ring->read = atomic_load(&ring->memory->read);
        if (end - ring->read > RING_BYTES)
            return NULL;
    }
    ring->reserved = start;
    return ring->memory->records + start % RING_BYTES + CACHE_LINE;
}

void ring_commit(struct ring_writer *ring, size_t length)
{
    if (ring->reserved != ring->written)
        atomic_store_explicit(length_at(ring->memory, ring->written), SKIP_TO_START,
                              memory_order_relaxed);
    atomic_store_explicit(length_at(ring->memory, ring->reserved), (unsigned)length,
                          memory_order_relaxed);
    ring->written = ring->reserved + record_bytes(length);
    ring->last_length = length;
    /* Pairs with ring_peek(). */
    atomic_store(&ring->memory->written, ring->written);
    if (length <= PREFETCH_BYTES)
        claim_next_lines(ring);
}

bool ring_was_drained(const struct ring_writer *ring)
{
    return atomic_load(&ring->memory->read) != ring->read;
}

/* Only the writer frees, so no frame can begin meanwhile. A reader that claims to have read more
 * than it has finds zeros. */
void ring_free_pages(struct ring_writer *ring)
{
    uint64_t unread = ring->written - atomic_load(&ring->memory->read);
    size_t from = ring->written % RING_BYTES;
    size_t to = from + RING_BYTES - (unread <= RING_BYTES ? unread : 0);
    advise(ring->memory, from, min_u64(to, RING_BYTES), MADV_REMOVE);
    if (to > RING_BYTES)
        advise(ring->memory, 0, to - RING_BYTES, MADV_REMOVE);
}

bool ring_has_frames(const struct ring_reader *ring)
{
    return atomic_load(&ring->memory->written) != ring->read;
}

uint64_t ring_time_poll(struct ring_reader *ring)
{
    if (ring->written != ring->read)
        return 0;
    uint64_t before = clock_ns();
    uint64_t start = clock_ns();
    /* The address depends on the clock, so that the load cannot begin early. */
    ring->written = atomic_load(&ring->memory[start >> 63].written);
    uint64_t took = clock_ns() - start;
    uint64_t overhead = start - before;
    /* Where reading the clock takes this long, the difference is noise. */
    if (ring->written == ring->read || overhead > 100)
        return 0;
    return took > overhead ? took - overhead : 1;
}

enum ring_state ring_peek(struct ring_reader *ring, struct kvf_bytes *frame_out)
{
    if (ring->written == ring->read) {
        ring->written = atomic_load(&ring->memory->written);
        if (ring->written == ring->read)
            return RING_EMPTY;
        /* The length, the header and the payload would otherwise be fetched one after another. */
        for (uint64_t at = 0; at < min_u64(ring->written - ring->read, PREFETCH_BYTES);
             at += CACHE_LINE)
            __builtin_prefetch(line_at(ring->memory, ring->read + at));
    }
    uint64_t start = ring->read;
    size_t length = atomic_load_explicit(length_at(ring->memory, start), memory_order_relaxed);
    if (length == SKIP_TO_START) {
        start += bytes_to_end(start);
        length = atomic_load_explicit(length_at(ring->memory, start), memory_order_relaxed);
    }
    ring->frame_end = start + record_bytes(length);
    uint64_t filled = ring->written - ring->read;
    if (record_bytes(length) > bytes_to_end(start) || filled > RING_BYTES ||
        ring->frame_end - ring->read > filled)
        return RING_DAMAGED;
    *frame_out =
        (struct kvf_bytes){ring->memory->records + start % RING_BYTES + CACHE_LINE, length};
    return RING_FRAME;
}

void ring_release(struct ring_reader *ring)
{
    ring->read = ring->frame_end;
    atomic_store(&ring->memory->read, ring->read);
}

void ring_unmap_pages(struct ring_reader *ring)
{
    advise(ring->memory, 0, RING_BYTES, MADV_DONTNEED);
}
