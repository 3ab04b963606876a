/* Makes sure that touching mapped memory cannot raise SIGBUS. */
#ifndef KVF_SYS_BACKING_H
#define KVF_SYS_BACKING_H

#include "sys/mappings.h"
#include "sys/pages.h"

#include <kvferry/kvferry.h>

struct backing {
    enum {
        BACKING_DISK,    /* a hole needs space once it is written */
        BACKING_TMPFS,   /* a hole needs space once it is touched */
        BACKING_HUGETLB, /* so does a private copy of a page */
        BACKING_DEVICE,  /* has no holes */
    } kind;
    bool is_sparse;
    uint64_t capacity; /* no file larger than this fits */
};

/* What the regions of one call share. */
struct backing_cache {
    size_t region_count;
    struct mappings mappings;
    uint64_t described; /* the end of the mapping that `backing` is of */
    struct backing backing;
};

struct backing_cache backing_cache_open(size_t region_count);
void backing_cache_close(struct backing_cache *cache);

/* Closes the descriptor that is kept from one cache to the next. */
void backing_release_descriptor(void);

/* Has the file system allocate the holes of mapped files in the range, for reading or, if `write`,
 * for writing too. It leaves anonymous memory alone, and reads in no file that is only to be read.
 * `access` is what probe_pages() said, and is lowered to that of the range's weakest mapping.
 * KVF_ERR_INVALID: the range passes a file's end, or its file system has no room. */
kvf_status reserve_backing(struct backing_cache *cache, uint64_t address, uint64_t length,
                           bool write, enum page_access *access);

#endif
