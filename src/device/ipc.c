/* Handing memory to another process, or a device's to a NIC. */
#include "base/codec.h"
#include "base/error.h"
#include "device/device.h"
#include "sys/allocation.h"
#include "sys/memfd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define POPULATE_STEP_BYTES MIB
#define QUICK_BYTES (4 * MIB)
#define HUGE_PAGES_AT 8 /* in a memfd's handle, behind its identity */

bool ipc_crosses_hosts(const struct device *device, uint64_t address)
{
    const struct device_ops *ops = device->context.ops;
    return ops->crosses_hosts && ops->crosses_hosts(address);
}

kvf_status ipc_export(const struct device *device, uint64_t address, enum ipc_scope importer,
                      struct ipc_handle *handle)
{
    const struct device_ops *ops = device->context.ops;
    *handle = (struct ipc_handle){.fd = -1};
    memcpy(handle->opaque.device_kind, ops->name, sizeof ops->name);
    if (!ops->export)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%s memory cannot be exported", ops->name);
    kvf_status status;
    IN_CONTEXT (device->context, &status)
        status = ops->export(address, importer, handle);
    return status;
}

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

static kvf_status import_host(const struct ipc_handle *handle, struct ipc_mapping *mapping)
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

kvf_status ipc_import(struct device *device, const struct ipc_handle *handle,
                      struct ipc_mapping *mapping)
{
    if (!device)
        return import_host(handle, mapping);
    const struct device_ops *ops = device->context.ops;
    if (!ops->import || handle->kind == IPC_MEMFD ||
        memcmp(handle->opaque.device_kind, ops->name, sizeof ops->name) != 0)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%s cannot map the peer's kind of memory", ops->name);
    *mapping = (struct ipc_mapping){device, handle->kind, handle->start, handle->length,
                                    .kernel_can_reach = true};
    kvf_status status;
    IN_CONTEXT (device->context, &status)
        status = ops->import(handle, mapping);
    return status;
}

void ipc_unmap(const struct ipc_mapping *mapping)
{
    if (mapping->kind == IPC_MEMFD)
        munmap((void *)(uintptr_t)mapping->start, mapping->length);
    else if (mapping->kind != IPC_ADDRESS)
        IN_CONTEXT (mapping->device->context, NULL)
            mapping->device->context.ops->unmap(mapping);
}

kvf_status kvf_memory_export_dmabuf(const struct kvf_memory *memory, int *fd_out,
                                    uint64_t *offset_out)
{
    const struct device *device = memory->owner;
    if (!device || !device->context.ops->dmabuf)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "the memory has no dma-buf");
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t offset = memory->desc.address % page;
    uint64_t first_page = 0;
    kvf_status status = device->context.ops->dmabuf(
        memory->desc.address - offset, (offset + memory->desc.length + page - 1) / page * page,
        fd_out, &first_page);
    if (!status)
        *offset_out = first_page + offset;
    return status;
}
