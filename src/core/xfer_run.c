/* Posting a request, and seeing it to its end. */
#include "core/xfer.h"
#include "sys/clock.h"
#include "sys/thread.h"

#include <sched.h>
#include <stdlib.h>

#define WAIT_SPIN_NS (100 * MICROSECOND)
#define SHORT_RTT_NS (3 * MICROSECOND)
#define DRAIN_TIMEOUT_MS 2000
#define SHORT_STORAGE_BYTES MIB
#define NAP_NS MILLISECOND

static _Thread_local uint64_t last_post_ns;

/* Called when the post returns and when the request ends. Either may come first. */
static void count_when_complete(kvf_xfer *xfer)
{
    struct telemetry *telemetry = xfer->agent->telemetry;
    const struct request *request = &xfer->request;
    if (!telemetry || atomic_fetch_add(&xfer->milestones, 1) % 2 == 0)
        return;
    telemetry_count_request(telemetry, &(struct finished_request){
                                           .op = request->op,
                                           .route = request->route,
                                           .status = request->status,
                                           .row = xfer->metrics_row,
                                           .bytes = request->plan.bytes,
                                           .direct_bytes = request->direct_bytes,
                                           .post_ns = xfer->post_ns,
                                           .transfer_ns = transfer_ns(xfer),
                                       });
}

static void completed(struct request *request)
{
    kvf_xfer *xfer = CONTAINER_OF(request, kvf_xfer, request);
    kvf_agent *agent = xfer->agent;
    atomic_uint *state = &xfer->state;
    xfer->end_ns = clock_ns();
    if (request->status && request->op == KVF_WRITE && request->plan.type[REMOTE] == KVF_MEM_OBJECT)
        xfer->left_upload |= request->operations != 0;
    if (!request->status && request->endpoint && !request->had_to_wait &&
        !request_uses_gpu(request))
        xfer_update_estimates(xfer);
    if (agent->timeline)
        xfer_add_to_timeline(xfer);
    count_when_complete(xfer);
    unsigned before = atomic_load(state);
    uint64_t tag;
    do
        tag = atomic_load(&xfer->tag);
    while (!atomic_compare_exchange_weak(state, &before, STATE_OF(request->status)));
    /* The owner may free the request from here on. */
    if (before & STATE_WAITERS)
        futex_wake(state);
    if (before & STATE_WATCHED)
        watches_report(&agent->watches, tag);
    inbox_raise_event(&agent->shared.inbox);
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
                                                         : xfer->request.error);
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
    if (!status && length && xfer && xfer->request.io)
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
        xfer->request.notif =
            (struct tx_notif){.request = &xfer->request, .message = copy, .length = length};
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
    xfer->request.timeout_ns = is_endless ? 0 : max_u64((uint64_t)timeout_ms * MILLISECOND, 1);
    pthread_mutex_unlock(&xfer->lock);
    return KVF_OK;
}

