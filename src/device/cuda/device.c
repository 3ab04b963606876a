/* The CUDA kind of device: a context, with its streams, events and copies. */
#include "device/cuda/internal.h"
#include "device/kernel/kernel.h"

/* NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD mean a stream of whichever context is current. */
#define LAST_DEFAULT_STREAM 2

static int attribute_of(const struct cuda_device *gpu, unsigned attribute)
{
    int value = 0;
    cuda.device_attribute(&value, attribute, gpu->id);
    return value;
}

static kvf_status create_streams_and_kernel(struct cuda_device *gpu)
{
    int lowest = 0;
    int highest = 0;
    kvf_status status = cuda_check(cuda.context_device(&gpu->id), "name a context's device");
    if (!status)
        status = cuda_check(cuda.priority_range(&lowest, &highest), "tell its priorities");
    /* At the highest priority, or a copy would wait behind every queued block of inference. */
    for (size_t i = 0; !status && i < QUEUES; i++) {
        cuda_stream stream = NULL;
        status = cuda_check(cuda.stream_create(&stream, STREAM_NON_BLOCKING, highest),
                            "create a stream");
        gpu->base.streams[i] = stream;
    }
    if (!status)
        status = cuda_check(cuda.module_load(&gpu->module, kernel_ptx), "load the copy kernel");
    if (!status)
        status = cuda_check(cuda.module_function(&gpu->kernel, gpu->module, KERNEL_NAME),
                            "find the copy kernel");
    return status;
}

static kvf_status cuda_open(struct device *device)
{
    struct cuda_device *gpu = (struct cuda_device *)device;
    kvf_status status;
    IN_CONTEXT (device->context, &status)
        status = create_streams_and_kernel(gpu);

    device->sm_count = (unsigned)attribute_of(gpu, DEVICE_SM_COUNT);
    device_set_pci_bus_id(device, attribute_of(gpu, DEVICE_PCI_DOMAIN),
                          attribute_of(gpu, DEVICE_PCI_BUS), attribute_of(gpu, DEVICE_PCI_SLOT));
    /* If the host cannot flush, as without GPUDirect, CUDA orders writes before later launches. */
    device->needs_rdma_flush = attribute_of(gpu, DEVICE_RDMA_ORDERING) < RDMA_ORDERED_FOR_OWNER &&
                               (attribute_of(gpu, DEVICE_RDMA_FLUSH_OPTIONS) & RDMA_FLUSH_BY_HOST);
    return status;
}

static void cuda_close(struct device *device)
{
    struct cuda_device *gpu = (struct cuda_device *)device;
    IN_CONTEXT (device->context, NULL) {
        for (size_t i = 0; i < QUEUES && device->streams[i]; i++)
            cuda.stream_destroy(device->streams[i]);
        if (gpu->module)
            cuda.module_unload(gpu->module);
    }
    if (atomic_load(&gpu->retained))
        cuda.primary_release(gpu->id);
}

static kvf_status cuda_alloc(size_t bytes, void **memory_out)
{
    return cuda_check(cuda.host_alloc(memory_out, bytes, HOST_PORTABLE | HOST_DEVICE_MAP),
                      "allocate pinned memory for staging");
}

static void cuda_free(void *memory)
{
    cuda.host_free(memory);
}

static kvf_status cuda_pin(void *memory, size_t bytes)
{
    return cuda_check(cuda.host_register(memory, bytes, HOST_PORTABLE | HOST_DEVICE_MAP),
                      "pin shared memory");
}

static void cuda_unpin(void *memory)
{
    cuda.host_unregister(memory);
}

static kvf_status cuda_alloc_device(size_t bytes, uint64_t *address_out)
{
    cuda_address address = 0;
    kvf_status status = cuda_check(cuda.alloc(&address, bytes), "allocate GPU memory");
    *address_out = address;
    return status;
}

static void cuda_free_device(uint64_t address)
{
    cuda.free(address);
}

static kvf_status cuda_flush_rdma(void)
{
    return cuda_check(cuda.flush_rdma_writes(RDMA_FLUSH_CURRENT_CONTEXT, RDMA_FLUSH_TO_OWNER),
                      "make RDMA writes visible");
}

/* While a context is entered, no call can spoil a graph that any thread is capturing. */
static kvf_status cuda_enter(void *context, struct device_scope *scope)
{
    kvf_status status = cuda_check(cuda.context_push(context), "use its context");
    scope->saved = CAPTURE_RELAXED;
    if (!status)
        cuda.exchange_capture_mode(&scope->saved);
    return status;
}

static void cuda_leave(struct device_scope *scope)
{
    cuda_context left;
    cuda.exchange_capture_mode(&scope->saved);
    cuda.context_pop(&left);
}

static cuda_result launch_kernel(struct copy_batch *batch, cuda_stream stream)
{
    const struct cuda_device *gpu = (const struct cuda_device *)batch->device;
    void *arguments[] = {(void *)&batch->pieces, &batch->piece_count, &batch->lanes};
    return cuda.launch(gpu->kernel, batch->blocks, 1, 1, KERNEL_THREADS, 1, 1, 0, stream, arguments,
                       NULL);
}

