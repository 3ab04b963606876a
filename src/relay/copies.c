/* Requests that a GPU copies straight from buffer to buffer: within the agent, or through a mapping
 * of the peer's memory. Pageable memory, which no GPU can reach, goes by way of the batch's frame.
 */
#include "memory/cuda/pointer.h"
#include "relay/gpu.h"
#include "relay/walk.h"

#include <stdio.h>

/* What has been launched can only be drained. */
#define BATCH_BYTES (256 * MIB)

struct filling {
    kvf_link *link;
    struct job *job;
    struct walk walk;
    struct gpu_batch *batch;

    /* These hold for as long as the walk stays in the same regions and the same loan. */
    const struct region *regions[SIDES];
    const struct region *loan;
    bool kernel_can_reach;
};

static enum side host_side(const struct job *job)
{
    return job->plan.type[LOCAL] == KVF_MEM_VRAM ? REMOTE : LOCAL;
}

static enum side destination(const struct job *job)
{
    return job->op == KVF_READ ? LOCAL : REMOTE;
}

static bool is_in_reach(struct region *region, const struct gpu *gpu)
{
    if (region->gpu)
        return region->gpu == gpu;
    if (region->pinned_by == gpu->context || atomic_load(&region->seen_by) == gpu)
        return true;
    if (!context_sees(gpu->context, region->start.address))
        return false;
    atomic_store(&region->seen_by, gpu);
    return true;
}

static kvf_status choose_gpu(const struct filling *filling, struct gpu **gpu_out)
{
    struct region *const *regions = filling->walk.region;
    for (enum side side = LOCAL; side < (filling->link->port ? REMOTE : SIDES); side++) {
        bool bounces = (filling->job->traits & JOB_PAGEABLE) && regions[side]->home == HOME_HOST;
        if (!regions[side]->gpu && !regions[side]->pinned_by && !bounces)
            return KVF_FAIL(KVF_ERR_UNSUPPORTED, "CUDA cannot reach the memory at 0x%llx",
                            (unsigned long long)filling->walk.address[side]);
    }
    *gpu_out =
        regions[LOCAL]->gpu || filling->link->port ? regions[LOCAL]->gpu : regions[REMOTE]->gpu;
    return *gpu_out ? KVF_OK
                    : gpus_get(&filling->link->relay->agent->gpus, regions[LOCAL]->pinned_by, 0,
                               gpu_out);
}

/* KVF_IN_PROGRESS where the piece must wait, or belongs in another batch. */
static kvf_status enter_regions(struct filling *filling)
{
    const struct walk *walk = &filling->walk;
    bool pageable = filling->job->traits & JOB_PAGEABLE;
    struct gpu *gpu = NULL;
    kvf_status status = choose_gpu(filling, &gpu);
    if (!status && filling->batch && filling->batch->gpu != gpu)
        status = KVF_IN_PROGRESS;
    if (!status && filling->link->port)
        status = loan_find(filling->link, gpu, walk->region[REMOTE], walk->address[REMOTE],
                           &filling->loan);
    if (status)
        return status;
    if (!filling->batch)
        filling->batch = stage_take(filling->link, gpu, QUEUE_COPY, pageable);

    filling->regions[LOCAL] = walk->region[LOCAL];
    filling->regions[REMOTE] = walk->region[REMOTE];
    filling->kernel_can_reach =
        pageable || (is_in_reach(walk->region[LOCAL], gpu) &&
                     (filling->loan ? loan_of(filling->loan)->mapping.kernel_can_reach
                                    : is_in_reach(walk->region[REMOTE], gpu)));
    return filling->batch ? KVF_OK : KVF_IN_PROGRESS;
}

static inline bool has_moved_on(const struct filling *filling)
{
    const struct walk *walk = &filling->walk;
    const struct region *loan = filling->loan;
    return walk->region[LOCAL] != filling->regions[LOCAL] ||
           walk->region[REMOTE] != filling->regions[REMOTE] ||
           (loan && !region_holds(loan, loan->start.device, walk->address[REMOTE]));
}

