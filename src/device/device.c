/* An agent's set of devices: finding, opening, draining and closing them. */
#include "device/device.h"

#include "base/error.h"
#include "sys/clock.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_DEVICES 1024
#define DEFAULT_SMS 16 /* enough to fill NVLink or PCIe */

kvf_status context_enter(struct device_context context, struct device_scope *scope)
{
    bool has_context = context.ops && context.ops->enter;
    kvf_status status = has_context ? context.ops->enter(context.handle, scope) : KVF_OK;
    scope->ops = has_context && !status ? context.ops : NULL;
    return status;
}

void device_leave(struct device_scope *scope)
{
    if (scope->ops)
        scope->ops->leave(scope);
}

static void device_close(struct device *device)
{
    const struct device_ops *ops = device->context.ops;
    struct device_scope scope;
    device_enter(device, &scope); /* the batches are freed even if this fails */
    for (struct list *node; (node = list_pop(&device->spare_batches));) {
        struct copy_batch *batch = CONTAINER_OF(node, struct copy_batch, node);
        ops->event_destroy(batch->event);
        ops->free(batch->pieces);
        free(batch);
    }
    device_leave(&scope);
    if (ops->close)
        ops->close(device);
    pthread_mutex_destroy(&device->lock);
    free(device);
}

void device_set_close(struct device_set *set)
{
    for (struct device *device = atomic_exchange(&set->first, NULL), *next; device; device = next) {
        next = device->next;
        device_close(device);
    }
}

static kvf_status device_open(struct device_set *set, struct device_context context,
                              struct device **device_out)
{
    struct device *newest = atomic_load(&set->first);
    if (newest && newest->domain == MAX_DEVICES)
        return KVF_FAIL(KVF_ERR_LIMIT, "an agent can use %d GPU contexts", MAX_DEVICES);
    assert(context.ops->device_bytes >= sizeof(struct device));
    struct device *device = calloc(1, context.ops->device_bytes);
    if (!device)
        return FAIL_NO_MEMORY("a GPU");
    device->next = newest;
    device->context = context;
    device->domain = newest ? newest->domain + 1 : 1;
    pthread_mutex_init(&device->lock, NULL);
    list_init(&device->spare_batches);

    kvf_status status = context.ops->open ? context.ops->open(device) : KVF_OK;
    if (status) {
        device_close(device);
        return status;
    }
    device->max_blocks =
        (unsigned)min_u64(set->max_sms ? set->max_sms : DEFAULT_SMS, max_u64(device->sm_count, 1));
    atomic_store(&set->first, device);
    *device_out = device;
    return KVF_OK;
}

kvf_status device_get(struct device_set *set, struct device_context context,
                      struct device **device_out)
{
    pthread_mutex_lock(&set->lock);
    struct device *device = atomic_load(&set->first);
    while (device && !context_equal(device->context, context))
        device = device->next;
    kvf_status status = device ? KVF_OK : device_open(set, context, &device);
    pthread_mutex_unlock(&set->lock);
    if (!status)
        *device_out = device;
    return status;
}

kvf_status device_identify(struct device_set *set, struct kvf_desc desc, struct device **device_out)
{
    kvf_status status = KVF_ERR_NOT_FOUND;
    for (const struct device_ops *const *kind = set->kinds; *kind && status == KVF_ERR_NOT_FOUND;
         kind++)
        status = (*kind)->identify(set, desc, device_out);
    return status;
}

bool device_locate(const struct device_set *set, struct kvf_desc desc,
                   struct device_context *pinned_by)
{
    for (const struct device_ops *const *kind = set->kinds; *kind; kind++) {
        if ((*kind)->locate && (*kind)->locate(desc, pinned_by))
            return true;
    }
    return false;
}

bool device_sees(const struct device *device, uint64_t address)
{
    const struct device_ops *ops = device->context.ops;
    return ops->sees && ops->sees(device->context.handle, address);
}

kvf_status device_alloc_pinned(const struct device *device, size_t bytes, void **memory_out)
{
    kvf_status status;
    IN_CONTEXT (device->context, &status)
        status = device->context.ops->alloc(bytes, memory_out);
    return status;
}

void device_free_pinned(const struct device *device, void *memory)
{
    IN_CONTEXT (device->context, NULL)
        device->context.ops->free(memory);
}

kvf_status device_pin(const struct device *device, void *memory, size_t bytes)
{
    const struct device_ops *ops = device->context.ops;
    if (!ops->pin)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%s cannot pin memory", ops->name);
    kvf_status status;
    IN_CONTEXT (device->context, &status)
        status = ops->pin(memory, bytes);
    if (status || device_sees(device, (uintptr_t)memory))
        return status;
    device_unpin(device, memory);
    return KVF_FAIL(KVF_ERR_UNSUPPORTED, "the GPU sees pinned memory at another address");
}

void device_unpin(const struct device *device, void *memory)
{
    IN_CONTEXT (device->context, NULL)
        device->context.ops->unpin(memory);
}

kvf_status device_alloc(const struct device *device, size_t bytes, uint64_t *address_out)
{
    const struct device_ops *ops = device->context.ops;
    if (!ops->alloc_device)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%s memory cannot be allocated", ops->name);
    kvf_status status;
    IN_CONTEXT (device->context, &status)
        status = ops->alloc_device(bytes, address_out);
    return status;
}

void device_free(const struct device *device, uint64_t address)
{
    IN_CONTEXT (device->context, NULL)
        device->context.ops->free_device(address);
}

/* A stream that has failed counts as drained, since it runs nothing any more. */
static bool drain_stream(const struct device_ops *ops, void *stream, uint64_t deadline_ns)
{
    void *event = NULL;
    kvf_status status = ops->event_create(&event);
    if (!status)
        status = ops->record(event, stream);
    while (!status && (status = ops->query(event, "finish a copy")) == KVF_IN_PROGRESS &&
           clock_ns() < deadline_ns) {
        status = KVF_OK;
        nanosleep(&(struct timespec){.tv_nsec = 20 * MICROSECOND}, NULL);
    }
    if (status < KVF_OK)
        ops->synchronize(stream);
    if (event)
        ops->event_destroy(event);
    return status != KVF_IN_PROGRESS;
}

bool device_set_drain(struct device_set *set, uint64_t deadline_ns)
{
    bool drained = true;
    for (struct device *device = atomic_load(&set->first); device; device = device->next) {
        for (size_t i = 0; i < QUEUES && drained; i++)
            IN_CONTEXT (device->context, NULL)
                drained = drain_stream(device->context.ops, device->streams[i], deadline_ns);
    }
    return drained;
}

kvf_status device_set_flush_rdma(struct device_set *set)
{
    kvf_status status = KVF_OK;
    for (struct device *device = atomic_load(&set->first); device && !status;
         device = device->next) {
        /* A context that is gone has no kernel left to see the writes. */
        if (device->needs_rdma_flush)
            IN_CONTEXT (device->context, NULL)
                status = device->context.ops->flush_rdma();
    }
    return status;
}

void device_set_pci_bus_id(struct device *device, int domain, int bus, int slot)
{
    snprintf(device->pci_bus_id, sizeof device->pci_bus_id, "%04x:%02x:%02x.0", (unsigned)domain,
             (unsigned)bus, (unsigned)slot);
}
