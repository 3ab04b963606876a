/* Creating and releasing a region: identifying its memory, and registering it with the backends. */
#include "core/descriptor.h"
#include "core/peer.h"
#include "sys/allocation.h"
#include "sys/identity.h"
#include "sys/pages.h"

#include <stdlib.h>

static bool backend_registers(const struct backend *backend, const struct region *region)
{
    const struct kvf_backend_ops *ops = &backend->type->ops;
    return ops->memory_register && (ops->mem_types & (1U << region->start.type));
}

static void deregister(const struct backend *backend, void *handle)
{
    for (unsigned i = 0; backend->type->transport.port_revoke && i < backend->worker_count; i++) {
        const kvf_port *port = &backend->workers[i].ports[PORT_NETWORK];
        worker_lock(&backend->workers[i]);
        if (port->state)
            port->transport.port_revoke(port->state, handle);
        worker_unlock(&backend->workers[i]);
    }
    backend->type->ops.memory_deregister(backend->state, handle);
}

void agent_release_region(kvf_agent *agent, struct region *region)
{
    struct device_scope scope;
    device_enter(region->device, &scope); /* the backends must let go even if this fails */
    for (unsigned i = 0; i < region->handle_count; i++) {
        const struct backend *backend = agent->backends[i];
        if (!(region->backends & (1U << i)))
            continue;
        if (is_storage_type(region->start.type))
            storage_file_close(backend->storage, region->handles[i].handle);
        else if (backend_registers(backend, region))
            deregister(backend, region->handles[i].handle);
    }
    device_leave(&scope);
    if (!atomic_load(&agent->closed)) /* closing goes in no order, and nobody will ask */
        dead_serials_add(&agent->dead_serials, region->serial);
    allocation_drop(region->allocation);
    free(region);
}

static kvf_status register_with_backends(kvf_agent *agent, struct region *region,
                                         struct kvf_desc desc, uint32_t backends)
{
    const struct kvf_memory memory = {region->start.type, region->read_only, desc, region->device,
                                      region->device ? region->device->pci_bus_id : NULL};
    struct device_scope scope;
    kvf_status status = device_enter(region->device, &scope);
    for (unsigned i = 0; !status && i < region->handle_count; i++) {
        const struct backend *backend = agent->backends[i];
        if ((backends & (1U << i)) && backend_registers(backend, region))
            status = backend->type->ops.memory_register(
                backend->state, &memory, &region->handles[i].handle, &region->handles[i].rkey);
        region->backends |= status ? 0 : backends & (1U << i);
    }
    device_leave(&scope);
    return status;
}

static kvf_status identify_and_register(kvf_agent *agent, struct region *region,
                                        struct kvf_desc desc, uint32_t backends)
{
    struct device_set *devices = &agent->shared.devices;
    kvf_status status = random_id(&region->key);
    if (status)
        return status;
    if (region->start.type == KVF_MEM_VRAM) {
        status = device_identify(devices, desc, &region->device);
        if (status)
            return status == KVF_ERR_NOT_FOUND ? KVF_ERR_BACKEND : status;
        region->crosses_hosts = ipc_crosses_hosts(region->device, desc.address);
        region->domain = region->device->domain;
    } else if (!region->read_only || probe_pages(desc.address, desc.length) == PAGES_WRITABLE) {
        device_locate(devices, desc, &region->pinned_by);
    }
    /* Its descriptor gives a peer all of an allocation, and the right to write it. */
    if (region->start.type == KVF_MEM_DRAM && !region->read_only)
        region->allocation = allocation_hold(desc.address, desc.length);
    region->is_mappable = region->allocation;
    return register_with_backends(agent, region, desc, backends);
}

kvf_status agent_create_region(kvf_agent *agent, kvf_mem_type type, struct kvf_desc desc,
                               const char *name, uint32_t backends, bool read_only,
                               struct region **region_out)
{
    kvf_status status = dead_serials_reserve(&agent->dead_serials, agent->last_serial + 1);
    if (status)
        return status;
    struct region *region = region_new(agent->backend_count, 0);
    if (!region)
        return FAIL_NO_MEMORY("a region");
    region->start = desc_start(type, desc);
    region->end = desc.address + desc.length;
    region->read_only = read_only;
    region->serial = ++agent->last_serial;
    status = is_storage_type(type) ? agent_open_file(agent, region, name, backends)
                                   : identify_and_register(agent, region, desc, backends);
    if (region->read_only)
        atomic_store(&agent->self->had_read_only_region, true);
    if (status)
        agent_release_region(agent, region);
    else
        *region_out = region;
    return status;
}
