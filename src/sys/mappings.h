/* This process's memory mappings, as the kernel lists them. */
#ifndef KVF_SYS_MAPPINGS_H
#define KVF_SYS_MAPPINGS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

struct vma {
    uint64_t start, end;
    bool readable, writable, shared;
    dev_t device; /* 0 for private anonymous memory */
    ino_t inode;
    char *path; /* may be empty, name no file, or end in " (deleted)" */
};

/* A snapshot: /proc is read at most once, and no further than needed. Start it zeroed. */
struct mappings {
    FILE *file;
    bool is_text;     /* Linux before 6.11 answers no queries */
    struct vma *vmas; /* by address: all that the text has listed so far, or the latest answer */
    size_t count, capacity;
};

/* Opens /proc's list, unless it is open already. Fails without /proc or a free descriptor. */
bool mappings_open(struct mappings *mappings);
void mappings_close(struct mappings *mappings);

/* The first mapping that ends after `address`, valid until the next call. Otherwise NULL, and errno
 * is ENOENT if there is none. */
const struct vma *mappings_next(struct mappings *mappings, uint64_t address);

#endif
