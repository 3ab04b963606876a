/* Posting a request, and seeing it to its end. */
#include "base/sized.h"
#include "core/spread.h"
#include "sys/clock.h"
#include "sys/thread.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>

/* Up to this size, sending from the caller takes less time than waking a thread. */
#define INLINE_BYTES (32 * KIB)
#define WAIT_SPIN_NS (100 * MICROSECOND)
#define DRAIN_PATIENCE_MS 2000
#define SHORT_STORAGE_BYTES MIB
#define NAP_NS MILLISECOND

static uint64_t transfer_ns(const kvf_xfer *xfer)
{
    return max_u64(xfer->end_ns - xfer->start_ns, xfer->post_ns);
}

/* Called when the post returns and when the request ends. Either may come first. */
static void count_when_complete(kvf_xfer *xfer)
{
    struct telemetry *telemetry = xfer->agent->telemetry;
    const struct job *job = &xfer->job;
    if (!telemetry || atomic_fetch_add(&xfer->milestones, 1) % 2 == 0 ||
        telemetry_count_error(telemetry, job->status))
        return;
    telemetry_count_request(telemetry, &(struct finished_request){
                                           .op = job->op,
                                           .route = job->route,
                                           .peer = xfer->peer->shared.name,
                                           .bytes = job->plan.bytes,
                                           .direct_bytes = job->direct_bytes,
                                           .post_ns = xfer->post_ns,
                                           .transfer_ns = transfer_ns(xfer),
                                       });
}

static void finish(struct job *job)
{
    kvf_xfer *xfer = CONTAINER_OF(job, kvf_xfer, job);
    struct inbox *inbox = &xfer->agent->shared.inbox;
    atomic_uint *state = &xfer->state;
    xfer->end_ns = clock_ns();
    if (xfer->allowed_ns)
        list_remove(&xfer->deadline.node);
    if (job->status && job->op == KVF_WRITE && job->plan.type[REMOTE] == KVF_MEM_OBJECT)
        xfer->left_upload |= job->operations != 0;
    if (job->status == KVF_OK && xfer->is_typical)
        xfer_learn_pace(xfer);
    count_when_complete(xfer);
    /* The owner may free the request from here on. */
    if (atomic_exchange(state, STATE_OF(job->status)) & STATE_WAITERS)
        futex_wake(state);
    inbox_raise_event(inbox);
}

static void leave_gate(kvf_xfer *xfer)
{
    list_remove(&xfer->submission.node);
    gate_remove(&xfer->gate);
}

/* KVF_IN_PROGRESS leaves the request among the worker's gated ones. */
static kvf_status pass_gate(kvf_xfer *xfer)
{
    struct worker *worker = xfer->lane->worker;
    bool doomed = xfer->lane->retired || atomic_load(&worker->closed);
    kvf_status status = doomed ? KVF_OK : gate_test(&xfer->gate);
    if (status != KVF_IN_PROGRESS)
        leave_gate(xfer);
    else if (!list_is_linked(&xfer->submission.node))
        list_append(&worker->gated, &xfer->submission.node);
    return status;
}

/* Under the worker's lock, for a running request, with kvf_last_error() as the reason. */
static void stop(kvf_xfer *xfer, kvf_status status)
{
    if (!list_is_linked(&xfer->submission.node)) {
        job_fail(&xfer->job, status);
        return;
    }
    char reason[ERROR_TEXT_BYTES];
    memcpy(reason, kvf_last_error(), sizeof reason);
    leave_gate(xfer);
    job_refuse(&xfer->job, KVF_FAIL(status, "%s before it started for peer '%s'", reason,
                                    xfer->peer->shared.name));
}

kvf_status xfer_missed_deadline(const kvf_xfer *xfer)
{
    return KVF_FAIL(KVF_ERR_STALLED, "the request passed its deadline of %" PRIu64 " ms",
                    xfer->allowed_ns / MILLISECOND);
}

static void deadline_passed(struct alarm *alarm)
{
    kvf_xfer *xfer = CONTAINER_OF(alarm, kvf_xfer, deadline);
    stop(xfer, xfer_missed_deadline(xfer));
}

