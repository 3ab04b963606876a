/* Checking that descriptors lie in registered memory, and naming the one that does not. */
#ifndef KVF_CORE_DESCRIPTOR_H
#define KVF_CORE_DESCRIPTOR_H

#include "base/error.h"
#include "memory/region.h"

#include <inttypes.h>

#define DESC_FORMAT "(address 0x%" PRIx64 ", length %" PRIu64 ", device %" PRIu64 ")"
#define DESC_FIELDS(desc) (desc).address, (desc).length, (desc).device

#define ALL_BACKENDS UINT32_MAX

static inline bool desc_wraps(struct kvf_desc desc)
{
    return desc.length > UINT64_MAX - desc.address;
}

static inline struct place desc_start(kvf_mem_type type, struct kvf_desc desc)
{
    return (struct place){type, desc.device, desc.address};
}

/* One side's memory, checked descriptor by descriptor under the map's read lock. */
struct coverage {
    const struct region_map *map;
    const char *peer; /* NULL for the local side */
    kvf_mem_type type;
    uint32_t backends;   /* those that cover everything so far */
    uint64_t last_stamp; /* UINT64_MAX, unless the descriptors have passed before */
    const struct region *hint;
};

kvf_status coverage_check_slowly(struct coverage *coverage, struct kvf_desc desc, uint64_t index);

/* Narrows `backends`, and fails where none would be left. `index` names the descriptor. */
static inline kvf_status coverage_check(struct coverage *coverage, struct kvf_desc desc,
                                        uint64_t index)
{
    const struct region *hint = coverage->hint;
    if (!desc.length ||
        (region_holds(hint, desc.device, desc.address) && desc.length <= hint->end - desc.address))
        return KVF_OK;
    return coverage_check_slowly(coverage, desc, index);
}

kvf_status check_mem_type(kvf_mem_type type);

#endif
