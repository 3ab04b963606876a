/* Allocation, questions about pointers, and legacy IPC. */
#include "internal.h"

#include <stdio.h>
#include <unistd.h>

#define IPC_MAGIC 0x6e69646e617473

struct ipc_handle {
    uint64_t magic, inode;
    int pid, fd;
};

cuda_result cuMemAlloc_v2(cuda_address *address, size_t size)
{
    ENTER(HEALTHY | UNSAFE);
    if (!size)
        return CUDA_INVALID_VALUE;
    struct range range = {.kind = ALLOCATED, .size = size, .context = current()};
    CHECK(physical_create(current()->device, size, &range.physical));
    return range_add(range, size < GRANULE ? PAGE : GRANULE, address);
}

cuda_result cuMemAllocManaged(cuda_address *address, size_t size, unsigned flags)
{
    ENTER(HEALTHY | UNSAFE);
    if (!size || flags != ATTACH_GLOBAL)
        return CUDA_INVALID_VALUE;
    return range_add((struct range){.kind = MANAGED, .size = size, .context = current()}, PAGE,
                     address);
}

static struct range *range_starting(cuda_address address, enum range_kind kind)
{
    struct range *range = range_at(address);
    return range && range->start == address && range->kind == kind ? range : NULL;
}

/* Frees even after a sticky error, so that a test can count what is left. */
static cuda_result give_back(struct range *range, cuda_result if_missing)
{
    if (!range)
        return if_missing;
    range_remove(range);
    return current()->sticky;
}

cuda_result cuMemFree_v2(cuda_address address)
{
    ENTER(CONTEXT | UNSAFE);
    struct range *range = range_starting(address, ALLOCATED);
    return give_back(range ? range : range_starting(address, MANAGED),
                     address ? CUDA_INVALID_VALUE : CUDA_OK);
}

cuda_result cuMemGetInfo_v2(size_t *available, size_t *total)
{
    ENTER(HEALTHY);
    *total = (size_t)settings.memory_mib * MIB;
    *available = *total - min_u64(*total, physical_used(current()->device));
    return CUDA_OK;
}

cuda_result cuMemHostAlloc(void **memory, size_t size, unsigned flags)
{
    ENTER(HEALTHY | UNSAFE);
    if (!size || flags > (HOST_PORTABLE | HOST_DEVICE_MAP))
        return CUDA_INVALID_VALUE;
    if (settings.fail_host_alloc)
        return CUDA_OUT_OF_MEMORY;
    cuda_address address;
    CHECK(range_add((struct range){.kind = PINNED, .size = size, .context = current()}, PAGE,
                    &address));
    *memory = (void *)address;
    return CUDA_OK;
}

cuda_result cuMemFreeHost(void *memory)
{
    ENTER(CONTEXT | UNSAFE);
    return give_back(range_starting((uintptr_t)memory, PINNED), CUDA_INVALID_VALUE);
}

cuda_result cuMemHostRegister_v2(void *memory, size_t size, unsigned flags)
{
    ENTER(HEALTHY | UNSAFE);
    cuda_address start = (uintptr_t)memory;
    if (!start || !size || is_device_address(start) || flags > (HOST_PORTABLE | HOST_DEVICE_MAP))
        return CUDA_INVALID_VALUE;
    if (range_overlaps(start, size))
        return CUDA_ALREADY_REGISTERED;
    struct range range = {.kind = REGISTERED, .start = start, .size = size, .context = current()};
    return range_add(range, PAGE, NULL);
}

cuda_result cuMemHostUnregister(void *memory)
{
    ENTER(CONTEXT | UNSAFE);
    return give_back(range_starting((uintptr_t)memory, REGISTERED), CUDA_NOT_REGISTERED);
}

struct answer {
    size_t size;
    uint64_t value;
};

static struct answer describe(const struct range *range, unsigned attribute, cuda_address address)
{
    bool host = range->kind == PINNED || range->kind == REGISTERED;
    const struct range *whole = range->kind == MAPPED ? reservation_at(address) : range;
    switch (attribute) {
    case POINTER_CONTEXT:
        return (struct answer){8, (uintptr_t)range->context};
    case POINTER_MEMORY_TYPE:
        return (struct answer){4, host ? MEMORY_HOST : MEMORY_DEVICE};
    case POINTER_DEVICE_ADDRESS:
        return (struct answer){8, address};
    case POINTER_HOST_ADDRESS:
        return (struct answer){8, range->physical ? 0 : address};
    case POINTER_BUFFER_ID:
        return (struct answer){8, range->id};
    case POINTER_IS_MANAGED:
        return (struct answer){4, range->kind == MANAGED};
    case POINTER_DEVICE:
        if (range->physical)
            return (struct answer){4, (uint64_t)range->physical->device};
        return (struct answer){4, range->context ? (uint64_t)range->context->device : 0};
    case POINTER_IS_IPC_CAPABLE:
        return (struct answer){4, range->kind == ALLOCATED};
    case POINTER_RANGE_START:
        return (struct answer){8, whole->start};
    case POINTER_RANGE_SIZE:
        return (struct answer){8, whole->size};
    case POINTER_IS_MAPPED:
        return (struct answer){4, 1};
    case POINTER_HANDLE_TYPES:
        return (struct answer){8, range->physical ? range->physical->handle_types : 0};
    case POINTER_POOL:
        return (struct answer){8, 0};
    default:
        return (struct answer){0, 0};
    }
}

