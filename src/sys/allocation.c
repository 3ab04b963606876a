#include "sys/allocation.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/memfd.h"
#include "sys/poller.h"
#include "sys/spare_fds.h"

#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *allocations; /* a tree, by address */
static atomic_size_t descriptors;

/* Ranges that overlap are equal, so that an address finds the allocation around it. */
static int by_address(const void *a, const void *b)
{
    const struct allocation *first = a;
    const struct allocation *second = b;
    return ((uintptr_t)first->start >= (uintptr_t)second->start + second->length) -
           ((uintptr_t)second->start >= (uintptr_t)first->start + first->length);
}

static struct allocation *find(void *address)
{
    struct allocation **found =
        tfind(&(struct allocation){.start = address, .length = 1}, &allocations, by_address);
    return found && !(*found)->is_freed ? *found : NULL;
}

static void close_file(struct allocation *allocation)
{
    descriptors -= allocation->fd >= 0;
    close_fd(&allocation->fd);
}

/* As with malloc(), what a forked child writes must not reach its parent. */
static void make_private(const void *node, VISIT visit, int depth)
{
    (void)depth;
    struct allocation *allocation = *(struct allocation *const *)node;
    if ((visit != leaf && visit != postorder) || allocation->fd < 0)
        return;
    if (mmap(allocation->start, allocation->file_length, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, allocation->fd, 0) == MAP_FAILED)
        mprotect(allocation->start, allocation->file_length, PROT_READ);
    close_file(allocation);
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
    twalk(allocations, make_private);
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}

/* The kernel does not weigh a memfd against the memory that there is, as it does a malloc(). */
static kvf_status check_size(size_t bytes)
{
    struct sysinfo host;
    if (!bytes)
        return KVF_FAIL(KVF_ERR_INVALID, "cannot allocate 0 bytes");
    if (sysinfo(&host) == 0 && bytes / host.mem_unit > host.totalram + host.totalswap)
        return KVF_FAIL(KVF_ERR_NO_MEMORY,
                        "cannot allocate %zu bytes, which this host does not have", bytes);
    return KVF_OK;
}

/* Most descriptors are left to connections and to the program. */
static bool may_take_descriptor(void)
{
    static atomic_bool has_warned;
    if (descriptors < descriptor_limit() / 4)
        return true;
    if (!atomic_exchange(&has_warned, true))
        kvf_log(KVF_LOG_WARN,
                "allocations hold a quarter of the descriptors, so peers cannot map further ones. "
                "Allocate fewer and larger buffers, or raise `ulimit -n`");
    return false;
}

/* Most hosts give shared memory no huge pages on a fault, but do when asked to collapse it. That
 * needs one small page to begin with. Peers are promised a file without holes. */
static kvf_status fill_file(struct allocation *allocation)
{
    size_t huge_bytes = allocation->file_length / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    madvise(allocation->start, allocation->file_length, MADV_HUGEPAGE);
    for (size_t at = 0; at < huge_bytes; at += HUGE_PAGE_BYTES)
        ((volatile char *)allocation->start)[at] = 0;
    allocation->has_huge_pages =
        huge_bytes && madvise(allocation->start, huge_bytes, MADV_COLLAPSE) == 0;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t at = 0; at < allocation->file_length; at += page)
        ((volatile char *)allocation->start)[at] = 0;
    if (madvise(allocation->start, allocation->file_length, MADV_DOFORK))
        return FAIL_ERRNO(KVF_ERR_NO_MEMORY, "cannot map memory");
    return KVF_OK;
}

static kvf_status map(struct allocation *allocation)
{
    void *memory = NULL;
    if (!may_take_descriptor()) {
        memory = mmap(NULL, allocation->file_length, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        allocation->start = memory == MAP_FAILED ? NULL : memory;
        return allocation->start ? KVF_OK : FAIL_ERRNO(KVF_ERR_NO_MEMORY, "cannot map memory");
    }
    kvf_status status = memfd_open(allocation->file_length, &allocation->fd);
    descriptors += !status;
    if (!status)
        status = memfd_map(allocation->fd, allocation->file_length, &memory);
    allocation->start = memory;
    return status ? status : fill_file(allocation);
}

static void destroy(struct allocation *allocation)
{
    if (allocation->start)
        munmap(allocation->start, allocation->file_length);
    close_file(allocation);
    free(allocation);
}

kvf_status kvf_memory_allocate(size_t bytes, void **memory_out)
{
    kvf_status status = memory_out ? check_size(bytes) : FAIL_NULL(memory_out);
    if (status)
        return status;
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return FAIL_NO_MEMORY("an allocation");
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    *allocation = (struct allocation){.length = bytes,
                                      .file_length = (bytes + page - 1) / page * page,
                                      .fd = -1,
                                      .references = 1};
    status = map(allocation);

    pthread_mutex_lock(&lock);
    if (!status && !tsearch(allocation, &allocations, by_address))
        status = FAIL_NO_MEMORY("an allocation");
    pthread_mutex_unlock(&lock);
    if (status) {
        destroy(allocation);
        return KVF_FAIL(status, "cannot allocate %zu bytes: %s", bytes, kvf_last_error());
    }
    *memory_out = allocation->start;
    return KVF_OK;
}

kvf_status kvf_memory_free(void *memory)
{
    pthread_mutex_lock(&lock);
    struct allocation *allocation = find(memory);
    if (allocation && allocation->start != memory)
        allocation = NULL;
    if (allocation)
        allocation->is_freed = true;
    pthread_mutex_unlock(&lock);
    if (memory && !allocation)
        return KVF_FAIL(KVF_ERR_INVALID, "%p was not allocated by kvferry, or is free already",
                        memory);
    allocation_drop(allocation);
    return KVF_OK;
}

struct allocation *allocation_hold(uint64_t address, uint64_t length)
{
    pthread_mutex_lock(&lock);
    struct allocation *allocation = find((void *)(uintptr_t)address);
    bool is_part =
        allocation && ((uintptr_t)allocation->start != address || allocation->length != length);
    if (is_part || (allocation && allocation->fd < 0))
        allocation = NULL;
    if (allocation)
        allocation->references++;
    pthread_mutex_unlock(&lock);
    static atomic_bool has_told;
    if (is_part && !atomic_exchange(&has_told, true))
        kvf_log(KVF_LOG_INFO, "a region is not one whole allocation, so peers on this host copy it "
                              "twice. Register each allocation as one region");
    return allocation;
}

void allocation_drop(struct allocation *allocation)
{
    if (!allocation)
        return;
    pthread_mutex_lock(&lock);
    bool is_last = !--allocation->references;
    if (is_last)
        tdelete(allocation, &allocations, by_address);
    pthread_mutex_unlock(&lock);
    if (is_last)
        destroy(allocation);
}