static inline void add_piece(struct filling *filling, uint64_t length)
{
    struct gpu_batch *batch = filling->batch;
    const struct job *job = filling->job;
    uint64_t address[SIDES] = {filling->walk.address[LOCAL], filling->walk.address[REMOTE]};
    if (filling->loan)
        address[REMOTE] += loan_of(filling->loan)->shift;
    if (job->traits & JOB_PAGEABLE) {
        char *bounce = batch->frame + batch->bytes;
        if (destination(job) != host_side(job))
            memcpy(bounce, (const void *)(uintptr_t)address[host_side(job)], length);
        address[host_side(job)] = (uintptr_t)bounce;
    }
    gpu_batch_add(batch,
                  (struct piece){address[destination(job)], address[!destination(job)], length},
                  filling->kernel_can_reach);
    batch->bytes += length;
}

static kvf_status fill(struct filling *filling)
{
    struct walk *walk = &filling->walk;
    const uint64_t most = filling->job->traits & JOB_PAGEABLE ? KVF_MAX_PAYLOAD : BATCH_BYTES;
    for (uint64_t room = most, length; (length = walk_peek(walk, room, true, true));) {
        kvf_status status = has_moved_on(filling) ? enter_regions(filling) : KVF_OK;
        if (status || !filling->batch)
            return status;
        if (filling->loan)
            length = min_u64(length, filling->loan->end - walk->address[REMOTE]);
        add_piece(filling, length);
        walk_advance(walk, length);
        room = min_u64(most - filling->batch->bytes, gpu_batch_room(filling->batch));
    }
    return walk->status;
}

static void fall_back_to_frames(kvf_link *link, struct job *job, bool for_good)
{
    job_add_reason(job, "no CUDA IPC",
                   for_good ? loan_refusal(link)
                            : "the peer has deregistered a region, or is about to");
    if (for_good && !atomic_exchange(&link->relay->agent->warned_of_staging, true))
        kvf_log(KVF_LOG_WARN,
                "GPU memory of peer '%s' takes the slower way through host memory: %s. CUDA IPC "
                "needs GPUs that both processes see and that can reach each other, and memory from "
                "cudaMalloc or with a POSIX handle. Set KVFERRY_CUDA_IPC=0 to accept this",
                link->out.peer->name, loan_refusal(link));
    list_remove(&job->direct_node);
    job->packed = job->direct;
    job_queue_frames(job);
}

static kvf_status launch_next(kvf_link *link, struct job *job, bool *launched_out)
{
    struct region_map *local = &link->relay->agent->regions;
    struct filling filling = {link, job,
                              .walk = {.job = job, .at = job->direct, .longest = UINT64_MAX}};
    pthread_rwlock_rdlock(&local->lock);
    if (link->port)
        pthread_rwlock_rdlock(&link->out.peer->regions->lock);
    kvf_status status = fill(&filling);
    if (link->port)
        pthread_rwlock_unlock(&link->out.peer->regions->lock);

    struct gpu_batch *batch = filling.batch;
    if (batch) {
        batch->start = job->direct;
        *launched_out = stage_launch(link, batch, job);
    }
    pthread_rwlock_unlock(&local->lock);
    if (batch && *launched_out) {
        job->direct = filling.walk.at;
        job->direct_bytes += link->port ? batch->bytes : 0;
        job->operations++;
    }
    return status;
}

bool copies_progress(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (list_is_empty(&out->copy_jobs) || loans_are_recalled(link))
        return false;
    struct job *job = CONTAINER_OF(out->copy_jobs.next, struct job, direct_node);
    if (link->port && job_awaits_fence(job))
        return false;

    bool launched = false;
    kvf_status status = launch_next(link, job, &launched);
    if (link->state == LINK_BROKEN)
        return true;
    if (status == LOAN_REFUSED || status == LOAN_NOT_NOW)
        fall_back_to_frames(link, job, status == LOAN_REFUSED);
    else if (status < KVF_OK)
        job_fail(job, status);
    else if (job->direct.index == job->plan.count)
        list_remove(&job->direct_node);
    return launched || status < KVF_OK;
}

void copy_ended(const struct gpu_batch *batch)
{
    struct job *job = batch->job;
    if (job->status || !(job->traits & JOB_PAGEABLE) || destination(job) != host_side(job))
        return;
    kvf_status status = job_scatter(job, host_side(job), batch->start, batch->frame, batch->bytes);
    if (status)
        job_note_failure(job, status);
}
