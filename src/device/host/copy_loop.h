/* The loop that copies scattered blocks, to or from a frame or each other, on any instruction set.
 *
 * Scattered blocks miss the cache and the TLB, so one core's speed is set by how many misses it
 * has under way. The hardware prefetcher keeps to one page and needs time to get going, so the
 * loop touches pages ahead, and either works on several at once or fetches the lines itself. */
#ifndef KVF_DEVICE_HOST_COPY_LOOP_H
#define KVF_DEVICE_HOST_COPY_LOOP_H

#include "base/util.h"
#include "device/host/guard.h"

#include <string.h>

#define INLINED static inline __attribute__((always_inline))

#define PIECE_BYTES ((size_t)4096)
#define SHORT_PIECE_BYTES 2048      /* over before the hardware prefetcher has caught on */
#define LONG_BLOCK_BYTES (96 * KIB) /* best left to the hardware prefetcher */
#define PREFETCH_BYTES 8192
#define MIN_STREAM_BYTES 256 /* below this, the partial lines at the ends outweigh the rest */
#define TOUCH_AHEAD_PAGES 24 /* ahead of the lines that are fetched */
#define TOUCH_BURST_PAGES 8  /* a tenth faster on small blocks than one at a time */
#define INTERLEAVE 4         /* pieces that are copied at once */

typedef void line_copier(char *to, const char *from, struct thread_guard guard);
typedef void short_copier(char *to, const char *from, size_t length, struct thread_guard guard);

struct stores {
    line_copier *copy_line;
    line_copier *stream_line; /* for an aligned destination; NULL to go through the cache */
    short_copier *copy_short; /* for less than a line */
};

/* All but the last two fields are constant, so that each use compiles to a loop of its own. */
struct mode {
    struct stores stores;
    bool gathering;
    bool always_prefetches; /* rather than only short pieces */
    bool is_frameless;      /* each span is gathered to its own destination */
    char *const *destinations;
    struct thread_guard guard;
};

static inline void copy_short_plain(char *to, const char *from, size_t length,
                                    struct thread_guard guard)
{
    (void)guard;
    memcpy(to, from, length);
}

struct piece {
    char *to;
    const char *from;
    size_t length;
};

struct span_cursor {
    const struct span *span, *end;
    size_t offset;
};

INLINED void advance(struct span_cursor *cursor, size_t bytes)
{
    cursor->offset += bytes;
    if (cursor->offset >= cursor->span->length)
        *cursor = (struct span_cursor){cursor->span + 1, cursor->end, 0};
}

/* Prefetches into L2, which can wait for far more lines at once than L1. */
INLINED void prefetch_line(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 2);
}

INLINED void touch_pages(struct span_cursor *pages, unsigned count)
{
    for (; count && pages->span != pages->end; count--) {
        prefetch_line((uintptr_t)pages->span->data + pages->offset);
        advance(pages, PIECE_BYTES);
    }
}

/* Returns where the cursor's bytes go, and touches the pages of later destinations. */
INLINED char *enter_destination(struct mode mode, const struct span *spans, struct span_cursor at)
{
    size_t index = (size_t)(at.span - spans);
    char *to = mode.destinations[index] + at.offset;
    if (at.offset + TOUCH_BURST_PAGES * PIECE_BYTES < at.span->length)
        prefetch_line((uintptr_t)to + TOUCH_BURST_PAGES * PIECE_BYTES);
    if (at.offset || index % TOUCH_BURST_PAGES)
        return to;
    size_t end = min_u64(index + TOUCH_AHEAD_PAGES + TOUCH_BURST_PAGES, (size_t)(at.end - spans));
    for (size_t i = index ? index + TOUCH_AHEAD_PAGES : 0; i < end; i++) {
        uintptr_t start = (uintptr_t)mode.destinations[i];
        prefetch_line(start);
        /* A partial line cannot be streamed, so its store would wait for memory. */
        if ((start + spans[i].length) % CACHE_LINE)
            prefetch_line(start + spans[i].length - 1);
    }
    return to;
}

struct lines {
    uintptr_t next, end;
};

