#include "memory/reach.h"

#include "base/error.h"

#include <inttypes.h>

static struct device_context context_of(const struct region *region)
{
    return region->device ? region->device->context : region->pinned_by;
}

kvf_status region_choose_device(struct device_set *set, const struct region *region,
                                const struct region *other, bool bounces,
                                struct device **device_out)
{
    const struct region *chosen = !region->device && other && other->device ? other : region;
    const struct device_ops *kind = context_of(chosen).ops;
    const struct region *both[] = {region, other};
    for (size_t i = 0; i < COUNT_OF(both) && both[i]; i++) {
        bool is_bounced = bounces && both[i]->domain == DOMAIN_HOST;
        if (!kind || (context_of(both[i]).ops != kind && !is_bounced))
            return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%s cannot reach the memory at 0x%" PRIx64,
                            kind ? kind->name : "a GPU", both[i]->start.address);
    }
    *device_out = chosen->device;
    return chosen->device ? KVF_OK : device_get(set, chosen->pinned_by, device_out);
}

bool region_is_in_reach(struct region *region, const struct device *device)
{
    if (region->device)
        return region->device == device;
    if (context_equal(region->pinned_by, device->context) ||
        atomic_load(&region->seen_by) == device)
        return true;
    if (!device_sees(device, region->start.address))
        return false;
    atomic_store(&region->seen_by, device);
    return true;
}

kvf_status dependency_add_streams(struct dependency *dependency, const struct device_set *set,
                                  const struct kvf_stream *streams, size_t count,
                                  struct region_map *regions, const struct device *preferred)
{
    kvf_status status = count && !streams ? FAIL_NULL(streams) : KVF_OK;
    for (size_t i = 0; !status && i < count; i++) {
        struct place place = {KVF_MEM_VRAM, streams[i].device, streams[i].address};
        pthread_rwlock_rdlock(&regions->lock);
        const struct region *region =
            region_map_at(regions, place, (struct region_filter){UINT32_MAX, UINT64_MAX});
        const struct device *device = region && region->device ? region->device : preferred;
        pthread_rwlock_unlock(&regions->lock);
        status = dependency_add(dependency, set, streams[i].stream, NULL, device);
    }
    return status;
}