void xfer_set_deadline(const kvf_xfer *xfer, struct worker *worker, struct alarm *alarm,
                       void (*ring)(struct alarm *))
{
    if (!xfer->allowed_ns || list_is_linked(&alarm->node))
        return;
    alarm->due_ns = xfer->start_ns + xfer->allowed_ns;
    alarm->ring = ring;
    worker_set_alarm(worker, alarm);
}

static void start(struct submission *submission)
{
    kvf_xfer *xfer = CONTAINER_OF(submission, kvf_xfer, submission);
    xfer_set_deadline(xfer, xfer->lane->worker, &xfer->deadline, deadline_passed);
    bool gated = xfer->gate.event;
    kvf_status status = gated ? pass_gate(xfer) : KVF_OK;
    if (status == KVF_IN_PROGRESS)
        return;
    xfer->is_typical = !gated && !job_uses_gpu(&xfer->job) && lane_is_ready(xfer->lane);
    if (status)
        job_refuse(&xfer->job, status);
    else
        lane_start(xfer->lane, &xfer->job);
}

static kvf_status report(kvf_xfer *xfer)
{
    kvf_status status = xfer_status(xfer);
    if (status >= KVF_OK)
        return status;
    pthread_mutex_lock(&xfer->lock);
    status = xfer_status(xfer); /* another thread may have posted it again */
    if (status < KVF_OK)
        kvf_set_error("%s", status == KVF_ERR_NOT_POSTED ? "the request has not been posted"
                                                         : xfer->job.error);
    pthread_mutex_unlock(&xfer->lock);
    return status == KVF_ERR_NOT_POSTED ? agent_result(xfer->agent, status) : status;
}

static kvf_status check_ours(const kvf_xfer *xfer)
{
    return xfer ? agent_check_ours(xfer->agent) : FAIL_NULL(xfer);
}

static kvf_status lock_idle(kvf_xfer *xfer)
{
    kvf_status status = check_ours(xfer);
    if (status)
        return status;
    pthread_mutex_lock(&xfer->lock);
    if (xfer_status(xfer) != KVF_IN_PROGRESS)
        return KVF_OK;
    pthread_mutex_unlock(&xfer->lock);
    kvf_set_error("the request to peer '%s' is still running", xfer->peer->shared.name);
    return agent_result(xfer->agent, KVF_ERR_ACTIVE);
}

kvf_status kvf_xfer_set_notification(kvf_xfer *xfer, const void *message, size_t length)
{
    kvf_status status = check_notification(message, length);
    if (!status && length && xfer && xfer->errand)
        status = KVF_FAIL(KVF_ERR_BACKEND, "backend %s carries no notifications",
                          xfer->backend->type->ops.name);
    if (!status)
        status = lock_idle(xfer);
    if (status)
        return status;
    char *copy = length <= sizeof xfer->short_message ? xfer->short_message : malloc(length);
    if (copy) {
        if (xfer->message != xfer->short_message)
            free(xfer->message);
        xfer->message = length ? memcpy(copy, message, length) : NULL;
        xfer->job.note = (struct note){.job = &xfer->job, .message = copy, .length = length};
    }
    pthread_mutex_unlock(&xfer->lock);
    return copy ? KVF_OK : FAIL_NO_MEMORY("a notification");
}

kvf_status kvf_xfer_set_deadline(kvf_xfer *xfer, int64_t timeout_ms)
{
    kvf_status status = lock_idle(xfer);
    if (status)
        return status;
    bool is_endless = deadline_after_ms(timeout_ms) == NEVER;
    uint64_t allowed_ns = is_endless ? 0 : max_u64((uint64_t)timeout_ms * MILLISECOND, 1);
    if (xfer->errand)
        status = errand_set_deadline(xfer->errand, allowed_ns);
    else
        xfer->allowed_ns = allowed_ns;
    pthread_mutex_unlock(&xfer->lock);
    return status;
}

