/* A job's way from start to finish, whichever of frames and hardware carry it. */
#include "relay/link.h"

#include <inttypes.h>
#include <stdio.h>

static void reset(struct job *job, kvf_link *link)
{
    job->link = link;
    job->status = KVF_OK;
    job->route = KVF_ROUTE_NONE;
    job->operations = 0;
    job->direct_bytes = 0;
    job->fence_epoch = 0;
    job->reason[0] = '\0';
    job->packed = (struct cursor){0};
    job->direct = (struct cursor){0};
    job->needs_flush = false;
    list_init(&job->node);
    list_init(&job->packed_node);
    list_init(&job->direct_node);
    list_init(&job->note.node);
}

void job_start(kvf_link *link, struct job *job)
{
    reset(job, link);
    list_append(&link->out.jobs, &job->node);
    link_activate(link);
    if (link_is_ready(link))
        job_divide(job);
}

void job_refuse(struct job *job, kvf_status status)
{
    reset(job, NULL);
    job->status = status;
    snprintf(job->error, sizeof job->error, "%s", kvf_last_error());
    job->finish(job);
}

void job_queue_frames(struct job *job)
{
    struct initiator *out = &job->link->out;
    if (!list_is_linked(&job->packed_node))
        list_append(job->plan.bytes > BULK_BYTES ? &out->bulk_jobs : &out->short_jobs,
                    &job->packed_node);
}

void job_divide(struct job *job)
{
    kvf_link *link = job->link;
    job->route = link->port ? link->port->route : KVF_ROUTE_SELF;
    memcpy(job->reason, link->out.reason, sizeof job->reason);
    if (job->plan.count && job->plan.shortest < link->direct_threshold)
        job_queue_frames(job);
    if (job->plan.count && job->plan.longest >= link->direct_threshold)
        list_append(&link->out.direct_jobs, &job->direct_node);
    job_settle(job);
}

void job_finish(struct job *job)
{
    if (job->direct_bytes)
        job->route = KVF_ROUTE_DIRECT;
    list_remove(&job->node);
    job->link = NULL;
    job->finish(job);
}

void job_settle(struct job *job)
{
    if (job->needs_flush && !list_is_linked(&job->direct_node))
        direct_flush(job);
    if (job->batches_out || job->frames_out || list_is_linked(&job->packed_node) ||
        list_is_linked(&job->direct_node))
        return;
    if (job->status || !job->note.length)
        job_finish(job);
    else
        link_send_note(job->link, &job->note);
}

/* Their answers will be dropped, and a new epoch keeps them from landing on later data. */
static void abandon_frames(struct job *job)
{
    kvf_link *link = job->link;
    if (!job->frames_out)
        return;
    for (size_t i = 0; i < KVF_MAX_WINDOW; i++) {
        if (link->out.flights[i].job == job)
            link->out.flights[i].job = NULL;
    }
    job->frames_out = 0;
    if (job->op == KVF_WRITE) {
        uint64_t epoch = atomic_fetch_add(&link->relay->agent->last_epoch, 1) + 1;
        raise_to(&link->out.peer->epoch, epoch);
        job->fence_epoch = max_u64(job->fence_epoch, epoch);
    }
}

void job_note_failure(struct job *job, kvf_status status)
{
    if (job->status)
        return;
    job->status = status;
    kvf_set_error("%s peer '%s' over %s: %s", job->op == KVF_READ ? "READ from" : "WRITE to",
                  job->link->out.peer->name, job->link->relay->backend_name, kvf_last_error());
    snprintf(job->error, sizeof job->error, "%s", kvf_last_error());
}

void job_fail(struct job *job, kvf_status status)
{
    job_note_failure(job, status);
    list_remove(&job->packed_node);
    list_remove(&job->direct_node);
    list_remove(&job->note.node);
    abandon_frames(job);
    link_activate(job->link);
    job_settle(job);
}

void link_fail_jobs(kvf_link *link, kvf_status status, const char *reason)
{
    LIST_FOR_EACH (node, &link->out.jobs) {
        kvf_set_error("%s", reason);
        job_fail(CONTAINER_OF(node, struct job, node), status);
    }
}

struct region *job_find_region(const struct job *job, enum side side, uint64_t device,
                               uint64_t address, kvf_status *status_out)
{
    const struct relay *relay = job->link->relay;
    const struct region_map *map =
        side == LOCAL ? &relay->agent->regions : job->link->out.peer->regions;
    struct region *region =
        region_map_at(map, (struct place){job->plan.type[side], device, address},
                      (struct region_filter){1U << relay->backend_index, job->last_stamp[side]});
    bool is_destination = (side == LOCAL) == (job->op == KVF_READ);
    if (!region || (region->read_only && is_destination))
        *status_out = KVF_FAIL(region ? KVF_ERR_INVALID : KVF_ERR_NOT_FOUND,
                               "%s memory at 0x%" PRIx64 " (device %" PRIu64 ") %s",
                               side == LOCAL ? "local" : "the peer's", address, device,
                               region ? "is read-only" : "has been deregistered");
    return *status_out ? NULL : region;
}
