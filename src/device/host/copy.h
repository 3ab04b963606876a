/* Gathering blocks into a frame and scattering them out of one. */
#ifndef KVF_DEVICE_HOST_COPY_H
#define KVF_DEVICE_HOST_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct span {
    char *data;
    size_t length;
};

/* With `bypass_cache` the destination is written with non-temporal stores, which neither read it
 * first nor evict anything. Either way the bytes are ordered before the caller's next store. */
void gather(void *frame, const struct span *spans, size_t count, bool bypass_cache);
void scatter(const void *frame, const struct span *spans, size_t count, bool bypass_cache);

/* The two ranges may overlap. */
void copy_block(void *to, const void *from, size_t length, bool bypass_cache);

enum copy_kind {
    GATHER_CACHED,
    GATHER_STREAMING,
    SCATTER_CACHED,
    SCATTER_STREAMING
};

struct copier {
    const char *name;
    bool (*is_usable)(void);
    void (*copy)(enum copy_kind kind, char *frame, const struct span *spans, size_t count);
};

/* Best first, and ending with a NULL name. The calls above take the first that is usable. */
extern const struct copier copiers[];

#endif
