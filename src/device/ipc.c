/* Handing a device's memory to another process, or to a NIC. */
#include "base/error.h"
#include "device/device.h"

#include <unistd.h>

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

kvf_status ipc_import(struct device *device, const struct ipc_handle *handle,
                      struct ipc_mapping *mapping)
{
    const struct device_ops *ops = device->context.ops;
    if (!ops->import || handle->kind == IPC_MEMFD ||
        memcmp(handle->opaque.device_kind, ops->name, sizeof ops->name) != 0)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%s cannot map the peer's kind of memory", ops->name);
    *mapping = (struct ipc_mapping){device, handle->kind, handle->start, handle->length, true, 0};
    kvf_status status;
    IN_CONTEXT (device->context, &status)
        status = ops->import(handle, mapping);
    return status;
}

void ipc_unmap(const struct ipc_mapping *mapping)
{
    if (mapping->kind != IPC_ADDRESS)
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
