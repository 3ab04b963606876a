/* Walks a job's plan in pieces that each lie within one region on the sides that are wanted. */
#ifndef KVF_RELAY_WALK_H
#define KVF_RELAY_WALK_H

#include "relay/relay.h"

struct walk {
    const struct job *job;
    struct cursor at;
    uint64_t shortest, longest; /* segments of other lengths are passed over */
    struct region *region[SIDES];
    uint64_t address[SIDES];
    kvf_status status;
};

/* The caller holds the map's read lock. NULL, with the error set, when the job cannot use it. */
struct region *job_find_region(const struct job *job, enum side side, uint64_t device,
                               uint64_t address, kvf_status *status_out);

static inline bool walk_place(struct walk *walk, const struct segment *segment, enum side side,
                              uint64_t *length)
{
    uint64_t address = segment->address[side] + walk->at.offset;
    if (!region_holds(walk->region[side], segment->device[side], address)) {
        kvf_status status = KVF_OK;
        walk->region[side] =
            job_find_region(walk->job, side, segment->device[side], address, &status);
        walk->status = status;
    }
    if (!walk->region[side])
        return false;
    walk->address[side] = address;
    *length = min_u64(*length, walk->region[side]->end - address);
    return true;
}

/* The length of the next piece, up to `most`. Zero at the plan's end, and on failure. */
static inline uint64_t walk_peek(struct walk *walk, uint64_t most, bool local, bool remote)
{
    const struct plan *plan = &walk->job->plan;
    for (; walk->at.index < plan->count; walk->at.index++) {
        const struct segment *segment = &plan->segments[walk->at.index];
        if (segment->length < walk->shortest || segment->length > walk->longest)
            continue;
        uint64_t length = min_u64(segment->length - walk->at.offset, most);
        if ((local && !walk_place(walk, segment, LOCAL, &length)) ||
            (remote && !walk_place(walk, segment, REMOTE, &length)))
            return 0;
        return length;
    }
    return 0;
}

static inline void walk_advance(struct walk *walk, uint64_t length)
{
    walk->at.offset += length;
    if (walk->at.offset == walk->job->plan.segments[walk->at.index].length)
        walk->at = (struct cursor){.index = walk->at.index + 1};
}

#endif
