/* What kvf_memory_allocate() returns: host memory in a memfd, which a peer on the host can map. */
#ifndef KVF_SYS_ALLOCATION_H
#define KVF_SYS_ALLOCATION_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

struct allocation {
    char *start;
    size_t length;      /* as it was asked for */
    size_t file_length; /* in whole pages */
    int fd;             /* -1 where the memory is private after all */
    bool has_huge_pages;

    /* Private to allocation.c. */
    bool is_freed;
    size_t references;
};

/* Returns the allocation that has exactly this range, and keeps it mapped until it is dropped. NULL
 * if there is none, or none that a peer could map. */
struct allocation *allocation_hold(uint64_t address, uint64_t length);
void allocation_drop(struct allocation *allocation); /* which may be NULL */

#endif
