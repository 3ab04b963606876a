/* A request's life on a connection, whichever protocol moves it. */
#include "conn/internal.h"

#include "conn/metrics.h"

#include <stdio.h>
#include <stdlib.h>

#define MIN_CONN_REASON_BYTES 32

/* After each change. With nothing in flight and nothing left to send, it is about to end. */
static void update_phase(struct request *changed)
{
    struct request *request = request_accountant(changed);
    const struct request *child =
        request->child && request->child->is_running ? request->child : NULL;
    unsigned in_flight = request->frames_out + request->batches_out +
                         (child ? child->frames_out + child->batches_out - 1 : 0);
    enum phase phase = request->stats.phase;
    if (request->stats.gpu_batches)
        phase = PHASE_GPU;
    else if (in_flight)
        phase = PHASE_WIRE;
    else if (list_is_linked(&request->entry.node) || (child && list_is_linked(&child->entry.node)))
        phase = PHASE_QUEUED;
    if (phase != request->stats.phase)
        stats_enter(&request->stats, phase, request->conn->worker->now_ns);
}

/* Names the connection in the reason and in the error, which a parent does for its `child`. */
static void finish(struct request *request)
{
    struct conn *conn = request->conn;
    char text[ERROR_TEXT_BYTES];
    if (!request_is_split_off(request)) {
        uint64_t now_ns = conn->worker->now_ns;
        conn->out.requests_ended++;
        if (now_ns >= request->start_ns + MIN_DIAGNOSED_NS / 2)
            request_read_link(request, now_ns, &request->stats, &request->link);
        stats_enter(&request->stats, request->stats.phase, now_ns);
    }
    if (request->reason[0] && request_is_split_off(request)) {
        request_append_reason(request->parent, request->reason);
    } else if (request->reason[0]) {
        /* Where both do not fit, the request's reasons tell more than the connection's. */
        size_t room =
            max_u64(ROUTE_REASON_BYTES - 1 - strlen(request->reason), MIN_CONN_REASON_BYTES);
        bool is_cut = strlen(conn->out.reason) > room;
        snprintf(text, sizeof text, "%.*s%s%s", (int)room - (is_cut ? 3 : 0), conn->out.reason,
                 is_cut ? "..." : "", request->reason);
        snprintf(request->reason, sizeof request->reason, "%.*s", (int)ROUTE_REASON_BYTES - 1,
                 text);
    } else if (request->route != KVF_ROUTE_NONE) {
        memcpy(request->reason, conn->out.reason, sizeof request->reason);
    }
    if (request->status && !request_is_split_off(request)) {
        kvf_status status = request->status;
        memcpy(text, request->error, sizeof text);
        request->status = KVF_OK;
        request_set_error(request, status, "%s peer '%s' over %s: %s",
                          request->op == KVF_READ ? "READ from" : "WRITE to", conn->out.peer->name,
                          conn->worker->config.backend_name, text);
    }
    if ((conn->capabilities & CAPABILITY_TOTALS) && !request->status &&
        !request_is_split_off(request))
        metrics_add_request(request);
    request_complete(request);
}

void notif_enqueue(struct conn *conn, struct tx_notif *notif)
{
    notif->sent = 0;
    list_append(&conn->out.notifs.queue, &notif->node);
    if (notif->request) {
        notif->accepted_ns = conn->worker->now_ns;
        conn->out.notifs.credit.request_after_ns = 0; /* a request deserves a fresh answer */
    }
    conn_activate(conn);
}

void notif_done(struct conn *conn, struct tx_notif *notif)
{
    list_remove(&notif->node);
    if (notif->request) {
        finish(notif->request);
        return;
    }
    atomic_fetch_sub(&conn->out.peer->queued_notif_bytes, notif_footprint(notif->length));
    free(notif);
}

void request_withdraw(struct request *request)
{
    list_remove(&request->entry.node);
    list_remove(&request->notif.node);
    uint64_t slots = window_detach(request);
    if (slots && request->op == KVF_WRITE)
        fence_cancel(request, slots);
}

/* Stops all that can be stopped. Batches that a NIC or a GPU has can only drain. */
static void abort_request(struct request *request)
{
    request_withdraw(request);
    if (request->proto && request->proto->abort)
        request->proto->abort(request);
    conn_activate(request->conn);
}

void request_update(struct request *request)
{
    assert(request->is_running && request->conn);
    if (request->status)
        abort_request(request);
    if (request->status && request_is_split_off(request) && !request->parent->status) {
        request_set_error(request->parent, request->status, "%s", request->error);
        abort_request(request->parent);
    }
    if (request->status && request->child && request->child->is_running) {
        request_fail(request->child, request->status, request->error); /* its end brings us back */
        return;
    }
    bool is_queued = list_is_linked(&request->entry.node);
    if (!is_queued && request->proto && request->proto->settle)
        request->proto->settle(request);
    /* A plain request that has sent its last frame stays on the wire. */
    if (is_queued || request->stats.phase != PHASE_WIRE || request->stats.gpu_batches ||
        request->parent)
        update_phase(request);
    if (is_queued)
        return;
    if (request->batches_out || list_is_linked(&request->notif.node))
        return;

    bool owes_notif = request->notif.length && !request->notif_is_sent;
    if (request->frames_out) {
        if (owes_notif && !request->was_declined && notif_may_precede_acks(request))
            notif_enqueue(request->conn, &request->notif);
    } else if (request->was_declined && !request->status) {
        request->was_declined = false;
        request->proto_index++;
        request_select(request);
    } else if (owes_notif && !request->status) {
        notif_enqueue(request->conn, &request->notif);
    } else {
        finish(request);
    }
}

void request_fail(struct request *request, kvf_status status, const char *why)
{
    request_set_error(request, status, "%s", why);
    request_update(request);
}

void request_enqueue(struct request *request)
{
    struct conn_proto *proto = &request->conn->protos[request->proto_index];
    request->proto = proto->ops;
    proto->scan = (struct scan){0}; /* it may be behind many that are blocked */
    request->conn->queued_rows |= 1U << request->proto_index;
    sched_add(&proto->sched, &request->entry, request->priority, request->plan.bytes);
}

void request_rewind(struct request *request, struct cursor start)
{
    if (cursor_is_before(start, request->cursor))
        request->cursor = start;
    list_remove(&request->notif.node);
    request_enqueue(request);
}

void request_decline(struct request *request, struct cursor start)
{
    request_rewind(request, start);
    list_remove(&request->entry.node);
    request->was_declined = true;
}

void conn_fail_requests(struct conn *conn, kvf_status status, const char *why)
{
    LIST_FOR_EACH (node, &conn->out.requests)
        request_fail(CONTAINER_OF(node, struct request, node), status, why);
}
