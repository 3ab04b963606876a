/* Choosing the protocol and the connection for a request. Protocols are probed best first. One that
 * declines later, in the middle of the request, leaves the rest to the next that fits. */
#include "conn/internal.h"

#include <stdio.h>

void request_move(struct request *request, struct conn *conn)
{
    assert(!request->frames_out && !request->batches_out);
    list_remove(&request->node);
    list_append(&conn->out.requests, &request->node);
    if (request->conn)
        request->conn->out.requests_ended++;
    request->conn = conn;
    if (request->plan.bytes)
        request->stats.requests_ahead = conn->out.requests_started - conn->out.requests_ended;
    request->link_before = link_totals(conn);
    request->serial = ++conn->out.requests_started;
    if (!conn_is_established(conn))
        stats_enter(&request->stats, PHASE_CONNECTING, conn->worker->now_ns);
    request->had_to_wait |= !conn_is_established(conn);
    conn_activate(conn);
}

static enum fit rma_fit(struct request *request, const struct conn *conn)
{
    if (!conn_has_rma(conn))
        return FIT_DECLINED;
    if (request->op == KVF_READ || !conn->rma.gets_only)
        return FIT_TAKES;
    if (!(request->traits & REQUEST_NO_RKEY))
        request_add_reason(request, "no RDMA", "the transport can get, but not put");
    return FIT_DECLINED;
}

enum fit request_choose_rma_conn(struct request *request, struct proto_choice *choice)
{
    if (conn_route(choice->conn) != KVF_ROUTE_SHARED_MEMORY)
        return rma_fit(request, choice->conn);
    /* On one host a NIC beats shared memory only for GPU memory, which it keeps off the host. */
    if (!request_uses_gpu(request) || (request->traits & REQUEST_NO_RKEY))
        return FIT_DECLINED;
    char *refusal = request->conn->out.rma_refusal;
    const struct conn *known = request->endpoint->conns[ROLE_RMA];
    if (!*refusal || (known && conn_is_established(known))) {
        if (endpoint_connect(request->endpoint, ROLE_RMA) == KVF_OK) {
            choice->conn = request->endpoint->conns[ROLE_RMA];
            if (!conn_is_established(choice->conn))
                return FIT_WAIT;
            return rma_fit(request, choice->conn);
        }
        snprintf(refusal, sizeof request->conn->out.rma_refusal, "%.79s", kvf_last_error());
    }
    request_add_reason(request, "no RDMA", refusal);
    return FIT_DECLINED;
}

bool request_rma_is_vetoed(struct request *request, void *local_handle, struct kvf_bytes rkey)
{
    const struct conn *conn = request->conn;
    const struct kvf_carrier_ops *transport = &conn->port->transport;
    const char *veto = transport->direct_veto && !conn_has_failed(conn)
                           ? transport->direct_veto(conn->channel, local_handle, rkey)
                           : NULL;
    if (veto)
        request_add_reason(request, "staged", veto);
    return veto;
}

static void child_completed(struct request *child)
{
    request_merge(child);
    child->parent->batches_out--;
    request_update(child->parent);
}

/* Hands the blocks from `min_block` up to the child, which its parent counts as a batch. */
static void split(struct request *request, uint64_t min_block)
{
    struct request *child = request->child;
    request_inherit(child, request);
    request_begin(child);
    child->on_complete = child_completed;
    child->conn = request->conn;
    child->earlier_cancel = request->earlier_cancel;
    child->proto_index = request->proto_index;
    child->cursor = request->cursor;
    child->min_block = min_block;
    child->max_block = request->max_block;
    request->max_block = min_block - 1;
    request->batches_out++;
    request_enqueue(child);
}

void request_select(struct request *request)
{
    assert(request->conn->proto_count && !list_is_linked(&request->entry.node));
    request->proto = NULL;
    if (request->stats.phase == PHASE_CONNECTING)
        stats_enter(&request->stats, PHASE_QUEUED, request->conn->worker->now_ns);
    if (!request->direct_bytes)
        request->route = conn_route(request->conn);
    if (request->cursor.index == request->plan.count) {
        request_update(request);
        return;
    }
    for (; request->proto_index < request->conn->proto_count; request->proto_index++) {
        const struct proto_ops *ops = request->conn->protos[request->proto_index].ops;
        if (ops && ops->is_for_gpus && !request_uses_gpu(request))
            continue;
        struct proto_choice choice = {request->conn, 0};
        enum fit fit = ops && ops->probe ? ops->probe(request, &choice) : FIT_DECLINED;
        /* A parent and its child stay on one connection, whose failure then ends both. */
        bool may_move = list_is_linked(&request->node) && !request->batches_out;
        if (fit == FIT_DECLINED && may_move && request->conn->out.candidates.role != ROLE_MAIN &&
            request->max_block == UINT64_MAX) {
            request->proto_index++;
            request_attach(request);
            return;
        }
        if (fit == FIT_DECLINED || (choice.conn != request->conn && !may_move))
            continue;
        if (choice.conn != request->conn) {
            request_move(request, choice.conn);
            if (fit == FIT_TAKES)
                request_select(request);
            return;
        }
        assert(fit == FIT_TAKES);
        if (choice.min_block <= max_u64(request->plan.shortest, request->min_block)) {
            request_enqueue(request);
            return;
        }
        if (request->child && !request->child->is_running)
            split(request, choice.min_block);
    }
    request_fail(request, KVF_ERR_UNSUPPORTED, "no protocol that both sides have can move it");
}

void request_attach(struct request *request)
{
    kvf_status status = endpoint_connect(request->endpoint, ROLE_MAIN);
    if (status) {
        request_refuse(request, status, kvf_last_error());
        return;
    }
    request_move(request, request->endpoint->conns[ROLE_MAIN]);
    if (conn_is_established(request->conn))
        request_select(request);
}

void conn_return_requests(struct conn *conn, const char *why)
{
    struct endpoint *endpoint = conn->out.endpoint;
    if (endpoint && !list_is_empty(&conn->out.requests))
        endpoint_open(endpoint, ROLE_MAIN); /* it may have broken while they waited */
    struct conn *main_conn = endpoint ? endpoint->conns[ROLE_MAIN] : NULL;
    if (!main_conn)
        return;
    snprintf(main_conn->out.rma_refusal, sizeof main_conn->out.rma_refusal, "%.79s",
             *why ? why : "its connection failed");
    LIST_FOR_EACH (node, &conn->out.requests)
        request_attach(CONTAINER_OF(node, struct request, node));
}
