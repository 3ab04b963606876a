/* A job's way from start to finish, whichever of frames and hardware carry it. */
#include "relay/gpu.h"
#include "relay/walk.h"

#include <inttypes.h>
#include <stdio.h>

static void reset(struct job *job, kvf_link *link)
{
    job->link = link;
    job->status = KVF_OK;
    job->route = KVF_ROUTE_NONE;
    job->was_answered = false;
    job->operations = 0;
    job->direct_bytes = 0;
    job->reason[0] = '\0';
    job->packed = (struct cursor){0};
    job->direct = (struct cursor){0};
    job->needs_flush = job->flush_failed = job->note_is_sent = false;
    job->direct_threshold = UINT64_MAX;
    list_init(&job->node);
    list_init(&job->packed_node);
    list_init(&job->direct_node);
    list_init(&job->note.node);
}

void job_start(kvf_link *link, struct job *job)
{
    reset(job, link);
    job->serial = ++link->out.jobs_started;
    job->earlier_cancel = job->op == KVF_WRITE ? atomic_load(&link->out.peer->last_cancel) : 0;
    list_append(&link->out.jobs, &job->node);
    link_activate(link);
    if (link_is_ready(link))
        job_divide(job);
    else
        link_connect_now(link);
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

void job_add_reason(struct job *job, const char *what, const char *why)
{
    size_t used = strlen(job->reason);
    snprintf(job->reason + used, sizeof job->reason - used, "; %s: %s", what, why);
}

/* On one host. NULL where a GPU can copy it through a mapping of the peer's memory. */
static const char *why_no_cuda_ipc(const struct job *job)
{
    if (job->link->relay->cuda_ipc_veto)
        return job->link->relay->cuda_ipc_veto;
    if (job->plan.type[REMOTE] != KVF_MEM_VRAM)
        return "the peer's side is host memory";
    return job->traits & JOB_PAGEABLE ? "the local memory is not pinned" : NULL;
}

static uint64_t direct_threshold_for(const struct job *job)
{
    const kvf_link *link = job->link;
    bool between_gpus =
        job->plan.type[LOCAL] == KVF_MEM_VRAM && job->plan.type[REMOTE] == KVF_MEM_VRAM;
    if (link->direct_threshold == UINT64_MAX || (job->traits & JOB_UNKEYED) ||
        (link->direct_gpu_only && !between_gpus))
        return UINT64_MAX;
    return job->traits & JOB_FOREIGN ? 1 : link->direct_threshold;
}

/* Returns whether a GPU copies all of it. */
static bool route_gpu_job(struct job *job)
{
    const kvf_link *link = job->link;
    if (!link->port)
        return true;
    const char *why_not = link->port->descriptors ? why_no_cuda_ipc(job) : NULL;
    if (why_not)
        job_add_reason(job, "no CUDA IPC", why_not);
    else if (link->direct_threshold != UINT64_MAX && job->direct_threshold == UINT64_MAX)
        job_add_reason(job, "staged", "the hardware cannot reach this memory");
    return link->port->descriptors && !why_not;
}

void job_divide(struct job *job)
{
    kvf_link *link = job->link;
    job->route = link->port ? link->port->route : KVF_ROUTE_SELF;
    memcpy(job->reason, link->out.reason, sizeof job->reason);
    job->direct_threshold = direct_threshold_for(job);
    if ((job->traits & JOB_FOREIGN) && job->direct_threshold != 1) {
        job_fail(job,
                 KVF_FAIL(KVF_ERR_UNSUPPORTED,
                          "GPU memory that is not CUDA's needs a lane that can put and get it (%s)",
                          job->reason));
        return;
    }
    if (job->plan.count && job_uses_gpu(job) && route_gpu_job(job)) {
        list_append(&link->out.copy_jobs, &job->direct_node);
        return;
    }
    if (job->plan.count && job->plan.shortest < job->direct_threshold)
        job_queue_frames(job);
    if (job->plan.count && job->plan.longest >= job->direct_threshold)
        list_append(&link->out.direct_jobs, &job->direct_node);
    job_settle(job);
}

void job_finish(struct job *job)
{
    if (job->direct_bytes)
        job->route = job->route == KVF_ROUTE_SHARED_MEMORY ? KVF_ROUTE_CUDA_IPC : KVF_ROUTE_DIRECT;
    list_remove(&job->node);
    job->link = NULL;
    job->finish(job);
}

void job_settle(struct job *job)
{
    if (job->needs_flush && !list_is_linked(&job->direct_node))
        direct_flush(job);
    if (job->batches_out || list_is_linked(&job->packed_node) ||
        list_is_linked(&job->direct_node) || list_is_linked(&job->note.node))
        return;
    if (job->frames_out) {
        if (!job->note_is_sent && note_may_precede_acks(job))
            link_send_note(job->link, &job->note);
        return;
    }
    if (job->op == KVF_READ && job->direct_bytes && job->route == KVF_ROUTE_RELAY &&
        job_uses_gpu(job)) {
        kvf_status status = gpus_flush_rdma(&job->link->relay->agent->gpus);
        if (status)
            job_note_failure(job, status);
    }
    if (job->status || !job->note.length || job->note_is_sent)
        job_finish(job);
    else
        link_send_note(job->link, &job->note);
}

static void abandon_frames(struct job *job)
{
    uint64_t slots = job->frames_out ? flights_detach(job) : 0;
    if (slots && job->op == KVF_WRITE)
        fence_cancel(job, slots);
}

/* Without a flush nothing tells which puts have landed, and only the connection's end stops the
 * others. This is repeated as they drain, so the fence that counts follows the last. */
static void abandon_puts(struct job *job)
{
    kvf_link *link = job->link;
    if (job->flush_failed)
        kvf_link_break(link, KVF_ERR_DISCONNECTED, "the puts of a WRITE could not be flushed");
    if (link->state != LINK_BROKEN || job->op != KVF_WRITE || !job->direct_bytes ||
        job->route != KVF_ROUTE_RELAY)
        return;
    fence_cancel(job, 0);
    fence_orphan_cancels(link);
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
    abandon_puts(job);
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
    if (region && region->home == HOME_FOREIGN && !(job->traits & JOB_FOREIGN))
        region = NULL;
    bool is_destination = (side == LOCAL) == (job->op == KVF_READ);
    if (!region || (region->read_only && is_destination))
        *status_out = KVF_FAIL(region ? KVF_ERR_INVALID : KVF_ERR_NOT_FOUND,
                               "%s memory at 0x%" PRIx64 " (device %" PRIu64 ") %s",
                               side == LOCAL ? "local" : "the peer's", address, device,
                               region ? "is read-only" : DEREGISTERED_SINCE);
    return *status_out ? NULL : region;
}

kvf_status job_scatter(struct job *job, enum side side, struct cursor start, const char *payload,
                       uint64_t bytes)
{
    kvf_link *link = job->link;
    struct region_map *regions = &link->relay->agent->regions;
    struct span *spans = link->relay->spans;
    struct walk walk = {.job = job, .at = start, .longest = job->direct_threshold - 1};
    const bool on_gpu = job->plan.type[side] == KVF_MEM_VRAM;

    pthread_rwlock_rdlock(&regions->lock);
    while (bytes && !walk.status) {
        uint64_t taken = 0;
        size_t count = 0;
        const struct region *first = NULL;
        for (uint64_t length;
             (length = walk_peek(&walk, bytes - taken, side == LOCAL, side == REMOTE));) {
            first = first ? first : walk.region[side];
            if (count == MOST_ENTRIES || (on_gpu && walk.region[side]->gpu != first->gpu))
                break;
            spans[count++] = (struct span){(char *)(uintptr_t)walk.address[side], length};
            taken += length;
            walk_advance(&walk, length);
            if (taken == bytes)
                break;
        }
        if (!on_gpu)
            scatter(payload, spans, count, job->plan.bytes > BULK_BYTES);
        else if (first && !walk.status && !stage_in(link, first->gpu, job, payload, count, NULL))
            walk.status = KVF_IN_PROGRESS;
        payload += taken;
        bytes -= taken;
    }
    pthread_rwlock_unlock(&regions->lock);
    return walk.status;
}