INLINED struct lines take_lines(struct span_cursor *ahead)
{
    if (ahead->span == ahead->end)
        return (struct lines){0, 0};
    uintptr_t start = (uintptr_t)ahead->span->data + ahead->offset;
    size_t length = min_u64(ahead->span->length - ahead->offset, PIECE_BYTES);
    advance(ahead, length);
    return (struct lines){start & ~(CACHE_LINE - 1), start + length};
}

INLINED void prefetch_lines(struct lines lines)
{
    for (; lines.next < lines.end; lines.next += CACHE_LINE)
        prefetch_line(lines.next);
}

/* A piece ends with its block, or on a line of the destination. */
INLINED struct piece cut_piece(struct mode mode, struct span_cursor *cursor, char **frame)
{
    char *block = cursor->span->data + cursor->offset;
    struct piece piece = {mode.gathering ? *frame : block, mode.gathering ? block : *frame,
                          cursor->span->length - cursor->offset};
    if (piece.length > PIECE_BYTES)
        piece.length = PIECE_BYTES - (uintptr_t)piece.to % CACHE_LINE;
    *frame += piece.length;
    advance(cursor, piece.length);
    return piece;
}

INLINED void skip(struct piece *piece, size_t bytes)
{
    *piece = (struct piece){piece->to + bytes, piece->from + bytes, piece->length - bytes};
}

INLINED void copy_to_line_start(struct mode mode, struct piece *piece)
{
    size_t head = min_u64(-(uintptr_t)piece->to % CACHE_LINE, piece->length);
    if (head)
        mode.stores.copy_short(piece->to, piece->from, head, mode.guard);
    skip(piece, head);
}

/* On blocks that miss the cache this is twice as fast as the `rep movsb` that memcpy picks. */
INLINED void copy_piece(struct mode mode, struct piece piece)
{
    if (mode.stores.stream_line && piece.length >= MIN_STREAM_BYTES) {
        copy_to_line_start(mode, &piece);
        for (; piece.length >= CACHE_LINE; skip(&piece, CACHE_LINE))
            mode.stores.stream_line(piece.to, piece.from, mode.guard);
    }
    if (piece.length >= CACHE_LINE) {
        size_t last = piece.length - CACHE_LINE;
        for (size_t at = 0; at < last; at += CACHE_LINE)
            mode.stores.copy_line(piece.to + at, piece.from + at, mode.guard);
        mode.stores.copy_line(piece.to + last, piece.from + last, mode.guard);
    } else if (piece.length) {
        mode.stores.copy_short(piece.to, piece.from, piece.length, mode.guard);
    }
}

/* Copies a line of each piece in turn, until the shortest piece ends. */
INLINED void copy_interleaved(struct mode mode, struct piece pieces[INTERLEAVE])
{
    size_t shortest = SIZE_MAX;
    for (unsigned i = 0; i < INTERLEAVE; i++) {
        copy_to_line_start(mode, &pieces[i]);
        shortest = min_u64(shortest, pieces[i].length);
    }
    size_t at = 0;
    for (; at + CACHE_LINE <= shortest; at += CACHE_LINE) {
#pragma GCC unroll 4
        for (unsigned i = 0; i < INTERLEAVE; i++)
            mode.stores.copy_line(pieces[i].to + at, pieces[i].from + at, mode.guard);
    }
    for (unsigned i = 0; i < INTERLEAVE; i++)
        skip(&pieces[i], at);
}

/* Copies up to INTERLEAVE pieces, and returns their number. */
INLINED unsigned copy_next_pieces(struct mode mode, struct span_cursor *cursor, char **frame)
{
    struct piece pieces[INTERLEAVE];
    unsigned count = 0;
    while (count < INTERLEAVE && cursor->span != cursor->end)
        pieces[count++] = cut_piece(mode, cursor, frame);
    if (count == INTERLEAVE)
        copy_interleaved(mode, pieces);
    for (unsigned i = 0; i < count; i++)
        copy_piece(mode, pieces[i]);
    return count;
}

/* One line is fetched for each that is copied, so that the two overlap. */
INLINED void copy_and_prefetch(struct mode mode, struct piece piece, struct lines later)
{
    if (piece.length >= MIN_STREAM_BYTES) {
        if (mode.stores.stream_line)
            copy_to_line_start(mode, &piece);
        for (; piece.length >= CACHE_LINE && later.next < later.end; later.next += CACHE_LINE) {
            prefetch_line(later.next);
            (mode.stores.stream_line ? mode.stores.stream_line
                                     : mode.stores.copy_line)(piece.to, piece.from, mode.guard);
            skip(&piece, CACHE_LINE);
        }
    }
    prefetch_lines(later);
    copy_piece(mode, piece);
}

