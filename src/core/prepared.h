/* A prepared list: blocks stored as strided runs, checked once. */
#ifndef KVF_CORE_PREPARED_H
#define KVF_CORE_PREPARED_H

#include "core/peer.h"

struct run {
    uint64_t first; /* the index of its first block */
    uint64_t address, length, device, stride;
};

struct kvf_list {
    kvf_agent *agent;
    struct peer *peer; /* NULL on the local side */
    kvf_mem_type type;
    uint32_t backends;   /* those that covered all of it when it was checked */
    uint64_t removals;   /* its region map's count then; `backends` holds while that stays */
    uint64_t last_stamp; /* of the regions that it was made from */
    uint64_t length;

    struct run *runs; /* one more than run_count, whose `first` is the length */
    size_t run_count, run_capacity;
    size_t *run_of; /* [index >> shift]: the run that holds index >> shift << shift */
    unsigned shift;
};

/* The index must be below the length. */
static inline struct kvf_desc list_block(const kvf_list *list, uint64_t index)
{
    const struct run *run = list->runs;
    if (list->run_count > 1) {
        size_t low = list->run_of[index >> list->shift];
        size_t high = list->run_of[(index >> list->shift) + 1];
        while (low < high) {
            size_t middle = (low + high + 1) / 2;
            if (list->runs[middle].first <= index)
                low = middle;
            else
                high = middle - 1;
        }
        run += low;
    }
    return (struct kvf_desc){run->address + (index - run->first) * run->stride, run->length,
                             run->device};
}

#endif
