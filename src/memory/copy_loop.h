/* The loop that copies between a frame and scattered blocks, for any instruction set.
 *
 * Scattered blocks miss the cache and the TLB, so one core's speed is set by how many misses it
 * has under way. The hardware prefetcher keeps to one page and needs time to get going, so the
 * loop touches pages ahead, and either works on several at once or fetches the lines itself. */
#ifndef KVF_MEMORY_COPY_LOOP_H
#define KVF_MEMORY_COPY_LOOP_H

#include "base/util.h"
#include "memory/copy.h"

#include <string.h>

#define INLINED static inline __attribute__((always_inline))

#define PIECE_BYTES ((size_t)4096)
#define SHORT_PIECE_BYTES 2048      /* over before the hardware prefetcher has caught on */
#define LONG_BLOCK_BYTES (96 * KIB) /* best left to it */
#define FETCH_DISTANCE 8192
#define SHORTEST_STREAM 256 /* below it, the partial lines at the ends outweigh the whole ones */
#define SCOUT_PAGES 24      /* ahead of the lines that are fetched */
#define SCOUT_BURST 8       /* a tenth faster on small blocks than one at a time */
#define WAYS 4              /* pieces that are copied at once */

typedef void line_copier(char *to, const char *from);

/* All constant, so that each use compiles to a loop of its own. */
struct manner {
    line_copier *copy_line;
    line_copier *stream_line; /* for an aligned destination; NULL to go through the cache */
    bool gathering;
    bool always_fetches; /* rather than only short pieces */
};

struct piece {
    char *to;
    const char *from;
    size_t length;
};

struct place_in_spans {
    const struct span *span, *end;
    size_t offset;
};

INLINED void move_on(struct place_in_spans *place, size_t bytes)
{
    place->offset += bytes;
    if (place->offset >= place->span->length)
        *place = (struct place_in_spans){place->span + 1, place->end, 0};
}

/* Into the second cache, which can wait for far more lines at once than the first. */
INLINED void fetch_line(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 2);
}

INLINED void scout_ahead(struct place_in_spans *scout, unsigned pages)
{
    for (; pages && scout->span != scout->end; pages--) {
        fetch_line((uintptr_t)scout->span->data + scout->offset);
        move_on(scout, PIECE_BYTES);
    }
}

struct lines {
    uintptr_t next, end;
};

INLINED struct lines take_lines(struct place_in_spans *ahead)
{
    if (ahead->span == ahead->end)
        return (struct lines){0, 0};
    uintptr_t start = (uintptr_t)ahead->span->data + ahead->offset;
    size_t length = min_u64(ahead->span->length - ahead->offset, PIECE_BYTES);
    move_on(ahead, length);
    return (struct lines){start & ~(CACHE_LINE - 1), start + length};
}

INLINED void fetch_lines(struct lines lines)
{
    for (; lines.next < lines.end; lines.next += CACHE_LINE)
        fetch_line(lines.next);
}

/* A piece ends with its block, or on a line of the destination. */
INLINED struct piece cut_piece(struct manner manner, struct place_in_spans *place, char **frame)
{
    char *block = place->span->data + place->offset;
    struct piece piece = {manner.gathering ? *frame : block, manner.gathering ? block : *frame,
                          place->span->length - place->offset};
    if (piece.length > PIECE_BYTES)
        piece.length = PIECE_BYTES - (uintptr_t)piece.to % CACHE_LINE;
    *frame += piece.length;
    move_on(place, piece.length);
    return piece;
}

INLINED void skip(struct piece *piece, size_t bytes)
{
    *piece = (struct piece){piece->to + bytes, piece->from + bytes, piece->length - bytes};
}

INLINED void copy_to_line_start(struct piece *piece)
{
    size_t head = min_u64(-(uintptr_t)piece->to % CACHE_LINE, piece->length);
    if (head)
        memcpy(piece->to, piece->from, head);
    skip(piece, head);
}

/* On blocks that miss the cache this is twice as fast as the `rep movsb` that memcpy picks. */
INLINED void copy_piece(struct manner manner, struct piece piece)
{
    if (manner.stream_line && piece.length >= SHORTEST_STREAM) {
        copy_to_line_start(&piece);
        for (; piece.length >= CACHE_LINE; skip(&piece, CACHE_LINE))
            manner.stream_line(piece.to, piece.from);
    }
    if (piece.length >= CACHE_LINE) {
        size_t last = piece.length - CACHE_LINE;
        for (size_t at = 0; at < last; at += CACHE_LINE)
            manner.copy_line(piece.to + at, piece.from + at);
        manner.copy_line(piece.to + last, piece.from + last);
    } else if (piece.length) {
        memcpy(piece.to, piece.from, piece.length);
    }
}