INLINED size_t typical_length(const struct span *spans, size_t count)
{
    return spans[count / 2].length;
}

INLINED void copy_spans(struct mode mode, char *frame, const struct span *spans, size_t count)
{
    if (!count)
        return;
    /* Streaming takes one piece at a time. A load waits for any unfinished store at the same place
     * in another page, and with two pieces at once that cuts the speed to a quarter. */
    const size_t typical = typical_length(spans, count);
    const bool prefetches =
        mode.always_prefetches || (!mode.stores.stream_line && typical < SHORT_PIECE_BYTES);
    const bool interleaves = !prefetches && !mode.stores.stream_line && typical < LONG_BLOCK_BYTES;

    struct span_cursor cursor = {spans, spans + count, 0};
    struct span_cursor ahead = cursor;
    /* A frame that is one piece of a block is usually followed by the next piece. */
    struct span guess[1];
    if (count == 1 && typical >= LONG_BLOCK_BYTES) {
        *guess = (struct span){spans->data, SIZE_MAX};
        ahead = (struct span_cursor){guess, guess + 1, 0};
    }
    struct span_cursor pages = ahead;
    touch_pages(&pages, TOUCH_AHEAD_PAGES);
    for (size_t fetched = 0; prefetches && fetched < PREFETCH_BYTES && ahead.span != ahead.end;) {
        struct lines lines = take_lines(&ahead);
        prefetch_lines(lines);
        fetched += lines.end - lines.next;
        touch_pages(&pages, 1);
    }

    for (unsigned untouched = 0; cursor.span != cursor.end;) {
        if (untouched >= TOUCH_BURST_PAGES) {
            touch_pages(&pages, TOUCH_BURST_PAGES);
            untouched -= TOUCH_BURST_PAGES;
        }
        if (interleaves) {
            untouched += copy_next_pieces(mode, &cursor, &frame);
            continue;
        }
        if (mode.is_frameless)
            frame = enter_destination(mode, spans, cursor);
        struct piece piece = cut_piece(mode, &cursor, &frame);
        if (prefetches)
            copy_and_prefetch(mode, piece, take_lines(&ahead));
        else
            copy_piece(mode, piece);
        untouched++;
    }
}

INLINED void copy_with(line_copier *copy_line, line_copier *stream_line, enum copy_kind kind,
                       char *frame, const struct span *spans, size_t count)
{
    const struct stores cached = {copy_line, NULL, copy_short_plain};
    const struct stores streaming = {copy_line, stream_line, copy_short_plain};
    if (kind == GATHER_CACHED)
        copy_spans((struct mode){cached, .gathering = true}, frame, spans, count);
    else if (kind == GATHER_STREAMING)
        copy_spans((struct mode){streaming, .gathering = true, .always_prefetches = true}, frame,
                   spans, count);
    else if (kind == SCATTER_CACHED)
        copy_spans((struct mode){.stores = cached}, frame, spans, count);
    else
        copy_spans((struct mode){.stores = streaming}, frame, spans, count);
}

/* A short copy is over before any prefetcher helps, so both sides' misses are started at once. */
INLINED void prefetch_first_block(const struct block_list *blocks)
{
    size_t length = blocks->count ? min_u64(blocks->from->length, PREFETCH_BYTES) : 0;
    for (size_t at = 0; at < length; at += CACHE_LINE) {
        prefetch_line((uintptr_t)blocks->from->data + at);
        prefetch_line((uintptr_t)*blocks->to + at);
    }
}

INLINED void copy_blocks_with(struct stores stores, const struct block_list *blocks,
                              bool bypass_cache, struct thread_guard guard)
{
    const struct stores cached = {stores.copy_line, NULL, stores.copy_short};
    if (bypass_cache) {
        copy_spans((struct mode){stores, true, true, true, blocks->to, guard}, NULL, blocks->from,
                   blocks->count);
    } else {
        prefetch_first_block(blocks);
        copy_spans((struct mode){cached, true, true, true, blocks->to, guard}, NULL, blocks->from,
                   blocks->count);
    }
}

#endif
