/* What the driver knows about an address. */
#ifndef KVF_MEMORY_CUDA_POINTER_H
#define KVF_MEMORY_CUDA_POINTER_H

#include "memory/cuda/gpu.h"

struct pointer_facts {
    unsigned type;        /* MEMORY_HOST where pinned, MEMORY_DEVICE, or 0 where it is unknown */
    cuda_context context; /* NULL for a virtual-memory allocation */
    int ordinal;
    cuda_address range_start;
    size_t range_size;
    bool has_ipc_handle, has_descriptor;
};

/* The driver must be loaded. All is zero until it has been initialised. */
struct pointer_facts pointer_study(uint64_t address);

/* For registering: it also makes blocking copies into the memory wait for their bytes.
 * KVF_IN_PROGRESS, with the reason as the error's text, where the memory is not CUDA's. */
kvf_status gpus_find_owner(struct gpus *gpus, uint64_t address, uint64_t length,
                           struct gpu **gpu_out);

/* Whether its kernels see pinned memory at the same address as the host does. */
bool context_sees(cuda_context context, uint64_t address);

/* The context that pinned the whole range, so that kernels see it at the same address, or NULL. */
cuda_context pinning_context(uint64_t address, uint64_t length);

bool is_device_pointer(uint64_t address);

#endif
