#include "sys/backing.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/mappings.h"

#include <linux/magic.h>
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
    uint64_t allocated = is_linked ? (uint64_t)file.st_blocks * 512 : 0;
    backing.is_sparse = !is_linked || allocated < (uint64_t)file.st_size;
    if (fs.f_blocks && is_linked)
        backing.capacity = allocated + fs.f_bfree * (uint64_t)fs.f_frsize;
    else if (fs.f_blocks && !stat(path, &file) && file.st_dev == vma->device)
        backing.capacity = fs.f_blocks * (uint64_t)fs.f_frsize;
    return backing;
}

static bool allocate_holes(const struct vma *vma, uint64_t start, uint64_t end, bool write)
{
    struct backing backing = describe(vma);
    write = write && (vma->shared || backing.kind == BACKING_HUGETLB);
    if (!backing.is_sparse || (backing.kind == BACKING_DISK && !write))
        return true;
    /* Refusing what cannot fit spares the file system from being filled in vain. */
    return end - start <= backing.capacity && populate(start, end, write);
}

static kvf_status reserve_in_file(const struct vma *vma, uint64_t start, uint64_t end, bool write)
{
    if (probe_word(end - 1, false) == PAGES_UNUSABLE)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "it maps '%s' past that file's end, or its file system or the pool of huge "
                        "pages is full",
                        vma->path);
    if (is_anonymous_shmem(vma->device) || allocate_holes(vma, start, end, write))
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_INVALID,
                    "it maps '%s', whose file system has no room for all of it; free some space, "
                    "or enlarge it (Docker's --shm-size, vm.nr_hugepages)",
                    vma->path);
}

kvf_status reserve_backing(uint64_t address, uint64_t length, bool write, enum page_access *access)
{
    uint64_t end = address + length;
    /* probe_pages() has written the first page and the last. */
    if (*access == PAGES_WRITABLE && (end - 1) / page_bytes() - address / page_bytes() < 2)
        return KVF_OK;
    FILE *mappings = mappings_open();
    if (!mappings) {
        /* Reading is enough for tmpfs, and gives anonymous memory only the page of zeros. */
        if (*access == PAGES_UNUSABLE || populate(address, end, false))
            return KVF_OK;
        return KVF_FAIL(KVF_ERR_INVALID, "part of it is unreadable, or its file system is full");
    }
    kvf_status status = KVF_OK;
    struct vma vma;
    for (uint64_t at = address; !status && at < end; at = vma.end) {
        if (!mappings_find(mappings, at, &vma) || !(vma.readable || vma.writable)) {
            *access = PAGES_UNUSABLE;
            break;
        }
        if (!vma.writable && *access == PAGES_WRITABLE)
            *access = PAGES_READ_ONLY;
        if (vma.device)
            status = reserve_in_file(&vma, at, min_u64(end, vma.end), write && vma.writable);
    }
    fclose(mappings);
    return status;
}
