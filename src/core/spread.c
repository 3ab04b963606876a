#include "core/spread.h"

#include <stdio.h>
#include <stdlib.h>

/* Enough that waking another thread is a small share of its time. */
#define SHORTEST_PART (2 * MIB)

/* Under its lane's worker's lock. */
struct part {
    struct submission submission;
    struct spread *spread;
    struct lane *lane;
    struct alarm deadline;
    struct plan plan;
    bool is_running, found_link_ready;
    struct job job;
};

struct spread {
    kvf_xfer *xfer;
    atomic_uint moving; /* parts that have yet to end */
    unsigned count;
    struct part parts[];
};

static void cut_segment(struct plan *plan, size_t index, uint64_t kept)
{
    struct segment *cut = plan->segments + index;
    memmove(cut + 1, cut, (plan->count++ - index) * sizeof *cut);
    cut->length = kept;
    cut[1].length -= kept;
    for (enum side side = LOCAL; side < SIDES; side++)
        cut[1].address[side] += kept;
    plan->shortest = min_u64(plan->shortest, min_u64(kept, cut[1].length));
}

/* About `wanted` bytes, from segment `first` on. */
static struct plan take_share(struct plan *plan, size_t first, uint64_t wanted)
{
    size_t end = first;
    uint64_t bytes = 0;
    while (end < plan->count && bytes < wanted)
        bytes += plan->segments[end++].length;
    if (bytes > wanted + wanted / 16) {
        cut_segment(plan, end - 1, plan->segments[end - 1].length - (bytes - wanted));
        bytes = wanted;
    }
    struct plan share = *plan;
    share.segments += first;
    share.count = end - first;
    share.bytes = bytes;
    return share;
}

kvf_status spread_prepare(kvf_xfer *xfer, struct lane *lanes, unsigned lane_count)
{
    struct plan *plan = &xfer->job.plan;
    size_t count = min_u64(min_u64(lane_count, MOST_PARTS), plan->bytes / SHORTEST_PART);
    /* Within one agent two blocks may share a destination, and then their order matters. */
    if (count < 2 || job_uses_gpu(&xfer->job) || !xfer->agent->threaded || xfer->peer->is_self)
        return KVF_OK;
    struct spread *spread = calloc(1, sizeof *spread + count * sizeof(struct part));
    if (!spread)
        return FAIL_NO_MEMORY("a request");
    spread->xfer = xfer;
    spread->count = (unsigned)count;

    size_t taken = 0;
    uint64_t left = plan->bytes;
    for (size_t i = 0; i < count; i++) {
        struct part *part = &spread->parts[i];
        part->spread = spread;
        part->lane = &lanes[((size_t)(xfer->lane - lanes) + i) % lane_count];
        part->plan = take_share(plan, taken, left / (count - i));
        list_init(&part->submission.node);
        list_init(&part->deadline.node);
        taken += part->plan.count;
        left -= part->plan.bytes;
    }
    xfer->spread = spread;
    return KVF_OK;
}

static void take_failure(struct job *whole, const struct job *job)
{
    if (whole->status || !job->status)
        return;
    whole->status = job->status;
    memcpy(whole->error, job->error, sizeof whole->error);
}

static void add_up(const struct spread *spread)
{
    struct job *whole = &spread->xfer->job;
    whole->status = KVF_OK;
    whole->route = KVF_ROUTE_NONE;
    whole->operations = whole->direct_bytes = 0;
    spread->xfer->is_typical = true;
    for (const struct part *part = spread->parts; part < spread->parts + spread->count; part++) {
        const struct job *job = &part->job;
        take_failure(whole, job);
        if (whole->route == KVF_ROUTE_NONE || job->direct_bytes) {
            whole->route = job->route;
            memcpy(whole->reason, job->reason, sizeof whole->reason);
        }
        whole->operations += job->operations;
        whole->direct_bytes += job->direct_bytes;
        spread->xfer->is_typical &= part->found_link_ready;
    }
    size_t used = strlen(whole->reason);
    if (used)
        snprintf(whole->reason + used, sizeof whole->reason - used, "; on %u workers",
                 spread->count);
}

static void deadline_passed(struct alarm *alarm)
{
    struct part *part = CONTAINER_OF(alarm, struct part, deadline);
    job_fail(&part->job, xfer_missed_deadline(part->spread->xfer));
}

static void run(struct part *part)
{
    part->is_running = true;
    xfer_set_deadline(part->spread->xfer, part->lane->worker, &part->deadline, deadline_passed);
    lane_start(part->lane, &part->job);
}

static struct part *stop_running(struct job *job)
{
    struct part *part = CONTAINER_OF(job, struct part, job);
    part->is_running = false;
    list_remove(&part->deadline.node);
    return part;
}

static void notification_ended(struct job *job)
{
    struct job *whole = &stop_running(job)->spread->xfer->job;
    take_failure(whole, job);
    whole->finish(whole);
}

static void start_notification(struct submission *submission)
{
    struct part *part = CONTAINER_OF(submission, struct part, submission);
    const struct note *note = &part->spread->xfer->job.note;
    struct job *job = &part->job;
    job->plan.count = job->plan.bytes = 0;
    job->note = (struct note){.job = job, .message = note->message, .length = note->length};
    job->finish = notification_ended;
    run(part);
}

static void part_ended(struct job *job)
{
    struct part *part = stop_running(job);
    struct spread *spread = part->spread;
    if (atomic_fetch_sub(&spread->moving, 1) > 1)
        return; /* and the request may be gone */

    struct job *whole = &spread->xfer->job;
    struct part *first = spread->parts;
    add_up(spread);
    if (whole->status || !whole->note.length) {
        whole->finish(whole);
    } else if (part == first) {
        start_notification(&first->submission);
    } else {
        first->submission.take = start_notification;
        worker_submit(first->lane->worker, &first->submission, NULL);
    }
}

static void start_part(struct submission *submission)
{
    struct part *part = CONTAINER_OF(submission, struct part, submission);
    const struct job *whole = &part->spread->xfer->job;
    struct job *job = &part->job;
    job->op = whole->op;
    job->plan = part->plan;
    job->note = (struct note){0};
    job->finish = part_ended;
    memcpy(job->last_stamp, whole->last_stamp, sizeof job->last_stamp);
    part->found_link_ready = lane_is_ready(part->lane);
    run(part);
}

void spread_start(struct spread *spread)
{
    atomic_store(&spread->moving, spread->count);
    for (struct part *part = spread->parts; part < spread->parts + spread->count; part++) {
        part->submission.take = start_part;
        worker_submit(part->lane->worker, &part->submission, NULL);
    }
}

/* The first part comes last, since the end of any other may hand it the notification. */
void spread_cancel(struct spread *spread)
{
    for (unsigned i = spread->count; i--;) {
        struct part *part = &spread->parts[i];
        worker_lock(part->lane->worker);
        if (part->is_running)
            job_fail(&part->job, FAIL_CANCELLED());
        worker_unlock(part->lane->worker);
    }
}

bool spread_is_fenced(const struct spread *spread)
{
    uint64_t epoch = 0;
    for (unsigned i = 0; spread && i < spread->count; i++)
        epoch = max_u64(epoch, spread->parts[i].job.cancel_epoch);
    return !epoch || fence_has_passed(&spread->xfer->peer->shared, epoch);
}

void spread_forget_jobs(const struct spread *spread)
{
    for (unsigned i = 0; spread && i < spread->count; i++)
        fence_forget_job(&spread->xfer->peer->shared, &spread->parts[i].job);
}
