/* Gathering blocks into a frame, scattering them out of one, and copying them to each other. */
#ifndef KVF_DEVICE_HOST_COPY_H
#define KVF_DEVICE_HOST_COPY_H

#include <stdatomic.h>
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
/* Where it is not known whether the frame's reader shares a cache with us. */
void gather_for_any_reader(void *frame, const struct span *spans, size_t count);

#define MAX_LISTED_BLOCKS 512

/* No block may overlap its copy in part. */
struct block_list {
    size_t count;
    char *to[MAX_LISTED_BLOCKS];
    struct span from[MAX_LISTED_BLOCKS];
};

static inline void block_list_add(struct block_list *list, uint64_t to, uint64_t from,
                                  uint64_t length)
{
    list->to[list->count] = (char *)(uintptr_t)to;
    list->from[list->count++] = (struct span){(char *)(uintptr_t)from, length};
}

void copy_blocks(const struct block_list *blocks, bool bypass_cache);

/* A copy stores only while the word, which another process may change, has this value. */
struct copy_guard {
    const atomic_uint_least64_t *word;
    uint64_t value;
};

/* NULL, or why this process cannot use copy_blocks_guarded(). */
const char *why_no_guard(void);
void copy_blocks_guarded(const struct block_list *blocks, bool bypass_cache,
                         struct copy_guard guard);

enum copy_kind {
    GATHER_CACHED,
    GATHER_STREAMING,
    SCATTER_CACHED,
    SCATTER_STREAMING
};

struct thread_guard;

struct copier {
    const char *name;
    bool (*is_usable)(void);
    void (*copy)(enum copy_kind kind, char *frame, const struct span *spans, size_t count);
    /* `guard` is NULL unless the copier `can_guard`. */
    void (*copy_blocks)(const struct block_list *blocks, bool bypass_cache,
                        const struct thread_guard *guard);
    bool can_guard;
};

/* Best first, and ending with a NULL name. The calls above take the first that is usable. */
extern const struct copier copiers[];

#endif
