#include "memory/cuda/pointer.h"

#include "base/error.h"

#include <inttypes.h>

struct pointer_facts pointer_study(uint64_t address)
{
    struct pointer_facts facts = {0};
    /* The documentation gives these two no width. */
    uint64_t has_ipc_handle = 0;
    uint64_t handle_types = 0;
    unsigned names[] = {POINTER_MEMORY_TYPE, POINTER_CONTEXT,    POINTER_DEVICE,
                        POINTER_RANGE_START, POINTER_RANGE_SIZE, POINTER_IS_IPC_CAPABLE,
                        POINTER_HANDLE_TYPES};
    void *values[] = {&facts.type,       (void *)&facts.context, &facts.ordinal, &facts.range_start,
                      &facts.range_size, &has_ipc_handle,        &handle_types};
    if (cuda.pointer_attributes(COUNT_OF(names), names, values, address) != CUDA_OK)
        return (struct pointer_facts){0};
    facts.has_ipc_handle = has_ipc_handle != 0;
    facts.has_descriptor = handle_types & HANDLE_FILE_DESCRIPTOR;
    return facts;
}

/* Virtual memory may be mapped from many allocations, one after the other. */
static kvf_status check_extent(const struct pointer_facts *first, uint64_t address, uint64_t end)
{
    for (;;) {
        cuda_address start = 0;
        size_t size = 0;
        kvf_status status =
            cuda_check(cuda.address_range(&start, &size, address), "find its allocation");
        if (status || start + size >= end)
            return status;
        address = start + size;
        struct pointer_facts next = pointer_study(address);
        if (first->context || next.context || next.type != MEMORY_DEVICE ||
            next.ordinal != first->ordinal)
            return KVF_FAIL(KVF_ERR_INVALID,
                            "it runs %" PRIu64
                            " bytes past its GPU allocation, which ends at 0x%" PRIx64,
                            end - address, address);
    }
}

/* cudaMemcpy() may otherwise return before its bytes have landed, and neither our streams nor a
 * card would wait for them. UCX asks for the same, so programs for NIXL rely on it. */
static bool make_blocking_copies_wait(uint64_t address)
{
    const unsigned yes = 1;
    if (cuda.pointer_set(&yes, POINTER_SYNC_MEMOPS, address) == CUDA_OK)
        return true;
    /* Virtual memory has only the context's flag. Host mapping is always on, so is left out. */
    unsigned flags;
    return cuda.context_set_flags && cuda.context_flags(&flags) == CUDA_OK &&
           cuda.context_set_flags((flags & ~CONTEXT_MAP_HOST) | CONTEXT_SYNC_MEMOPS) == CUDA_OK;
}

kvf_status gpus_find_owner(struct gpus *gpus, uint64_t address, uint64_t length,
                           struct gpu **gpu_out)
{
    if (cuda_load() != KVF_OK)
        return KVF_IN_PROGRESS;
    struct pointer_facts facts = pointer_study(address);
    if (facts.type != MEMORY_DEVICE)
        return KVF_FAIL(KVF_IN_PROGRESS, "it is not GPU memory; register host memory as DRAM");

    struct cuda_visit visit;
    kvf_status status = gpus_get(gpus, facts.context, facts.ordinal, gpu_out);
    if (!status)
        status = cuda_enter((*gpu_out)->context, &visit);
    if (status)
        return status;
    status = check_extent(&facts, address, address + length);
    if (!status && !make_blocking_copies_wait(address) &&
        !atomic_exchange(&gpus->warned_of_early_copies, true))
        kvf_log(KVF_LOG_WARN,
                "this CUDA driver lets cudaMemcpy() return before its bytes are in the memory at "
                "0x%" PRIx64 "; synchronise before a request, or let it wait for the stream",
                address);
    cuda_leave(&visit);
    return status;
}

bool context_sees(cuda_context context, uint64_t address)
{
    struct cuda_visit visit;
    if (cuda_enter(context, &visit) != KVF_OK)
        return false;
    unsigned name = POINTER_DEVICE_ADDRESS;
    cuda_address on_device = 0;
    cuda.pointer_attributes(1, &name, (void *[]){&on_device}, address);
    cuda_leave(&visit);
    return on_device == address;
}

cuda_context pinning_context(uint64_t address, uint64_t length)
{
    if (!cuda_is_loaded())
        return NULL;
    struct pointer_facts facts = pointer_study(address);
    bool pinned = facts.type == MEMORY_HOST && facts.context &&
                  address + length <= facts.range_start + facts.range_size;
    return pinned && context_sees(facts.context, address) ? facts.context : NULL;
}

bool is_device_pointer(uint64_t address)
{
    return cuda_is_loaded() && pointer_study(address).type == MEMORY_DEVICE;
}
