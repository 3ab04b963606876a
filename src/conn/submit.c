/* Handing requests and standalone notifications from any thread to an endpoint's worker. */
#include "conn/internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Up to this size, sending from the caller takes less time than waking a thread. */
#define INLINE_BYTES (32 * KIB)
#define MAX_QUEUED_NOTIF_BYTES (256 * MIB)

/* Connecting is left to the worker, since it takes system calls that the caller should not wait
 * for. */
static void run_on_caller(void *argument)
{
    struct endpoint *endpoint = argument;
    if (!endpoint->conns[ROLE_MAIN] || !conn_is_established(endpoint->conns[ROLE_MAIN]))
        return;
    worker_take_submissions(endpoint->worker);
    if (endpoint->conns[ROLE_MAIN])
        conn_progress(&endpoint->conns[ROLE_MAIN]->task);
}

static void stop(struct request *request, kvf_status status, const char *why)
{
    if (request->conn) {
        request_fail(request, status, why);
        return;
    }
    request_set_error(request, status, "%s before it started for peer '%s'", why,
                      request->endpoint->peer->name);
    request_refuse(request, status, why);
}

static void deadline_passed(struct timer *timer)
{
    struct request *request = CONTAINER_OF(timer, struct request, deadline);
    char why[80 + TRIED_BYTES];
    snprintf(why, sizeof why, "the request passed its deadline of %" PRIu64 " ms",
             request->timeout_ns / MILLISECOND);
    if (request->conn)
        conn_append_tried(request->conn, why, sizeof why);
    stop(request, KVF_ERR_STALLED, why);
}

/* The worker takes the request again in each round, for as long as its dependency is not met. */
static void start_when_ready(struct request *request)
{
    struct submission *submission = &request->submission;
    struct endpoint *endpoint = request->endpoint;
    /* Stripes all wait for their parent's, which is cleared once they have ended. */
    const struct dependency *dependency =
        &(request->parent ? request->parent : request)->dependency;
    if (dependency_is_set(dependency)) {
        bool is_closing = endpoint->retired || atomic_load(&endpoint->worker->closed);
        kvf_status status = is_closing ? KVF_OK : dependency_test(dependency);
        request->had_to_wait = true;
        stats_enter(&request->stats, status ? PHASE_GPU : PHASE_QUEUED, endpoint->worker->now_ns);
        if (status < KVF_OK)
            request_refuse(request, status, kvf_last_error());
        else if (status && !list_is_linked(&submission->node))
            list_append(&endpoint->worker->blocked, &submission->node);
        if (status)
            return;
        list_remove(&submission->node);
        dependency_clear(&request->dependency);
    }
    request->earlier_cancel =
        request->op == KVF_WRITE ? atomic_load(&endpoint->peer->last_cancel) : 0;
    request_attach(request);
}

void request_start(struct request *request)
{
    struct worker *worker = request->endpoint->worker;
    /* A caller may run it long after the worker's last round, and its frames' RTTs count from now.
     */
    worker->now_ns = max_u64(worker->now_ns, request->start_ns);
    request_begin(request);
    request->deadline.expire = deadline_passed;
    if (request->timeout_ns)
        timer_set(&worker->timers, &request->deadline, request->start_ns + request->timeout_ns);
    start_when_ready(request);
}

static void take_request(struct submission *submission)
{
    struct request *request = CONTAINER_OF(submission, struct request, submission);
    if (request->is_running)
        start_when_ready(request);
    else
        request_start(request);
}

void request_submit(struct request *request)
{
    bool is_short = request->plan.bytes <= INLINE_BYTES && !request->parent;
    request->submission.take = take_request;
    worker_submit(request->endpoint->worker, &request->submission, is_short ? run_on_caller : NULL,
                  request->endpoint);
}

void request_cancel(struct request *request)
{
    struct worker *worker = request->endpoint->worker;
    worker_lock(worker);
    if (request->is_running)
        stop(request, KVF_ERR_CANCELED, CANCELLED_TEXT);
    worker_unlock(worker);
}

struct standalone_notif {
    struct tx_notif notif; /* first, since the connection frees it */
    struct submission submission;
    struct endpoint *endpoint;
    char message[];
};

static void take_notif(struct submission *submission)
{
    struct standalone_notif *queued = CONTAINER_OF(submission, struct standalone_notif, submission);
    struct endpoint *endpoint = queued->endpoint;
    endpoint->worker->now_ns = max_u64(endpoint->worker->now_ns, queued->notif.accepted_ns);
    if (endpoint_open(endpoint, ROLE_MAIN) == KVF_OK) {
        notif_enqueue(endpoint->conns[ROLE_MAIN], &queued->notif);
    } else {
        declare_lost(endpoint->worker->config.agent, endpoint->peer->name, 1, kvf_last_error());
        atomic_fetch_sub(&endpoint->peer->queued_notif_bytes,
                         notif_footprint(queued->notif.length));
        free(queued);
    }
    peer_state_drop(endpoint->peer);
}

kvf_status endpoint_notify(struct endpoint *endpoint, const void *message, size_t length)
{
    struct peer_state *peer = endpoint->peer;
    if (atomic_load(&peer->refused_conns))
        return KVF_FAIL(KVF_ERR_LIMIT, "cannot notify '%s': " INBOX_IS_FULL, peer->name);
    if (atomic_load(&peer->queued_notif_bytes) + length > MAX_QUEUED_NOTIF_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "%zu MiB of notifications already wait for peer '%s'",
                        atomic_load(&peer->queued_notif_bytes) / MIB, peer->name);
    struct standalone_notif *queued = malloc(sizeof *queued + length);
    if (!queued)
        return FAIL_NO_MEMORY("a notification");
    *queued = (struct standalone_notif){
        .notif = {.message = queued->message, .length = length, .accepted_ns = clock_ns()},
        .submission.take = take_notif,
        .endpoint = endpoint};
    if (length)
        memcpy(queued->message, message, length);
    atomic_fetch_add(&peer->queued_notif_bytes, notif_footprint(length));
    peer_hold(peer);
    worker_submit(endpoint->worker, &queued->submission, run_on_caller, endpoint);
    return KVF_OK;
}
