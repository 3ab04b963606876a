#include "memory/cuda/sharing.h"

#include "base/error.h"
#include "memory/cuda/pointer.h"

#include <fcntl.h>

static kvf_status export_descriptor(struct gpu_share *share)
{
    cuda_allocation allocation;
    kvf_status status =
        cuda_check(cuda.allocation_retain(&allocation, (void *)(uintptr_t)share->start),
                   "find the allocation");
    if (status)
        return status;
    status = cuda_check(cuda.allocation_export(&share->fd, allocation, HANDLE_FILE_DESCRIPTOR, 0),
                        "export the allocation");
    cuda.allocation_release(allocation);
    if (status)
        share->fd = -1;
    else
        fcntl(share->fd, F_SETFD, FD_CLOEXEC);
    return status;
}

static kvf_status export_allocation(uint64_t address, bool to_this_process, struct gpu_share *share)
{
    cuda_address start;
    size_t length;
    kvf_status status =
        cuda_check(cuda.address_range(&start, &length, address), "find the allocation");
    if (status)
        return status;
    share->start = start;
    share->length = length;

    struct pointer_facts facts = pointer_study(address);
    if (to_this_process) {
        share->kind = SHARE_ADDRESS;
    } else if (facts.has_ipc_handle) {
        share->kind = SHARE_HANDLE;
        status = cuda_check(cuda.ipc_export(&share->handle, start), "export the allocation");
    } else if (facts.has_descriptor) {
        share->kind = SHARE_DESCRIPTOR;
        status = export_descriptor(share);
    } else {
        status =
            KVF_FAIL(KVF_ERR_UNSUPPORTED, "the memory was allocated without a shareable handle");
    }
    return status;
}

kvf_status gpu_export(const struct gpu *gpu, uint64_t address, bool to_this_process,
                      struct gpu_share *share)
{
    *share = (struct gpu_share){.fd = -1};
    struct cuda_visit visit;
    kvf_status status = cuda_enter(gpu->context, &visit);
    if (status)
        return status;
    status = export_allocation(address, to_this_process, share);
    cuda_leave(&visit);
    return status;
}

static kvf_status open_handle(const struct gpu_share *share, cuda_address *start_out)
{
    kvf_status status = cuda_check(cuda.ipc_open(start_out, share->handle, IPC_LAZY_PEER_ACCESS),
                                   "open the peer's memory");
    if (status)
        return status;
    cuda_address base;
    size_t size;
    if (cuda.address_range(&base, &size, *start_out) == CUDA_OK &&
        share->length <= base + size - *start_out)
        return KVF_OK;
    cuda.ipc_close(*start_out);
    return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's allocation is shorter than it says");
}

static kvf_status map_allocation(const struct gpu *gpu, cuda_allocation allocation, size_t length,
                                 cuda_address *start_out)
{
    kvf_status status =
        cuda_check(cuda.address_reserve(start_out, length, 0, 0, 0), "reserve addresses");
    if (status)
        return status;
    status = cuda_check(cuda.map(*start_out, length, 0, allocation, 0), "map the peer's memory");
    if (!status) {
        struct cuda_access access = {{LOCATION_DEVICE, gpu->device}, ACCESS_READ_WRITE};
        status =
            cuda_check(cuda.set_access(*start_out, length, &access, 1), "reach the peer's GPU");
        if (status)
            cuda.unmap(*start_out, length);
    }
    if (status)
        cuda.address_free(*start_out, length);
    return status;
}

static kvf_status open_descriptor(const struct gpu *gpu, const struct gpu_share *share,
                                  cuda_address *start_out)
{
    cuda_allocation allocation;
    kvf_status status = cuda_check(
        cuda.allocation_import(&allocation, (void *)(intptr_t)share->fd, HANDLE_FILE_DESCRIPTOR),
        "open the peer's memory");
    if (status)
        return status;
    status = map_allocation(gpu, allocation, share->length, start_out);
    cuda.allocation_release(allocation); /* the mapping keeps it */
    return status;
}

kvf_status gpu_import(struct gpu *gpu, const struct gpu_share *share, struct gpu_mapping *mapping)
{
    struct cuda_visit visit;
    kvf_status status = cuda_enter(gpu->context, &visit);
    if (status)
        return status;
    cuda_address start = share->start;
    bool kernel_can_reach = true;
    if (share->kind == SHARE_HANDLE) {
        status = open_handle(share, &start);
    } else if (share->kind == SHARE_DESCRIPTOR) {
        status = open_descriptor(gpu, share, &start);
    } else {
        struct pointer_facts facts = pointer_study(start);
        kernel_can_reach =
            facts.context ? facts.context == gpu->context : facts.ordinal == gpu->device;
    }
    cuda_leave(&visit);
    *mapping = (struct gpu_mapping){gpu, share->kind, start, share->length, kernel_can_reach};
    return status;
}

void gpu_unmap(const struct gpu_mapping *mapping)
{
    struct cuda_visit visit;
    if (mapping->kind == SHARE_ADDRESS || cuda_enter(mapping->gpu->context, &visit) != KVF_OK)
        return;
    if (mapping->kind == SHARE_HANDLE) {
        cuda.ipc_close(mapping->start);
    } else {
        cuda.unmap(mapping->start, mapping->length);
        cuda.address_free(mapping->start, mapping->length);
    }
    cuda_leave(&visit);
}
