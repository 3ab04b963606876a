/* This process's memory mappings, as the kernel lists them. */
#ifndef KVF_SYS_MAPPINGS_H
#define KVF_SYS_MAPPINGS_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

struct vma {
    uint64_t start, end;
    bool readable, writable, shared;
    dev_t device; /* 0 for private anonymous memory */
    ino_t inode;
    char path[PATH_MAX]; /* may be empty, name no file, or end in " (deleted)" */
};

/* Returns NULL without /proc or a free descriptor. The caller closes it with fclose(). */
FILE *mappings_open(void);

/* Finds the mapping that holds `address`. Addresses must rise from call to call. */
bool mappings_find(FILE *mappings, uint64_t address, struct vma *vma);

#endif
