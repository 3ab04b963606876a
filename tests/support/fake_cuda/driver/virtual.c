/* Virtual memory management. None of it needs a context. */
#include "internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define FABRIC_HANDLE_BYTES 64

struct fabric_handle {
    long fabric, pid;
    uint64_t inode;
    int fd;
};

/* A fabric handle must open in any namespace, so it needs a /proc that shows every process. */
static const char *common_proc(void)
{
    const char *path = getenv("FAKE_CUDA_PROC");
    return path ? path : "/proc";
}

static cuda_result export_to_fabric(const struct physical *physical, void *shareable)
{
    char path[256], pid[24] = "";
    snprintf(path, sizeof path, "%s/self", common_proc());
    if (readlink(path, pid, sizeof pid - 1) < 0)
        return CUDA_NOT_PERMITTED;
    struct fabric_handle ours = {settings.fabric, strtol(pid, NULL, 10), physical->inode,
                                 physical->fd};
    memset(shareable, 0, FABRIC_HANDLE_BYTES);
    memcpy(shareable, &ours, sizeof ours);
    return CUDA_OK;
}

static struct physical *import_from_fabric(const void *shareable)
{
    struct fabric_handle theirs;
    memcpy(&theirs, shareable, sizeof theirs);
    char path[256];
    snprintf(path, sizeof path, "%s/%ld/fd/%d", common_proc(), theirs.pid, theirs.fd);
    struct physical *physical = theirs.fabric == settings.fabric ? physical_open(path) : NULL;
    if (!physical || physical->inode == theirs.inode)
        return physical;
    physical_release(physical);
    return NULL;
}

static cuda_result check_properties(const struct cuda_allocation_properties *properties)
{
    if (properties->type != ALLOCATION_PINNED || properties->location.type != LOCATION_DEVICE)
        return CUDA_INVALID_VALUE;
    if (properties->handle_types &
        ~(HANDLE_FILE_DESCRIPTOR | (settings.fabric ? HANDLE_FABRIC : 0)))
        return CUDA_NOT_SUPPORTED;
    return is_device(properties->location.id) ? CUDA_OK : CUDA_INVALID_DEVICE;
}

cuda_result cuMemGetAllocationGranularity(size_t *granularity,
                                          const struct cuda_allocation_properties *properties,
                                          unsigned option)
{
    (void)option;
    ENTER(DRIVER);
    CHECK(check_properties(properties));
    *granularity = GRANULE;
    return CUDA_OK;
}

cuda_result cuMemCreate(cuda_allocation *handle, size_t size,
                        const struct cuda_allocation_properties *properties,
                        unsigned long long flags)
{
    ENTER(DRIVER);
    CHECK(check_properties(properties));
    if (!size || size % GRANULE || flags)
        return CUDA_INVALID_VALUE;
    struct physical *physical;
    CHECK(physical_create(properties->location.id, size, &physical));
    physical->handles = 1;
    physical->handle_types = properties->handle_types;
    *handle = (uintptr_t)physical;
    return CUDA_OK;
}

cuda_result cuMemRetainAllocationHandle(cuda_allocation *handle, void *address)
{
    ENTER(DRIVER);
    struct range *range = range_at((uintptr_t)address);
    if (!range || range->kind != MAPPED)
        return CUDA_INVALID_VALUE;
    range->physical->handles++;
    range->physical->references++;
    *handle = (uintptr_t)range->physical;
    return CUDA_OK;
}

cuda_result cuMemRelease(cuda_allocation handle)
{
    ENTER(DRIVER);
    struct physical *physical = physical_find(handle);
    if (!physical)
        return CUDA_INVALID_VALUE;
    physical->handles--;
    physical_release(physical);
    return CUDA_OK;
}