/* Unlocks the request. */
static kvf_status post_locked(kvf_xfer *xfer)
{
    struct job *job = &xfer->job;
    struct lane *lane = xfer->lane;
    xfer->start_ns = clock_ns();
    xfer->is_spread = xfer->spread && !xfer->gate.event;
    job->finish = finish;
    atomic_store(&xfer->state, STATE_OF(KVF_IN_PROGRESS));

    uint32_t backends = 1U << xfer->backend->index;
    kvf_status status = peer_check_present(xfer->peer);
    if (!status)
        status = xfer_recheck(xfer, &backends);
    if (status) {
        gate_remove(&xfer->gate);
        job_refuse(job, status);
    } else if (xfer->errand) {
        errand_start(xfer->errand);
    } else if (xfer->is_spread) {
        spread_start(xfer->spread);
    } else {
        xfer->submission.take = start;
        worker_submit(lane->worker, &xfer->submission,
                      job->plan.bytes <= INLINE_BYTES ? &lane->link : NULL);
    }
    xfer->post_ns = clock_ns() - xfer->start_ns;
    count_when_complete(xfer);
    bool went_to_storage = !status && xfer->errand;
    pthread_mutex_unlock(&xfer->lock);
    /* However soon a descriptor fails, the caller learns it in the same place. */
    return went_to_storage && xfer_status(xfer) != KVF_OK ? KVF_IN_PROGRESS : report(xfer);
}

kvf_status kvf_xfer_post(kvf_xfer *xfer)
{
    kvf_status status = lock_idle(xfer);
    return status ? status : post_locked(xfer);
}

/* Behind the event, or with none behind the streams. */
static kvf_status post_gated(kvf_xfer *xfer, void *event, const struct kvf_stream *streams,
                             size_t count)
{
    kvf_status status = lock_idle(xfer);
    if (status)
        return status;
    status = agent_check_open(xfer->agent);
    if (!status)
        status = event ? gate_behind_event(&xfer->gate, event, xfer->gpu_context)
                       : gate_behind_streams(&xfer->gate, streams, count,
                                             &xfer->agent->shared.regions, xfer->gpu_context);
    if (!status)
        return post_locked(xfer);
    pthread_mutex_unlock(&xfer->lock);
    return agent_result(xfer->agent, status);
}

kvf_status kvf_xfer_post_after_stream(kvf_xfer *xfer, void *stream)
{
    return post_gated(xfer, NULL, &(struct kvf_stream){.stream = stream}, 1);
}

kvf_status kvf_xfer_post_after_streams(kvf_xfer *xfer, const struct kvf_stream *streams,
                                       size_t count)
{
    return post_gated(xfer, NULL, streams, count);
}

kvf_status kvf_xfer_post_after_event(kvf_xfer *xfer, void *event)
{
    return event ? post_gated(xfer, event, NULL, 0) : FAIL_NULL(event);
}

static bool help(kvf_xfer *xfer)
{
    if (!xfer->agent->threaded)
        return agent_help(xfer->agent);
    return xfer->lane && worker_help(xfer->lane->worker);
}

static void sleep_on(kvf_xfer *xfer, uint64_t deadline_ns)
{
    if (!xfer->agent->threaded) {
        agent_pause(xfer->agent, deadline_ns);
        return;
    }
    if (xfer->lane)
        worker_hand_back(xfer->lane->worker);
    unsigned state = STATE_OF(KVF_IN_PROGRESS);
    unsigned awaited = state | STATE_WAITERS;
    if (atomic_compare_exchange_strong(&xfer->state, &state, awaited) || state == awaited)
        futex_wait(&xfer->state, awaited, deadline_ns);
}

/* A short request to storage ends sooner than a sleeper wakes. */
static bool ends_soon(const kvf_xfer *xfer)
{
    return xfer->job.plan.bytes <= SHORT_STORAGE_BYTES;
}

/* A caller cannot help storage, whose calls may block. Where cores are scarce, one that does
 * nothing but poll this request gives up its core instead, until the end or for a moment. */
static void make_way(kvf_xfer *xfer)
{
    static _Thread_local const kvf_xfer *polled;
    static _Thread_local uint64_t since_ns;
    uint64_t now = clock_ns();
    if (!caller_is_spinning() || polled != xfer) {
        polled = xfer;
        since_ns = now;
    } else if (xfer_status(xfer) == KVF_IN_PROGRESS) {
        if (!xfer->backend->lacks_cores || (ends_soon(xfer) && now - since_ns < NAP_NS))
            sched_yield(); /* the thread that was woken for it may be on this core */
        else
            sleep_on(xfer, now + NAP_NS);
        (void)caller_is_spinning(); /* that was no gap in its polling */
    }
    if (xfer_status(xfer) != KVF_IN_PROGRESS)
        polled = NULL;
}

