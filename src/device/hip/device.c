/* The HIP kind of device: one of AMD's GPUs, with its streams, memory and copies. */
#include "device/hip/compiler.h"
#include "device/hip/internal.h"
#include "device/kernel/kernel.h"

#define CAPTURE_MODES 4

struct hip_device {
    struct device base;
    hip_module module;
    hip_function kernel;
};

static kvf_status load_kernel(struct hip_device *gpu, const char *target)
{
    const struct code_object *object;
    kvf_status status = hip_compile_kernel(target, &object);
    if (!status)
        status = hip_check(hip.module_load(&gpu->module, object->bytes), "load the copy kernel");
    if (!status)
        status = hip_check(hip.module_function(&gpu->kernel, gpu->module, KERNEL_NAME),
                           "find the copy kernel");
    return status;
}

static kvf_status hip_open(struct device *device)
{
    struct hip_properties properties;
    kvf_status status = hip_check(hip.properties(&properties, hip_ordinal(device->context.handle)),
                                  "describe the GPU");
    if (status)
        return status;
    device->sm_count = (unsigned)properties.compute_units;
    device_set_pci_bus_id(device, properties.pci_domain, properties.pci_bus, properties.pci_slot);
    IN_CONTEXT (device->context, &status) {
        status = load_kernel((struct hip_device *)device, properties.target);
        for (size_t i = 0; !status && i < QUEUES; i++) {
            hip_stream stream = NULL;
            status = hip_stream_create(true, &stream);
            device->streams[i] = stream;
        }
    }
    return status;
}

static void hip_close(struct device *device)
{
    struct hip_device *gpu = (struct hip_device *)device;
    IN_CONTEXT (device->context, NULL) {
        for (size_t i = 0; i < QUEUES && device->streams[i]; i++)
            hip_succeeded(hip.stream_destroy(device->streams[i]));
        if (gpu->module)
            hip_succeeded(hip.module_unload(gpu->module));
    }
}

/* While a GPU is entered, no call can spoil a graph that any thread is capturing. */
static kvf_status hip_enter(void *context, struct device_scope *scope)
{
    int previous;
    kvf_status status = hip_check(hip.get_device(&previous), "name the current GPU");
    if (!status)
        status = hip_check(hip.set_device(hip_ordinal(context)), "use its GPU");
    if (status)
        return status;
    unsigned mode = HIP_CAPTURE_RELAXED;
    hip_succeeded(hip.exchange_capture_mode(&mode));
    scope->saved = (unsigned)previous * CAPTURE_MODES + mode;
    return KVF_OK;
}

static void hip_leave(struct device_scope *scope)
{
    unsigned mode = scope->saved % CAPTURE_MODES;
    hip_succeeded(hip.exchange_capture_mode(&mode));
    hip_succeeded(hip.set_device((int)(scope->saved / CAPTURE_MODES)));
}

/* Coherent, or a kernel could find the buffer's last frame or table in its cache. */
static kvf_status hip_alloc(size_t bytes, void **memory_out)
{
    unsigned flags = HIP_HOST_PORTABLE | HIP_HOST_MAPPED | HIP_HOST_COHERENT;
    return hip_check(hip.host_alloc(memory_out, bytes, flags),
                     "allocate pinned memory for staging");
}

static void hip_free(void *memory)
{
    hip_succeeded(hip.host_free(memory));
}

static kvf_status hip_pin(void *memory, size_t bytes)
{
    return hip_check(hip.host_register(memory, bytes, HIP_HOST_PORTABLE | HIP_HOST_MAPPED),
                     "pin shared memory");
}

static void hip_unpin(void *memory)
{
    hip_succeeded(hip.host_unregister(memory));
}

static kvf_status hip_alloc_device(size_t bytes, uint64_t *address_out)
{
    void *memory = NULL;
    kvf_status status = hip_check(hip.alloc(&memory, bytes), "allocate GPU memory");
    *address_out = (uintptr_t)memory;
    return status;
}

static void hip_free_device(uint64_t address)
{
    hip_succeeded(hip.free(as_pointer(address)));
}

static hip_result launch_kernel(struct copy_batch *batch, hip_stream stream)
{
    const struct hip_device *gpu = (const struct hip_device *)batch->device;
    void *arguments[] = {(void *)&batch->pieces, &batch->piece_count, &batch->lanes};
    return hip.launch(gpu->kernel, batch->blocks, 1, 1, KERNEL_THREADS, 1, 1, 0, stream, arguments,
                      NULL);
}

static kvf_status hip_copy(struct copy_batch *batch, void *stream)
{
    hip_result result = batch->piece_count ? launch_kernel(batch, stream) : HIP_OK;
    for (size_t i = 0; result == HIP_OK && i < batch->copy_count; i++)
        result = hip.copy(as_pointer(batch->to[i]), as_pointer(batch->from[i]), batch->lengths[i],
                          HIP_ANY_DIRECTION, stream);
    return hip_check(result, "start a copy");
}

const struct device_ops hip_device_ops = {
    .name = "HIP",
    .device_bytes = sizeof(struct hip_device),
    .identify = hip_identify,
    .open = hip_open,
    .close = hip_close,
    .locate = hip_locate,
    .sees = hip_sees,
    .stream_context = hip_stream_context,
    .enter = hip_enter,
    .leave = hip_leave,
    .alloc = hip_alloc,
    .free = hip_free,
    .copy = hip_copy,
    .event_create = hip_event_create,
    .event_destroy = hip_event_destroy,
    .record = hip_record,
    .query = hip_query,
    .synchronize = hip_synchronize,
    .mark = hip_mark,
    .export = hip_export,
    .import = hip_import,
    .unmap = hip_unmap,
    .pin = hip_pin,
    .unpin = hip_unpin,
    .alloc_device = hip_alloc_device,
    .free_device = hip_free_device,
    .dmabuf = hip_dmabuf,
};
