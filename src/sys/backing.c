#include "sys/backing.h"

#include "base/error.h"
#include "base/util.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

/* Populating holds the address space's lock, for which other threads' mmap() calls wait. */
#define POPULATE_STEP_BYTES (16 * MIB)

/* For more regions than this, one reading of /proc's text costs less than probing each. */
#define MAX_PROBED_REGIONS 64

/* Opening /proc costs far more than a query does. Its text, the only way before Linux 6.11, takes
 * up to milliseconds. */
static FILE *_Atomic spare_maps;
static atomic_bool has_only_text;

struct backing_cache backing_cache_open(size_t region_count)
{
    return (struct backing_cache){.region_count = region_count,
                                  .mappings.file = atomic_exchange(&spare_maps, NULL)};
}

void backing_cache_close(struct backing_cache *cache)
{
    struct mappings *mappings = &cache->mappings;
    if (mappings->is_text)
        atomic_store(&has_only_text, true);
    else if (mappings->file)
        mappings->file = atomic_exchange(&spare_maps, mappings->file);
    mappings_close(mappings);
}

void backing_release_descriptor(void)
{
    FILE *maps = atomic_exchange(&spare_maps, NULL);
    if (maps)
        fclose(maps);
}

/* In a child, the kept descriptor would list the parent's mappings. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, backing_release_descriptor);
}

static uint64_t page_bytes(void)
{
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

/* Faults the pages in as an access would, but gets an error in place of the signal. */
static bool populate(uint64_t start, uint64_t end, bool write)
{
    int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    bool has_advice = !madvise(NULL, 0, advice); /* since Linux 5.14 */
    uint64_t step = has_advice ? POPULATE_STEP_BYTES : page_bytes();
    for (uint64_t at = start - start % page_bytes(); at < end; at += step) {
        if (!has_advice && probe_word(at, write) < (write ? PAGES_WRITABLE : PAGES_READ_ONLY))
            return false;
        /* EINVAL stands for a driver's memory, which no file system backs. */
        if (has_advice && madvise((void *)(uintptr_t)at, min_u64(step, end - at), advice) &&
            errno != EINVAL)
            return false;
    }
    return true;
}

/* The kernel's own tmpfs, which has no size limit: memfds, System V and shared anonymous memory. */
static bool is_anonymous_shmem(dev_t device)
{
    static _Atomic dev_t known;
    if (!atomic_load(&known)) {
        struct stat file;
        int fd = memfd_create("kvferry", MFD_CLOEXEC);
        if (fd < 0)
            return false;
        if (!fstat(fd, &file))
            atomic_store(&known, file.st_dev);
        close(fd);
    }
    return device == atomic_load(&known);
}

static bool stat_by_descriptor(const struct vma *vma, struct stat *file)
{
    DIR *descriptors = opendir("/proc/thread-self/fd");
    if (!descriptors)
        return false;
    int folder = dirfd(descriptors);
    bool found = false;
    for (const struct dirent *entry; (entry = folder < 0 || found ? NULL : readdir(descriptors));) {
        /* The name comes first, since stat() on another file could wait for a dead server. */
        char path[PATH_MAX];
        ssize_t length = readlinkat(folder, entry->d_name, path, sizeof path);
        found = length == (ssize_t)strlen(vma->path) && !memcmp(path, vma->path, (size_t)length) &&
                !fstatat(folder, entry->d_name, file, 0) && file->st_ino == vma->inode;
    }
    closedir(descriptors);
    return found;
}

/* Following the mapping's own link takes a privilege. */
static bool stat_unlinked(const struct vma *vma, struct stat *file)
{
    char link[64];
    snprintf(link, sizeof link, "/proc/self/map_files/%" PRIx64 "-%" PRIx64, vma->start, vma->end);
    return !stat(link, file) || stat_by_descriptor(vma, file);
}

/* Never opens the file, because closing it would drop the process's fcntl() locks on it. */
static struct backing describe(const struct vma *vma)
{
    /* For a file system that cannot be found, such as the kernel's own for MAP_HUGETLB. */
    struct backing backing = {major(vma->device) ? BACKING_DISK : BACKING_HUGETLB, true,
                              UINT64_MAX};
    struct stat file;
    struct statfs fs;
    bool is_linked = !stat(vma->path, &file) && file.st_ino == vma->inode;
    if (is_linked && !S_ISREG(file.st_mode))
        return (struct backing){.kind = BACKING_DEVICE};

