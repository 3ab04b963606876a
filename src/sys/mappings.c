#include "sys/mappings.h"

#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

/* Linux 6.11's PROCMAP_QUERY, which the headers that we build with may lack. */
struct vma_query {
    uint64_t size, flags, address;
    uint64_t start, end, access, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name, build_id;
};

#define VMA_QUERY _IOWR('f', 17, struct vma_query)

enum {
    VMA_READABLE = 1,
    VMA_WRITABLE = 2,
    VMA_SHARED = 8,
};

FILE *mappings_open(void)
{
    return fopen("/proc/thread-self/maps", "re");
}

static bool query(FILE *mappings, uint64_t address, struct vma *vma)
{
    struct vma_query answer = {.size = sizeof answer,
                               .address = address,
                               .name_size = sizeof vma->path,
                               .name = (uintptr_t)vma->path};
    vma->path[0] = '\0';
    if (ioctl(fileno(mappings), VMA_QUERY, &answer))
        return false;
    vma->start = answer.start;
    vma->end = answer.end;
    vma->readable = answer.access & VMA_READABLE;
    vma->writable = answer.access & VMA_WRITABLE;
    vma->shared = answer.access & VMA_SHARED;
    vma->device = makedev(answer.major, answer.minor);
    vma->inode = answer.inode;
    return true;
}

/* A line reads "start-end rwxs offset major:minor inode path". */
static bool parse(const char *line, struct vma *vma)
{
    char *at;
    vma->start = strtoull(line, &at, 16);
    if (*at != '-')
        return false;
    vma->end = strtoull(at + 1, &at, 16);
    if (strlen(at) < sizeof " rwxs")
        return false;
    vma->readable = at[1] == 'r';
    vma->writable = at[2] == 'w';
    vma->shared = at[4] == 's';
    (void)strtoull(at + 5, &at, 16);
    unsigned major = (unsigned)strtoul(at, &at, 16);
    if (*at != ':')
        return false;
    unsigned minor = (unsigned)strtoul(at + 1, &at, 16);
    vma->device = makedev(major, minor);
    vma->inode = strtoull(at, &at, 10);
    at += strspn(at, " ");
    snprintf(vma->path, sizeof vma->path, "%.*s", (int)strcspn(at, "\n"), at);
    return true;
}

bool mappings_find(FILE *mappings, uint64_t address, struct vma *vma)
{
    if (query(mappings, address, vma))
        return true;
    char *line = NULL;
    size_t capacity = 0;
    bool reached = false;
    while (!reached && getline(&line, &capacity, mappings) > 0)
        reached = parse(line, vma) && vma->end > address;
    free(line);
    return reached && vma->start <= address;
}
