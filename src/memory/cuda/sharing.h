/* Mapping one allocation of GPU memory into another process. */
#ifndef KVF_MEMORY_CUDA_SHARING_H
#define KVF_MEMORY_CUDA_SHARING_H

#include "memory/cuda/gpu.h"

enum share_kind {
    SHARE_NONE,
    SHARE_HANDLE,     /* from cuMemAlloc */
    SHARE_DESCRIPTOR, /* virtual memory */
    SHARE_ADDRESS,    /* within one process, where CUDA refuses its own handles */
};

struct gpu_share {
    enum share_kind kind;
    uint64_t start, length; /* of the allocation, at its owner */
    struct cuda_ipc_handle handle;
    int fd; /* -1 unless it is SHARE_DESCRIPTOR; the holder closes it */
};

struct gpu_mapping {
    struct gpu *gpu;
    enum share_kind kind;
    uint64_t start, length; /* here */
    bool kernel_can_reach;
};

kvf_status gpu_export(const struct gpu *gpu, uint64_t address, bool to_this_process,
                      struct gpu_share *share);
kvf_status gpu_import(struct gpu *gpu, const struct gpu_share *share, struct gpu_mapping *mapping);

/* No copy may be using it. */
void gpu_unmap(const struct gpu_mapping *mapping);

#endif