    char path[PATH_MAX];
    const char *slash = strrchr(vma->path, '/');
    int folder_length = slash ? (int)(slash - vma->path) : 0;
    snprintf(path, sizeof path, "%.*s", is_linked ? PATH_MAX : folder_length, vma->path);
    if (statfs(path, &fs) || (uint32_t)fs.f_type == HUGETLBFS_MAGIC)
        return backing;
    backing.kind = fs.f_type == TMPFS_MAGIC ? BACKING_TMPFS : BACKING_DISK;
    bool is_known = is_linked || (backing.kind == BACKING_DISK && vma->shared && vma->writable &&
                                  stat_unlinked(vma, &file));
    uint64_t allocated = is_known ? (uint64_t)file.st_blocks * 512 : 0;
    backing.is_sparse = !is_known || allocated < (uint64_t)file.st_size;
    if (fs.f_blocks && is_linked)
        backing.capacity = allocated + fs.f_bfree * (uint64_t)fs.f_frsize;
    else if (fs.f_blocks && !stat(path, &file) && file.st_dev == vma->device)
        backing.capacity = fs.f_blocks * (uint64_t)fs.f_frsize;
    return backing;
}

static bool allocate_holes(struct backing_cache *cache, const struct vma *vma, uint64_t start,
                           uint64_t end, bool write)
{
    if (cache->described != vma->end)
        cache->backing = describe(vma);
    cache->described = vma->end;
    struct backing backing = cache->backing;
    write = write && (vma->shared || backing.kind == BACKING_HUGETLB);
    if (!backing.is_sparse || (backing.kind == BACKING_DISK && !write))
        return true;
    /* Refusing what cannot fit spares the file system from being filled in vain. */
    return end - start <= backing.capacity && populate(start, end, write);
}

static kvf_status reserve_in_file(struct backing_cache *cache, const struct vma *vma,
                                  uint64_t start, uint64_t end, bool write)
{
    if (probe_word(end - 1, false) == PAGES_UNUSABLE)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "it maps '%s' past that file's end, or its file system or the pool of huge "
                        "pages is full",
                        vma->path);
    if (is_anonymous_shmem(vma->device) || allocate_holes(cache, vma, start, end, write))
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_INVALID,
                    "it maps '%s', whose file system has no room for all of it; free some space, "
                    "or enlarge it (Docker's --shm-size, vm.nr_hugepages)",
                    vma->path);
}

/* Whether, without /proc, the pages between the first and last prove writable and need no space. */
static bool needs_no_reserving(const struct backing_cache *cache, uint64_t address, uint64_t end)
{
    uint64_t page = page_bytes();
    uint64_t second = address - address % page + page;
    uint64_t last = end - 1 - (end - 1) % page;
    if (second >= last)
        return true;
    return atomic_load(&has_only_text) && !cache->mappings.file &&
           cache->region_count <= MAX_PROBED_REGIONS &&
           (last - second == page || is_private_anonymous(second, last)) &&
           probe_word(second, true) == PAGES_WRITABLE;
}

kvf_status reserve_backing(struct backing_cache *cache, uint64_t address, uint64_t length,
                           bool write, enum page_access *access)
{
    uint64_t end = address + length;
    /* probe_pages() has written the first page and the last. */
    if (*access == PAGES_WRITABLE && needs_no_reserving(cache, address, end))
        return KVF_OK;
    if (!mappings_open(&cache->mappings)) {
        /* Reading is enough for tmpfs, and gives anonymous memory only the page of zeros. */
        if (*access == PAGES_UNUSABLE || populate(address, end, false))
            return KVF_OK;
        return KVF_FAIL(KVF_ERR_INVALID, "part of it is unreadable, or its file system is full");
    }
    kvf_status status = KVF_OK;
    for (uint64_t at = address; !status && at < end;) {
        const struct vma *vma = mappings_next(&cache->mappings, at);
        if (!vma && errno != ENOENT)
            return FAIL_NO_MEMORY("the list of mappings");
        if (!vma || vma->start > at || !(vma->readable || vma->writable)) {
            *access = PAGES_UNUSABLE;
            break;
        }
        if (!vma->writable && *access == PAGES_WRITABLE)
            *access = PAGES_READ_ONLY;
        if (vma->device)
            status =
                reserve_in_file(cache, vma, at, min_u64(end, vma->end), write && vma->writable);
        at = vma->end;
    }
    return status;
}
