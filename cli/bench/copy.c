#include "bench/copy.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define LINE 64

/* Prefetches a later piece to warm the TLB, since the hardware cannot guess its address. */
static inline void look_ahead(const struct piece *piece)
{
    __builtin_prefetch(piece[PIECES_AHEAD].from);
    __builtin_prefetch(piece[PIECES_AHEAD].to);
}

#if defined(__x86_64__)
#include <immintrin.h>

#define INLINE_AVX2 __attribute__((target("avx2"), always_inline)) static inline
#define FETCH_AHEAD_BYTES 4096

INLINE_AVX2 void copy_piece(const struct piece *piece, bool streams, const unsigned char *coming)
{
    unsigned char *to = piece->to;
    const unsigned char *from = piece->from;
    size_t length = piece->length;
    size_t at = streams ? -(uintptr_t)to % LINE : 0;
    if (at > length)
        at = length;
    if (at > 0)
        memcpy(to, from, at);
    for (; length - at >= LINE; at += LINE) {
        if (coming)
            __builtin_prefetch((const void *)((uintptr_t)coming + at), 0, 2);
        const __m256i *source = (const void *)(from + at);
        __m256i *line = (void *)(to + at);
        __m256i halves[2] = {_mm256_loadu_si256(source), _mm256_loadu_si256(source + 1)};
        for (int half = 0; half < 2; half++) {
            if (streams)
                _mm256_stream_si256(line + half, halves[half]);
            else
                _mm256_storeu_si256(line + half, halves[half]);
        }
    }
    if (at < length)
        memcpy(to + at, from + at, length - at);
}

__attribute__((target("avx2"))) static void copy_with_avx2(const struct piece *pieces, size_t count,
                                                           enum copy_method method)
{
    size_t ahead = FETCH_AHEAD_BYTES / (pieces->length + 1) + 1;
    if (ahead > PIECES_AHEAD)
        ahead = PIECES_AHEAD;
    for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
        look_ahead(piece);
        if (method == COPY_CACHED)
            copy_piece(piece, false, NULL);
        else if (method == COPY_STREAMING)
            copy_piece(piece, true, NULL);
        else
            copy_piece(piece, true, piece[ahead].from);
    }
    if (method != COPY_CACHED)
        _mm_sfence();
}
#endif

void copy_pieces(const struct piece *pieces, size_t count, enum copy_method method)
{
#if defined(__x86_64__)
    if (method != COPY_PLAIN && __builtin_cpu_supports("avx2")) {
        copy_with_avx2(pieces, count, method);
        return;
    }
#endif
    for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
        if (method != COPY_PLAIN)
            look_ahead(piece);
        memcpy(piece->to, piece->from, piece->length);
    }
}
