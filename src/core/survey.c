/* What kinds of memory a request touches. Plain, writable host memory needs no look. */
#include "core/xfer.h"

#include <inttypes.h>

struct survey {
    kvf_xfer *xfer;
    enum side side;
    unsigned backend;
    bool is_ours, is_destination;
};

static kvf_status note_region(const struct survey *survey, const struct region *region,
                              uint64_t address)
{
    struct job *job = &survey->xfer->job;
    if (survey->is_destination && region->read_only)
        return KVF_FAIL(KVF_ERR_INVALID, "the %s destination at 0x%" PRIx64 " is read-only",
                        survey->side == LOCAL ? "local" : "remote", address);
    if (!job_uses_gpu(job))
        return KVF_OK;
    if (survey->is_ours && region->home == HOME_HOST && !region->pinned_by)
        job->traits |= JOB_PAGEABLE;
    if (!region->hardware[survey->backend].packed.length)
        job->traits |= JOB_UNKEYED;
    if (region->home == HOME_FOREIGN)
        job->traits |= JOB_FOREIGN;
    if (region->gpu && !survey->xfer->gpu_context)
        survey->xfer->gpu_context = region->gpu->context;
    return KVF_OK;
}

static kvf_status survey_side(const struct survey *survey, const struct region_map *map)
{
    const struct plan *plan = &survey->xfer->job.plan;
    const struct region_filter filter = {1U << survey->backend,
                                         survey->xfer->job.last_stamp[survey->side]};
    const struct region *region = NULL;
    for (const struct segment *segment = plan->segments; segment < plan->segments + plan->count;
         segment++) {
        struct place at = {plan->type[survey->side], segment->device[survey->side],
                           segment->address[survey->side]};
        for (uint64_t end = at.address + segment->length; at.address < end;
             at.address = region->end) {
            if (region_holds(region, at.device, at.address))
                continue;
            region = region_map_at(map, at, filter);
            /* One that has just been deregistered fails the request when it gets there. */
            kvf_status status = region ? note_region(survey, region, at.address) : KVF_OK;
            if (status || !region)
                return status;
        }
    }
    return KVF_OK;
}

kvf_status xfer_survey(kvf_xfer *xfer, const struct backend *backend)
{
    kvf_status status = KVF_OK;
    xfer->job.traits = 0;
    xfer->gpu_context = NULL;
    for (enum side side = LOCAL; !status && side < SIDES; side++) {
        struct survey survey = {xfer, side, backend->index, side == LOCAL || xfer->peer->is_self,
                                (side == LOCAL) == (xfer->job.op == KVF_READ)};
        const struct peer *owner = side == LOCAL ? xfer->agent->self : xfer->peer;
        if (is_storage_type(xfer->job.plan.type[side]))
            continue;
        if (!job_uses_gpu(&xfer->job) &&
            !(survey.is_destination && atomic_load(&owner->had_read_only_region)))
            continue;
        struct region_map *map = xfer_regions(xfer, side);
        pthread_rwlock_rdlock(&map->lock);
        status = survey_side(&survey, map);
        pthread_rwlock_unlock(&map->lock);
    }
    return status;
}