cuda_result cuPointerGetAttributes(unsigned count, unsigned *attributes, void **values,
                                   cuda_address address)
{
    static const struct range unknown;
    ENTER(DRIVER);
    const struct range *range = range_at(address);
    for (unsigned i = 0; i < count; i++) {
        struct answer answer = describe(range ? range : &unknown, attributes[i], address);
        if (!answer.size || !values[i])
            return CUDA_INVALID_VALUE;
        if (range && attributes[i] == POINTER_DEVICE_ADDRESS) {
            CHECK(admit(CONTEXT));
            if (!kernel_may_use(current(), address, 1, ACCESS_READ))
                return CUDA_INVALID_VALUE;
        }
        uint64_t wide = range ? answer.value : 0;
        uint32_t narrow = (uint32_t)wide;
        memcpy(values[i], answer.size == sizeof wide ? (void *)&wide : &narrow, answer.size);
    }
    return CUDA_OK;
}

cuda_result cuPointerSetAttribute(const void *value, unsigned attribute, cuda_address address)
{
    ENTER(CONTEXT);
    struct range *range = range_at(address);
    if (!range || attribute != POINTER_SYNC_MEMOPS)
        return CUDA_INVALID_VALUE;
    if (range->kind == MAPPED)
        return CUDA_NOT_SUPPORTED;
    range->syncs_memops = *(const unsigned *)value;
    return CUDA_OK;
}

cuda_result cuMemGetAddressRange_v2(cuda_address *start, size_t *size, cuda_address address)
{
    ENTER(HEALTHY);
    const struct range *range = range_at(address);
    if (!range)
        return CUDA_NOT_FOUND;
    if (start)
        *start = range->start;
    if (size)
        *size = range->size;
    return CUDA_OK;
}

cuda_result cuIpcGetMemHandle(struct cuda_ipc_handle *handle, cuda_address address)
{
    ENTER(HEALTHY);
    /* For a pointer inside an allocation, the handle is still that of its base. */
    const struct range *range = range_at(address);
    if (!range || range->kind != ALLOCATED)
        return CUDA_INVALID_VALUE;
    if (range->context != current())
        return CUDA_INVALID_CONTEXT;
    struct ipc_handle ours = {IPC_MAGIC, range->physical->inode, getpid(), range->physical->fd};
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &ours, sizeof ours);
    return CUDA_OK;
}

cuda_result cuIpcOpenMemHandle_v2(cuda_address *address, struct cuda_ipc_handle handle,
                                  unsigned flags)
{
    ENTER(HEALTHY | UNSAFE);
    struct ipc_handle theirs;
    memcpy(&theirs, &handle, sizeof theirs);
    if (theirs.magic != IPC_MAGIC || flags > IPC_LAZY_PEER_ACCESS)
        return CUDA_INVALID_VALUE;
    if (theirs.pid == getpid())
        return CUDA_INVALID_CONTEXT;
    for (struct range *range = ranges; range; range = range->next) {
        if (range->kind != OPENED || range->physical->inode != theirs.inode ||
            range->context->device != current()->device)
            continue;
        /* Only one context for each device may have it open. */
        if (range->context != current())
            return CUDA_ALREADY_MAPPED;
        range->opens++;
        *address = range->start;
        return CUDA_OK;
    }

    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs.pid, theirs.fd);
    struct physical *physical = physical_open(path);
    if (!physical)
        return CUDA_INVALID_HANDLE;
    int device = current()->device;
    bool reachable = device == physical->device || (flags && can_reach(device, physical->device));
    if (physical->inode != theirs.inode || !reachable) {
        cuda_result result =
            physical->inode != theirs.inode ? CUDA_INVALID_HANDLE : CUDA_NO_PEER_ACCESS;
        physical_release(physical);
        return result;
    }
    struct range range = {.kind = OPENED,
                          .size = physical->size,
                          .context = current(),
                          .physical = physical,
                          .opens = 1};
    return range_add(range, GRANULE, address);
}

cuda_result cuIpcCloseMemHandle(cuda_address address)
{
    ENTER(CONTEXT | UNSAFE);
    struct range *range = range_starting(address, OPENED);
    if (range && range->context != current())
        return CUDA_INVALID_CONTEXT;
    if (range && --range->opens)
        return current()->sticky;
    return give_back(range, CUDA_INVALID_VALUE);
}
