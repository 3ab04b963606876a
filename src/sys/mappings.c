#include "sys/mappings.h"

#include <errno.h>
#include <limits.h>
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
    VMA_COVERING_OR_NEXT = 16,
};

bool mappings_open(struct mappings *mappings)
{
    if (!mappings->file)
        mappings->file = fopen("/proc/thread-self/maps", "re");
    return mappings->file;
}

static void forget(struct mappings *mappings)
{
    while (mappings->count)
        free(mappings->vmas[--mappings->count].path);
}

void mappings_close(struct mappings *mappings)
{
    forget(mappings);
    free(mappings->vmas);
    if (mappings->file)
        fclose(mappings->file);
}

static bool append(struct mappings *mappings, struct vma vma, const char *path)
{
    if (mappings->count == mappings->capacity) {
        size_t capacity = 2 * mappings->capacity + 8;
        struct vma *grown = reallocarray(mappings->vmas, capacity, sizeof *grown);
        if (!grown)
            return false;
        mappings->vmas = grown;
        mappings->capacity = capacity;
    }
    vma.path = strdup(path);
    if (vma.path)
        mappings->vmas[mappings->count++] = vma;
    return vma.path;
}

static const struct vma *query(struct mappings *mappings, uint64_t address)
{
    if (mappings->count && mappings->vmas->start <= address && address < mappings->vmas->end)
        return mappings->vmas;
    forget(mappings);
    char path[PATH_MAX];
    path[0] = '\0';
    struct vma_query answer = {.size = sizeof answer,
                               .flags = VMA_COVERING_OR_NEXT,
                               .address = address,
                               .name_size = sizeof path,
                               .name = (uintptr_t)path};
    if (ioctl(fileno(mappings->file), VMA_QUERY, &answer)) {
        mappings->is_text = errno != ENOENT;
        return NULL;
    }
    struct vma vma = {.start = answer.start,
                      .end = answer.end,
                      .readable = answer.access & VMA_READABLE,
                      .writable = answer.access & VMA_WRITABLE,
                      .shared = answer.access & VMA_SHARED,
                      .device = makedev(answer.major, answer.minor),
                      .inode = answer.inode};
    return append(mappings, vma, path) ? mappings->vmas : NULL;
}

/* A line reads "start-end rwxs offset major:minor inode path". */
static bool parse(char *line, struct vma *vma)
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
    vma->path = at + strspn(at, " ");
    vma->path[strcspn(vma->path, "\n")] = '\0';
    return true;
}

static bool read_past(struct mappings *mappings, uint64_t address)
{
    char *line = NULL;
    size_t capacity = 0;
    int error = 0;
    while (!error && (!mappings->count || mappings->vmas[mappings->count - 1].end <= address)) {
        struct vma vma;
        if (getline(&line, &capacity, mappings->file) < 0)
            error = feof(mappings->file) ? ENOENT : ENOMEM;
        else if (parse(line, &vma) && !append(mappings, vma, vma.path))
            error = ENOMEM;
    }
    free(line);
    errno = error;
    return !error;
}

const struct vma *mappings_next(struct mappings *mappings, uint64_t address)
{
    const struct vma *answer = mappings->is_text ? NULL : query(mappings, address);
    if (!mappings->is_text || !read_past(mappings, address))
        return answer;
    size_t low = 0;
    for (size_t high = mappings->count - 1; low < high;) {
        size_t middle = (low + high) / 2;
        if (mappings->vmas[middle].end > address)
            high = middle;
        else
            low = middle + 1;
    }
    return &mappings->vmas[low];
}