cuda_result cuMemExportToShareableHandle(void *shareable, cuda_allocation handle, unsigned type,
                                         unsigned long long flags)
{
    ENTER(DRIVER);
    struct physical *physical = physical_find(handle);
    if (!physical || flags || !(physical->handle_types & type))
        return CUDA_INVALID_VALUE;
    if (type != HANDLE_FILE_DESCRIPTOR)
        return type == HANDLE_FABRIC ? export_to_fabric(physical, shareable) : CUDA_INVALID_VALUE;
    int fd = fcntl(physical->fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return CUDA_OUT_OF_MEMORY;
    *(int *)shareable = fd;
    return CUDA_OK;
}

cuda_result cuMemImportFromShareableHandle(cuda_allocation *handle, void *shareable, unsigned type)
{
    ENTER(DRIVER);
    char path[48];
    snprintf(path, sizeof path, "/proc/self/fd/%ld", (long)(intptr_t)shareable);
    struct physical *physical = type == HANDLE_FILE_DESCRIPTOR ? physical_open(path) : NULL;
    if (type == HANDLE_FABRIC)
        physical = import_from_fabric(shareable);
    if (!physical)
        return CUDA_INVALID_VALUE;
    physical->handles = 1;
    *handle = (uintptr_t)physical;
    return CUDA_OK;
}

cuda_result cuMemAddressReserve(cuda_address *address, size_t size, size_t alignment,
                                cuda_address hint, unsigned long long flags)
{
    ENTER(DRIVER);
    if (!size || size % GRANULE || hint % PAGE || (alignment & (alignment - 1)) || flags)
        return CUDA_INVALID_VALUE;
    return range_add((struct range){.kind = RESERVED, .size = size}, max_u64(alignment, GRANULE),
                     address);
}

cuda_result cuMemAddressFree(cuda_address address, size_t size)
{
    ENTER(DRIVER);
    struct range *range = reservation_at(address);
    if (!range || range->start != address || range->size != size || range_overlaps(address, size))
        return CUDA_INVALID_VALUE;
    range_remove(range);
    return CUDA_OK;
}

cuda_result cuMemMap(cuda_address address, size_t size, size_t offset, cuda_allocation handle,
                     unsigned long long flags)
{
    ENTER(DRIVER);
    struct physical *physical = physical_find(handle);
    struct range *reservation = reservation_at(address);
    if (!physical || !reservation || flags || address % GRANULE || size > physical->size ||
        size > reservation->start + reservation->size - address || range_overlaps(address, size))
        return CUDA_INVALID_VALUE;
    /* Real drivers map only whole allocations. */
    if (offset || size != physical->size)
        return CUDA_NOT_SUPPORTED;
    physical->references++;
    struct range range = {.kind = MAPPED, .start = address, .size = size, .physical = physical};
    return range_add(range, GRANULE, NULL);
}

static bool is_whole_mappings(cuda_address address, size_t size)
{
    cuda_address at = address;
    while (at - address < size) {
        const struct range *range = range_at(at);
        if (!range || range->kind != MAPPED || range->start != at)
            return false;
        at += range->size;
    }
    return size && at - address == size;
}

cuda_result cuMemUnmap(cuda_address address, size_t size)
{
    ENTER(DRIVER);
    if (!is_whole_mappings(address, size))
        return CUDA_INVALID_VALUE;
    for (cuda_address at = address; at - address < size;) {
        struct range *range = range_at(at);
        at += range->size;
        range_remove(range);
    }
    return CUDA_OK;
}

static cuda_result grant(struct range *range, const struct cuda_access *access)
{
    int device = access->location.id;
    if (access->location.type != LOCATION_DEVICE ||
        (access->flags && access->flags != ACCESS_READ && access->flags != ACCESS_READ_WRITE))
        return CUDA_INVALID_VALUE;
    if (!is_device(device) || !can_reach(device, range->physical->device))
        return CUDA_INVALID_DEVICE;
    pthread_rwlock_wrlock(&space_lock);
    range->access[device] = (unsigned char)access->flags;
    pthread_rwlock_unlock(&space_lock);
    return CUDA_OK;
}

cuda_result cuMemSetAccess(cuda_address address, size_t size, const struct cuda_access *accesses,
                           size_t count)
{
    ENTER(DRIVER);
    if (!count || !is_whole_mappings(address, size))
        return CUDA_INVALID_VALUE;
    for (cuda_address at = address; at - address < size; at += range_at(at)->size)
        for (size_t i = 0; i < count; i++)
            CHECK(grant(range_at(at), &accesses[i]));
    return CUDA_OK;
}
