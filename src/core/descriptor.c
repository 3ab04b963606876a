#include "core/descriptor.h"

#include <stdio.h>

kvf_status check_mem_type(kvf_mem_type type)
{
    if ((unsigned)type > KVF_MEM_FILE)
        return KVF_FAIL(KVF_ERR_INVALID, "%d is no memory type", (int)type);
    return KVF_OK;
}

static kvf_status refuse(const struct coverage *coverage, struct kvf_desc desc, uint64_t index)
{
    char side[KVF_MAX_NAME_BYTES + 16] = "the local side";
    if (coverage->peer)
        snprintf(side, sizeof side, "peer '%s'", coverage->peer);
    kvf_set_error("%s descriptor %" PRIu64 " of %s " DESC_FORMAT, mem_type_name(coverage->type),
                  index, side, DESC_FIELDS(desc));
    if (desc_wraps(desc))
        return KVF_FAIL(KVF_ERR_INVALID, "%s overflows the address space", kvf_last_error());

    struct place start = desc_start(coverage->type, desc);
    struct region_filter any = {ALL_BACKENDS, coverage->last_stamp};
    const struct region *hint = NULL;
    if (region_map_covers(coverage->map, start, desc.length, any, &hint))
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "%s is not registered with a backend that can be used",
                        kvf_last_error());
    if (coverage->last_stamp != UINT64_MAX)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "%s " DEREGISTERED_SINCE, kvf_last_error());
    return KVF_FAIL(KVF_ERR_NOT_FOUND, "%s %s%s", kvf_last_error(),
                    region_map_at(coverage->map, start, any)
                        ? "runs past the end of registered memory"
                        : "is not in registered memory",
                    coverage->peer ? ", as far as its metadata says" : "");
}

kvf_status coverage_check_slowly(struct coverage *coverage, struct kvf_desc desc, uint64_t index)
{
    uint32_t covering = 0;
    const struct region *last = NULL;
    for (uint32_t untried = desc_wraps(desc) ? 0 : coverage->backends; untried;) {
        struct region_filter filter = {untried & -untried, coverage->last_stamp};
        const struct region *region = NULL;
        untried &= ~filter.backends;
        if (!region_map_covers(coverage->map, desc_start(coverage->type, desc), desc.length, filter,
                               &region))
            continue;
        last = region;
        covering |= filter.backends;
        if (region->start.address <= desc.address)
            covering |= region->backends & coverage->backends;
        untried &= ~covering;
    }
    if (!last)
        return refuse(coverage, desc, index);
    coverage->backends = covering;
    coverage->hint = (last->backends & covering) == covering ? last : NULL;
    return KVF_OK;
}