static cuda_result launch_engines(struct copy_batch *batch, cuda_stream stream)
{
    struct cuda_copy_attributes attributes = {.source_order = SOURCE_IN_STREAM_ORDER};
    cuda_address *to = (cuda_address *)batch->to;
    cuda_address *from = (cuda_address *)batch->from;
    size_t first = 0;
    size_t failed;
    if (batch->copy_count > 1 && cuda.copy_batch_13)
        return cuda.copy_batch_13(to, from, batch->lengths, batch->copy_count, &attributes, &first,
                                  1, stream);
    if (batch->copy_count > 1 && cuda.copy_batch_12)
        return cuda.copy_batch_12(to, from, batch->lengths, batch->copy_count, &attributes, &first,
                                  1, &failed, stream);
    cuda_result result = CUDA_OK;
    for (size_t i = 0; result == CUDA_OK && i < batch->copy_count; i++)
        result = cuda.copy(batch->to[i], batch->from[i], batch->lengths[i], stream);
    return result;
}

static kvf_status cuda_copy(struct copy_batch *batch, void *stream)
{
    cuda_result result = batch->piece_count ? launch_kernel(batch, stream) : CUDA_OK;
    return cuda_check(result == CUDA_OK ? launch_engines(batch, stream) : result, "start a copy");
}

static kvf_status cuda_event_create(void **event_out)
{
    cuda_event event;
    kvf_status status = cuda_check(cuda.event_create(&event, EVENT_NO_TIMING), "create an event");
    if (!status)
        *event_out = event;
    return status;
}

static void cuda_event_destroy(void *event)
{
    cuda.event_destroy(event);
}

static kvf_status cuda_record(void *event, void *stream)
{
    return cuda_check(cuda.event_record(event, stream), "record an event");
}

static kvf_status cuda_query(void *event, const char *what)
{
    cuda_result result = cuda.event_query(event);
    return result == CUDA_NOT_READY ? KVF_IN_PROGRESS : cuda_check(result, what);
}

static void cuda_synchronize(void *stream)
{
    cuda.stream_synchronize(stream);
}

static kvf_status cuda_stream_context(void *stream, void **context)
{
    cuda_context found = *context;
    kvf_status status = cuda_load();
    if (!status && (uintptr_t)stream > LAST_DEFAULT_STREAM)
        status = cuda_check(cuda.stream_context(stream, &found), "use the stream");
    if (!status && !found && (cuda.context_current(&found) != CUDA_OK || !found))
        status = KVF_FAIL(KVF_ERR_INVALID,
                          "the request has no GPU memory here, and this thread no CUDA context");
    *context = found;
    return status;
}

static kvf_status mark_stream(cuda_stream stream, void **event_out)
{
    unsigned capturing = 0;
    kvf_status status = cuda_check(cuda.stream_is_capturing(stream, &capturing), "use the stream");
    return status ? status : dependency_mark_stream(&cuda_device_ops, stream, capturing, event_out);
}

/* Makes an event of our own, since the application may record its event again, or destroy it. */
static kvf_status cuda_mark(void *their_stream, void *their_event, void **event_out)
{
    if (!their_event)
        return mark_stream(their_stream, event_out);
    kvf_status status = cuda_query(their_event, "use the event");
    if (status != KVF_IN_PROGRESS)
        return status;
    cuda_stream stream;
    status = cuda_check(cuda.stream_create(&stream, STREAM_NON_BLOCKING, 0), "create a stream");
    if (status)
        return status;
    status = cuda_check(cuda.stream_wait_event(stream, their_event, 0), "wait for the event");
    if (!status)
        status = mark_stream(stream, event_out);
    cuda.stream_destroy(stream);
    return status;
}

const struct device_ops cuda_device_ops = {
    .name = "CUDA",
    .device_bytes = sizeof(struct cuda_device),
    .identify = cuda_identify,
    .open = cuda_open,
    .close = cuda_close,
    .locate = cuda_locate,
    .sees = cuda_sees,
    .stream_context = cuda_stream_context,
    .enter = cuda_enter,
    .leave = cuda_leave,
    .alloc = cuda_alloc,
    .free = cuda_free,
    .copy = cuda_copy,
    .event_create = cuda_event_create,
    .event_destroy = cuda_event_destroy,
    .record = cuda_record,
    .query = cuda_query,
    .synchronize = cuda_synchronize,
    .mark = cuda_mark,
    .export = cuda_export,
    .import = cuda_import,
    .unmap = cuda_unmap,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .alloc_device = cuda_alloc_device,
    .free_device = cuda_free_device,
    .crosses_hosts = cuda_crosses_hosts,
    .dmabuf = cuda_dmabuf,
    .flush_rdma = cuda_flush_rdma,
};
