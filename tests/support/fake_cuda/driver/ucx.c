/* The calls of ucx.h that need nothing private to another file. */
#include "internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define REFUSE(symbol)                                                                             \
    cuda_result symbol(void)                                                                       \
    {                                                                                              \
        return CUDA_NOT_SUPPORTED;                                                                 \
    }
UCX_REFUSED_CALLS(REFUSE)

cuda_result cuDeviceGetUuid(struct cuda_uuid *uuid, int device)
{
    ENTER(DRIVER);
    if (!is_device(device))
        return CUDA_INVALID_DEVICE;
    *uuid = (struct cuda_uuid){{'G', 'P', 'U', (char)settings.host, (char)device}};
    return CUDA_OK;
}

cuda_result cuDeviceGetUuid_v2(struct cuda_uuid *uuid, int device)
{
    return cuDeviceGetUuid(uuid, device);
}

cuda_result cuDeviceTotalMem_v2(size_t *bytes, int device)
{
    ENTER(DRIVER);
    *bytes = (size_t)settings.memory_mib * MIB;
    return is_device(device) ? CUDA_OK : CUDA_INVALID_DEVICE;
}

/* The descriptor's position is where the range starts. */
cuda_result cuMemGetHandleForAddressRange(void *handle, cuda_address start, size_t size,
                                          unsigned type, unsigned long long flags)
{
    ENTER(DRIVER);
    const struct range *range = range_at(start);
    if (!settings.dma_buf || flags)
        return CUDA_NOT_SUPPORTED;
    if (type != RANGE_HANDLE_DMABUF || !range || !range->physical || (start | size) % PAGE ||
        size > range->start + round_up(range->size, PAGE) - start)
        return CUDA_INVALID_VALUE;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", range->physical->fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return CUDA_OUT_OF_MEMORY;
    lseek(fd, (off_t)(start - range->start), SEEK_SET);
    *(int *)handle = fd;
    return CUDA_OK;
}

/* UCX asks only for these two. */
cuda_result cuGetProcAddress_v2(const char *name, void **call, int version, uint64_t flags,
                                unsigned *outcome)
{
    (void)version;
    (void)flags;
    void (*found)(void) = NULL;
    if (strcmp(name, "cuCtxSetFlags") == 0 && settings.driver_version >= 12010)
        found = (void (*)(void))cuCtxSetFlags;
    if (strcmp(name, "cuMemGetHandleForAddressRange") == 0)
        found = (void (*)(void))cuMemGetHandleForAddressRange;
    memcpy((void *)call, (const void *)&found, sizeof found);
    if (outcome)
        *outcome = found ? SYMBOL_FOUND : SYMBOL_MISSING;
    return CUDA_OK;
}

cuda_result cuMemGetAllocationPropertiesFromHandle(struct cuda_allocation_properties *properties,
                                                   cuda_allocation handle)
{
    ENTER(DRIVER);
    const struct physical *physical = physical_find(handle);
    if (!physical)
        return CUDA_INVALID_VALUE;
    *properties =
        (struct cuda_allocation_properties){.type = ALLOCATION_PINNED,
                                            .handle_types = physical->handle_types,
                                            .location = {LOCATION_DEVICE, physical->device}};
    return CUDA_OK;
}

cuda_result cuMemcpyDtoDAsync_v2(cuda_address to, cuda_address from, size_t size,
                                 cuda_stream stream)
{
    return cuMemcpyAsync(to, from, size, stream);
}

static bool is_known(cuda_address address)
{
    LOCK();
    return range_at(address) != NULL;
}

/* Unlike the plural, it fails for a pointer that CUDA does not know. */
cuda_result cuPointerGetAttribute(void *value, unsigned attribute, cuda_address address)
{
    return is_known(address) ? cuPointerGetAttributes(1, &attribute, &value, address)
                             : CUDA_INVALID_VALUE;
}

struct callback {
    cuda_stream_callback function;
    cuda_stream stream;
    void *argument;
};

static void call_back(void *argument)
{
    struct callback callback = *(struct callback *)argument;
    free(argument);
    callback.function(callback.stream, CUDA_OK, callback.argument);
}

/* UCX calls this from threads that have no context, so the stream's own must do. A real driver also
 * calls back after a sticky error, and this one does not. */
cuda_result cuStreamAddCallback(cuda_stream stream, cuda_stream_callback function, void *argument,
                                unsigned flags)
{
    ENTER(DRIVER);
    CHECK(stream_find(&stream));
    if (flags || stream->capture)
        return CUDA_INVALID_VALUE;
    struct callback *callback = allocate(sizeof *callback);
    *callback = (struct callback){function, stream, argument};
    queue_add(stream,
              (struct work){.kind = WORK_HOST, .function = call_back, .argument = callback});
    return CUDA_OK;
}
