/* Making one of the agent's regions: finding out what memory it is, and telling the backends. */
#include "core/descriptor.h"
#include "core/peer.h"
#include "memory/cuda/pointer.h"
#include "sys/identity.h"
#include "sys/pages.h"

#include <stdio.h>
#include <stdlib.h>

static bool is_told_of(const struct backend *backend, const struct region *region)
{
    const struct kvf_backend_ops *ops = &backend->type->ops;
    return ops->memory_register && (ops->mem_types & (1U << region->start.type));
}

void agent_release_region(kvf_agent *agent, struct region *region)
{
    if (is_storage_type(region->start.type)) {
        agent_close_file(agent, region);
        return;
    }
    struct cuda_visit visit;
    bool entered = region->gpu && cuda_enter(region->gpu->context, &visit) == KVF_OK;
    for (unsigned i = 0; i < region->hardware_count; i++) {
        const struct backend *backend = agent->backends[i];
        if ((region->backends & (1U << i)) && is_told_of(backend, region))
            backend->type->ops.memory_deregister(backend->state, region->hardware[i].handle);
    }
    if (entered)
        cuda_leave(&visit);
    free(region);
}

static kvf_status tell_backends(kvf_agent *agent, struct region *region, struct kvf_desc desc,
                                uint32_t backends)
{
    const struct kvf_memory memory = {region->start.type, region->read_only, desc};
    struct cuda_visit visit;
    kvf_status status = region->gpu ? cuda_enter(region->gpu->context, &visit) : KVF_OK;
    if (status)
        return status;
    for (unsigned i = 0; !status && i < region->hardware_count; i++) {
        const struct backend *backend = agent->backends[i];
        if ((backends & (1U << i)) && is_told_of(backend, region))
            status = backend->type->ops.memory_register(
                backend->state, &memory, &region->hardware[i].handle, &region->hardware[i].packed);
        region->backends |= status ? 0 : backends & (1U << i);
    }
    if (region->gpu)
        cuda_leave(&visit);
    return status;
}

static kvf_status admit_host_memory(kvf_agent *agent, struct region *region, struct kvf_desc desc,
                                    uint32_t backends)
{
    if (!region->read_only || probe_pages(desc.address, desc.length) == PAGES_WRITABLE)
        region->pinned_by = pinning_context(desc.address, desc.length);
    return tell_backends(agent, region, desc, backends);
}

/* What CUDA does not know may still be another maker's, if some backend's hardware takes it. */
static kvf_status admit_foreign_memory(kvf_agent *agent, struct region *region,
                                       struct kvf_desc desc, uint32_t backends)
{
    char why_not_cuda[ERROR_TEXT_BYTES];
    snprintf(why_not_cuda, sizeof why_not_cuda, "%s", kvf_last_error());
    region->home = HOME_FOREIGN;
    kvf_status status = tell_backends(agent, region, desc, backends);
    for (unsigned i = 0; !status && i < region->hardware_count; i++) {
        if (region->hardware[i].packed.length)
            return KVF_OK;
    }
    return status ? status : KVF_FAIL(KVF_ERR_BACKEND, "%s", why_not_cuda);
}

static kvf_status admit_gpu_memory(kvf_agent *agent, struct region *region, struct kvf_desc desc,
                                   uint32_t backends)
{
    kvf_status status =
        gpus_find_owner(&agent->shared.gpus, desc.address, desc.length, &region->gpu);
    if (status)
        return status == KVF_IN_PROGRESS ? admit_foreign_memory(agent, region, desc, backends)
                                         : status;
    region->home = (uint16_t)region->gpu->number;
    return tell_backends(agent, region, desc, backends);
}

kvf_status agent_create_region(kvf_agent *agent, kvf_mem_type type, struct kvf_desc desc,
                               uint32_t backends, bool read_only, struct region **region_out)
{
    struct region *region = region_new(agent->backend_count, 0);
    if (!region)
        return FAIL_NO_MEMORY("a region");
    region->start = desc_start(type, desc);
    region->end = desc.address + desc.length;
    region->read_only = read_only;
    region->serial = ++agent->last_serial;
    kvf_status status = random_id(&region->key);
    if (!status)
        status = type == KVF_MEM_VRAM ? admit_gpu_memory(agent, region, desc, backends)
                                      : admit_host_memory(agent, region, desc, backends);
    if (region->read_only)
        atomic_store(&agent->self->had_read_only_region, true);
    if (status)
        agent_release_region(agent, region);
    else
        *region_out = region;
    return status;
}