/* Unlocks the request. */
static kvf_status post_locked(kvf_xfer *xfer)
{
    struct request *request = &xfer->request;
    if (xfer->agent->telemetry)
        xfer->metrics_row = telemetry_count_post(xfer->agent->telemetry, xfer->peer->shared.name,
                                                 &xfer->peer->metrics_row);
    request->start_ns = last_post_ns = clock_ns();
    request->on_complete = completed;
    request_reset_stats(request);
    atomic_store(&xfer->state, STATE_OF(KVF_IN_PROGRESS));

    uint32_t backends = 1U << xfer->backend->index;
    kvf_status status = peer_check_present(&xfer->peer->shared);
    if (!status)
        status = xfer_recheck(xfer, &backends);
    if (status || request->io)
        request_begin(request);
    if (status)
        request_refuse(request, status, kvf_last_error());
    else if (request->io)
        io_request_start(request);
    else if (xfer->stripes)
        stripes_start(xfer);
    else
        request_submit(request);
    xfer->post_ns = clock_ns() - request->start_ns;
    count_when_complete(xfer);
    bool went_to_storage = !status && request->io;
    if (went_to_storage && atomic_load(&xfer->agent->shared.inbox.event_wanted))
        io_request_hand_over(request); /* an event loop does not poll */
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
static kvf_status post_after(kvf_xfer *xfer, void *event, const struct kvf_stream *streams,
                             size_t count)
{
    kvf_status status = lock_idle(xfer);
    if (status)
        return status;
    status = agent_check_open(xfer->agent);
    if (!status)
        status = event ? dependency_add(&xfer->request.dependency, &xfer->agent->shared.devices,
                                        NULL, event, xfer->device)
                       : dependency_add_streams(&xfer->request.dependency,
                                                &xfer->agent->shared.devices, streams, count,
                                                &xfer->agent->shared.regions, xfer->device);
    if (!status)
        return post_locked(xfer);
    dependency_clear(&xfer->request.dependency);
    pthread_mutex_unlock(&xfer->lock);
    return agent_result(xfer->agent, status);
}

kvf_status kvf_xfer_post_after_stream(kvf_xfer *xfer, void *stream)
{
    return post_after(xfer, NULL, &(struct kvf_stream){.stream = stream}, 1);
}

kvf_status kvf_xfer_post_after_streams(kvf_xfer *xfer, const struct kvf_stream *streams,
                                       size_t count)
{
    return post_after(xfer, NULL, streams, count);
}

kvf_status kvf_xfer_post_after_event(kvf_xfer *xfer, void *event)
{
    return event ? post_after(xfer, event, NULL, 0) : FAIL_NULL(event);
}

static bool help(kvf_xfer *xfer)
{
    if (!xfer->agent->threaded)
        return agent_help(xfer->agent);
    if (xfer->request.io)
        io_request_poll(&xfer->request);
    return xfer->request.endpoint && worker_help(xfer->request.endpoint->worker);
}

/* Right after its post, a short request on this host ends sooner than the caller could poll again.
 */
static void help_briefly(kvf_xfer *xfer)
{
    do
        help(xfer);
    while (xfer->request.plan.bytes <= KVF_SHORT_FRAME_BYTES &&
           xfer_status(xfer) == KVF_IN_PROGRESS && clock_ns() < last_post_ns + SHORT_RTT_NS);
}

static void sleep_on(kvf_xfer *xfer, uint64_t deadline_ns)
{
    if (!xfer->agent->threaded) {
        agent_idle(xfer->agent, deadline_ns);
        return;
    }
    if (xfer->request.endpoint)
        worker_hand_back(xfer->request.endpoint->worker);
    else if (xfer->request.io)
        io_request_hand_over(&xfer->request);
    unsigned state = atomic_load(&xfer->state);
    unsigned awaited = state | STATE_WAITERS;
    if (state_is_running(state) && atomic_compare_exchange_strong(&xfer->state, &state, awaited))
        futex_wait(&xfer->state, awaited, deadline_ns);
}

/* A short request to storage ends sooner than a sleeper wakes. */
static bool ends_soon(const kvf_xfer *xfer)
{
    return xfer->request.plan.bytes <= SHORT_STORAGE_BYTES;
}

/* A caller cannot help storage, whose calls may block. Where cores are scarce, one that does
 * nothing but poll this request gives up its core instead, until the end or for a moment. */
static void yield_to_storage(kvf_xfer *xfer)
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
    if (xfer->request.io && threaded) {
        if (!io_request_poll(&xfer->request))
            yield_to_storage(xfer);
    } else if (xfer_status(xfer) == KVF_IN_PROGRESS && (!threaded || caller_is_spinning())) {
        help_briefly(xfer);
    }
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
        else if (now - worked_ns >= WAIT_SPIN_NS || (xfer->request.io && !ends_soon(xfer)))
            sleep_on(xfer, deadline_ns);
        else if (xfer->request.io)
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

kvf_status kvf_xfer_cancel(kvf_xfer *xfer)
{
    if (!xfer)
        return FAIL_NULL(xfer);
    if (xfer_status(xfer) != KVF_IN_PROGRESS || agent_is_inherited(xfer->agent))
        return KVF_OK;

    pthread_mutex_lock(&xfer->lock);
    if (xfer->request.io)
        io_request_cancel(&xfer->request);
    else if (xfer->stripes)
        stripes_cancel(xfer);
    else
        request_cancel(&xfer->request);
    await_end(xfer, deadline_after_ms(DRAIN_TIMEOUT_MS));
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
    if (xfer->request.cancel_epoch)
        atomic_fetch_sub(&xfer->peer->shared.cancelled_requests, 1);
    xfer_free(xfer);
    return KVF_OK;
}