kvf_status kvf_xfer_test(kvf_xfer *xfer)
{
    kvf_status status = check_ours(xfer);
    if (status)
        return status;
    bool threaded = xfer->agent->threaded;
    if (xfer->errand && threaded)
        make_way(xfer);
    else if (xfer_status(xfer) == KVF_IN_PROGRESS && (!threaded || caller_is_spinning()))
        help(xfer);
    return report(xfer);
}

static void await_end(kvf_xfer *xfer, uint64_t deadline_ns)
{
    uint64_t worked_ns = clock_ns();
    while (xfer_status(xfer) == KVF_IN_PROGRESS) {
        bool worked = help(xfer);
        uint64_t now = clock_ns();
        if (now >= deadline_ns || xfer_status(xfer) != KVF_IN_PROGRESS)
            return;
        if (worked)
            worked_ns = now;
        else if (now - worked_ns >= WAIT_SPIN_NS || (xfer->errand && !ends_soon(xfer)))
            sleep_on(xfer, deadline_ns);
        else if (xfer->errand)
            sched_yield();
        else
            cpu_relax();
    }
}

kvf_status kvf_xfer_wait(kvf_xfer *xfer, int64_t timeout_ms)
{
    kvf_status status = check_ours(xfer);
    if (status)
        return status;
    await_end(xfer, deadline_after_ms(timeout_ms));
    return report(xfer);
}

static void cancel_job(kvf_xfer *xfer)
{
    worker_lock(xfer->lane->worker);
    if (xfer_status(xfer) == KVF_IN_PROGRESS)
        stop(xfer, FAIL_CANCELLED());
    worker_unlock(xfer->lane->worker);
}

kvf_status kvf_xfer_cancel(kvf_xfer *xfer)
{
    if (!xfer)
        return FAIL_NULL(xfer);
    if (xfer_status(xfer) != KVF_IN_PROGRESS || agent_is_inherited(xfer->agent))
        return KVF_OK;

    pthread_mutex_lock(&xfer->lock);
    if (xfer->errand)
        errand_cancel(xfer->errand);
    else if (xfer->is_spread)
        spread_cancel(xfer->spread);
    else
        cancel_job(xfer);
    await_end(xfer, deadline_after_ms(DRAIN_PATIENCE_MS));
    bool draining = xfer_status(xfer) == KVF_IN_PROGRESS;
    pthread_mutex_unlock(&xfer->lock);
    if (draining)
        return KVF_FAIL(KVF_ERR_BUSY, "hardware has not finished the request to peer '%s' yet",
                        xfer->peer->shared.name);
    return KVF_OK;
}

kvf_status kvf_xfer_destroy(kvf_xfer *xfer)
{
    if (!xfer)
        return KVF_OK;
    kvf_status status = kvf_xfer_cancel(xfer);
    if (status)
        return status;
    fence_forget_job(&xfer->peer->shared, &xfer->job);
    spread_forget_jobs(xfer->spread);
    xfer_free(xfer);
    return KVF_OK;
}

kvf_status kvf_xfer_describe(kvf_xfer *xfer, struct kvf_xfer_info *info)
{
    kvf_status status = check_ours(xfer);
    if (status)
        return status;
    const struct job *job = &xfer->job;
    struct kvf_xfer_info ours = {
        .worker = xfer->lane ? (uint32_t)(xfer->lane->worker - xfer->backend->workers) : 0,
        .backend = xfer->backend->type->ops.name,
        .bytes = job->plan.bytes,
        .descriptors = xfer->descriptors,
    };
    pthread_mutex_lock(&xfer->lock);
    if (xfer->start_ns && xfer_status(xfer) != KVF_IN_PROGRESS) {
        ours.start_ns = xfer->start_ns;
        ours.post_ns = xfer->post_ns;
        ours.transfer_ns = transfer_ns(xfer);
        ours.operations = job->operations;
        ours.direct_bytes = job->direct_bytes;
        ours.route = job->route;
        ours.fenced = !xfer->left_upload && spread_is_fenced(xfer->spread) &&
                      fence_has_passed(&xfer->peer->shared, job->cancel_epoch);
        memcpy(ours.route_reason, job->reason, strlen(job->reason));
    }
    pthread_mutex_unlock(&xfer->lock);
    return sized_write(info, &ours, sizeof ours);
}
