/* The copy methods, of which the fastest is the limit. They share nothing with the library's, so
 * that a slow loop there does not lower the limit too. */
#ifndef CLI_BENCH_COPY_H
#define CLI_BENCH_COPY_H

#include <stddef.h>

#define MAX_PIECE_BYTES 4096

/* Prefetching reads this many entries past the end of a list. */
#define PIECES_AHEAD 16

struct piece {
    unsigned char *to;
    unsigned char *from;
    size_t length;
};

enum copy_method {
    COPY_PLAIN,             /* memcpy() */
    COPY_CACHED,            /* vector stores */
    COPY_STREAMING,         /* non-temporal ones */
    COPY_STREAMING_FETCHED, /* and every line of the source is prefetched */
    COPY_METHOD_COUNT
};

/* All but the first need AVX2, and are memcpy() with prefetching elsewhere. */
void copy_pieces(const struct piece *pieces, size_t count, enum copy_method method);

#endif