/* Goes as far as the shortest of them. */
INLINED void copy_in_turns(struct manner manner, struct piece pieces[WAYS])
{
    size_t shortest = SIZE_MAX;
    for (unsigned way = 0; way < WAYS; way++) {
        copy_to_line_start(&pieces[way]);
        shortest = min_u64(shortest, pieces[way].length);
    }
    size_t at = 0;
    for (; at + CACHE_LINE <= shortest; at += CACHE_LINE) {
#pragma GCC unroll 4
        for (unsigned way = 0; way < WAYS; way++)
            manner.copy_line(pieces[way].to + at, pieces[way].from + at);
    }
    for (unsigned way = 0; way < WAYS; way++)
        skip(&pieces[way], at);
}

/* Returns how many there were. */
INLINED unsigned copy_next_pieces(struct manner manner, struct place_in_spans *place, char **frame)
{
    struct piece pieces[WAYS];
    unsigned count = 0;
    while (count < WAYS && place->span != place->end)
        pieces[count++] = cut_piece(manner, place, frame);
    if (count == WAYS)
        copy_in_turns(manner, pieces);
    for (unsigned way = 0; way < count; way++)
        copy_piece(manner, pieces[way]);
    return count;
}

/* One line is fetched for each that is copied, so that the two overlap. */
INLINED void copy_and_fetch(struct manner manner, struct piece piece, struct lines later)
{
    if (piece.length >= SHORTEST_STREAM) {
        if (manner.stream_line)
            copy_to_line_start(&piece);
        for (; piece.length >= CACHE_LINE && later.next < later.end; later.next += CACHE_LINE) {
            fetch_line(later.next);
            (manner.stream_line ? manner.stream_line : manner.copy_line)(piece.to, piece.from);
            skip(&piece, CACHE_LINE);
        }
    }
    fetch_lines(later);
    copy_piece(manner, piece);
}

INLINED size_t typical_length(const struct span *spans, size_t count)
{
    return spans[count / 2].length;
}

INLINED void copy_spans(struct manner manner, char *frame, const struct span *spans, size_t count)
{
    if (!count)
        return;
    /* Streaming takes one piece at a time. A load waits for any unfinished store at the same place
     * in another page, and with two pieces at once that cuts the speed to a quarter. */
    const size_t typical = typical_length(spans, count);
    const bool fetches =
        manner.always_fetches || (!manner.stream_line && typical < SHORT_PIECE_BYTES);
    const bool takes_turns = !fetches && !manner.stream_line && typical < LONG_BLOCK_BYTES;

    struct place_in_spans place = {spans, spans + count, 0};
    struct place_in_spans ahead = place;
    /* A frame that is one piece of a block is usually followed by the next piece. */
    struct span guess[1];
    if (count == 1 && typical >= LONG_BLOCK_BYTES) {
        *guess = (struct span){spans->data, SIZE_MAX};
        ahead = (struct place_in_spans){guess, guess + 1, 0};
    }
    struct place_in_spans scout = ahead;
    scout_ahead(&scout, SCOUT_PAGES);
    for (size_t fetched = 0; fetches && fetched < FETCH_DISTANCE && ahead.span != ahead.end;) {
        struct lines lines = take_lines(&ahead);
        fetch_lines(lines);
        fetched += lines.end - lines.next;
        scout_ahead(&scout, 1);
    }

    for (unsigned unscouted = 0; place.span != place.end;) {
        if (unscouted >= SCOUT_BURST) {
            scout_ahead(&scout, SCOUT_BURST);
            unscouted -= SCOUT_BURST;
        }
        if (takes_turns) {
            unscouted += copy_next_pieces(manner, &place, &frame);
            continue;
        }
        struct piece piece = cut_piece(manner, &place, &frame);
        if (fetches)
            copy_and_fetch(manner, piece, take_lines(&ahead));
        else
            copy_piece(manner, piece);
        unscouted++;
    }
}

INLINED void copy_with(line_copier *copy_line, line_copier *stream_line, enum copy_kind kind,
                       char *frame, const struct span *spans, size_t count)
{
    if (kind == GATHER_CACHED)
        copy_spans((struct manner){copy_line, NULL, true, false}, frame, spans, count);
    else if (kind == GATHER_STREAMING)
        copy_spans((struct manner){copy_line, stream_line, true, true}, frame, spans, count);
    else if (kind == SCATTER_CACHED)
        copy_spans((struct manner){copy_line, NULL, false, false}, frame, spans, count);
    else
        copy_spans((struct manner){copy_line, stream_line, false, false}, frame, spans, count);
}

#endif
