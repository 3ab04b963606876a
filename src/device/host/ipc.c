/* Handing allocated host memory to another process. */
#include "base/codec.h"
#include "base/error.h"
#include "device/device.h"
#include "sys/allocation.h"
#include "sys/memfd.h"

#include <fcntl.h>
#include <sys/mman.h>

#define POPULATE_STEP_BYTES MIB
#define QUICK_BYTES (4 * MIB)
#define HUGE_PAGES_AT 8 /* in a memfd's handle, behind its identity */

kvf_status ipc_export_host(const struct allocation *allocation, struct ipc_handle *handle)
{
    *handle = (struct ipc_handle){IPC_MEMFD, (uintptr_t)allocation->start, allocation->file_length,
                                  .fd = fcntl(allocation->fd, F_DUPFD_CLOEXEC, 0)};
    store_u64(handle->opaque.bytes, memfd_identify(allocation->fd));
    handle->opaque.bytes[HUGE_PAGES_AT] = (char)allocation->has_huge_pages;
    return handle->fd < 0 ? FAIL_ERRNO(KVF_ERR_BACKEND, "cannot pass a descriptor") : KVF_OK;
}

bool ipc_is_quick_to_import(const struct allocation *allocation)
{
    return allocation->has_huge_pages || allocation->file_length <= QUICK_BYTES;
}

void ipc_populate(struct ipc_mapping *mapping)
{
    uint64_t bytes = min_u64(mapping->unpopulated, POPULATE_STEP_BYTES);
    memfd_populate((void *)(uintptr_t)(mapping->start + mapping->length - mapping->unpopulated),
                   bytes);
    mapping->unpopulated -= bytes;
}

kvf_status ipc_import_host(const struct ipc_handle *handle, struct ipc_mapping *mapping)
{
    uint64_t identity = memfd_identify(handle->fd);
    if (handle->kind != IPC_MEMFD || !identity || identity != load_u64(handle->opaque.bytes))
        return KVF_FAIL(KVF_ERR_MISMATCH,
                        "its descriptor is of other memory, or of some with holes");
    void *memory;
    kvf_status status = memfd_map(handle->fd, handle->length, &memory);
    if (status)
        return status;
    madvise(memory, handle->length, MADV_HUGEPAGE);
    madvise(memory, handle->length, MADV_DONTDUMP); /* it is the peer's data */
    *mapping = (struct ipc_mapping){NULL, IPC_MEMFD, (uintptr_t)memory, handle->length,
                                    .kernel_can_reach = false};
    mapping->unpopulated = handle->opaque.bytes[HUGE_PAGES_AT] ? 0 : handle->length;
    while (mapping->unpopulated && handle->length <= QUICK_BYTES)
        ipc_populate(mapping);
    return KVF_OK;
}

void ipc_unmap_host(const struct ipc_mapping *mapping)
{
    munmap((void *)(uintptr_t)mapping->start, mapping->length);
}
