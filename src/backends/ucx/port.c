/* A UCX worker: its address, its progress and its end. */
#include "backends/ucx/ucx.h"
#include "sys/clock.h"
#include "sys/identity.h"

#include <stdlib.h>
#include <sys/epoll.h>

#define LINGER_NS (100 * MILLISECOND)
#define DRAIN_NS (2 * SECOND)

static bool close_failed_endpoints(struct ucx_port *port)
{
    if (!port->endpoint_failed)
        return false;
    port->endpoint_failed = false;
    LIST_FOR_EACH (node, &port->endpoints) {
        struct ucx_endpoint *endpoint = CONTAINER_OF(node, struct ucx_endpoint, node);
        if (endpoint->failure)
            endpoint_close(endpoint);
    }
    return true;
}

static bool port_progress(void *state)
{
    struct ucx_port *port = state;
    if (!port->worker)
        return false;
    port->had_events = false;
    bool worked = ucp_worker_progress(port->worker) != 0;
    worked |= close_failed_endpoints(port);
    worked |= ucx_serve_open_requests(port);
    /* While UCX's descriptor is watched, each packet pays for waking the watchers. */
    if (port->had_events)
        kvf_port_watch(port->host, &port->events, 0);
    return worked || port->had_events;
}

static bool port_arm(void *state)
{
    struct ucx_port *port = state;
    if (!port->worker)
        return true;
    /* UCX has been seen to miss wake-ups, so a port that has peers sleeps a tick at most. */
    if (!list_is_empty(&port->endpoints) || !list_is_empty(&port->operations))
        kvf_port_request_tick(port->host);
    if (port_progress(port))
        return false;
    if (port->backend->must_poll)
        kvf_port_limit_sleep(port->host);
    bool is_armed = ucp_worker_arm(port->worker) == UCS_OK;
    if (is_armed && kvf_port_watch(port->host, &port->events, EPOLLIN) != KVF_OK)
        kvf_port_request_tick(port->host);
    return is_armed;
}

static bool events_ready(struct kvf_watch *watch, uint32_t events)
{
    (void)watch;
    (void)events;
    return false; /* the event only wakes the worker; port_progress() does the work */
}

static bool has_operations(const struct ucx_port *port, bool rma_only)
{
    LIST_FOR_EACH (node, &port->operations) {
        if (!rma_only || CONTAINER_OF(node, struct operation, node)->endpoint->rdma)
            return true;
    }
    return false;
}

static void drain(struct ucx_port *port, bool rma_only, uint64_t timeout_ns)
{
    for (uint64_t deadline = clock_ns() + timeout_ns;
         has_operations(port, rma_only) && clock_ns() < deadline;)
        ucp_worker_progress(port->worker);
}

static void port_close(void *state)
{
    struct ucx_port *port = state;
    kvf_port_watch(port->host, &port->events, 0);
    drain(port, false, port->backend->force_close ? 0 : LINGER_NS);
    /* Only an endpoint with RDMA must be closed to release memory. The others go with the worker.
     * If one over TCP is closed with data unsent, and the peer closes too, UCX 1.22's next progress
     * frees the socket's state while reading, and then writes through it. */
    LIST_FOR_EACH (node, &port->endpoints) {
        struct ucx_endpoint *endpoint = CONTAINER_OF(node, struct ucx_endpoint, node);
        if (endpoint->rdma)
            endpoint_close(endpoint);
    }
    drain(port, true, DRAIN_NS);
    if (port->worker)
        ucp_worker_destroy(port->worker);
    /* The remaining operations lost their queues with the worker. */
    port->worker = NULL;
    while (!list_is_empty(&port->operations)) {
        struct operation *operation = CONTAINER_OF(port->operations.next, struct operation, node);
        operation->status = UCS_ERR_CANCELED;
        operation_end(operation);
    }
    for (struct list *node; (node = list_pop(&port->endpoints));)
        endpoint_drop(CONTAINER_OF(node, struct ucx_endpoint, node));
    held_messages_free(&port->open_requests);
    buffers_free(port);
    free(port->address.data);
    free(port);
}

static ucs_status_t set_handler(struct ucx_port *port, unsigned id, ucp_am_recv_callback_t receive)
{
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = receive,
        .arg = port,
    };
    return ucp_worker_set_am_recv_handler(port->worker, &handler);
}

static kvf_status start_listening(struct ucx_port *port)
{
    ucs_status_t result = set_handler(port, MESSAGE_ID, ucx_receive);
    if (result == UCS_OK)
        result = set_handler(port, PROBE_ID, probe_receive);
    if (result == UCS_OK)
        result = ucp_worker_get_efd(port->worker, &port->events.fd);
    if (result != UCS_OK)
        return FAIL_UCX(result, "listen for messages");
    port->events.handle = events_ready;
    return kvf_port_watch(port->host, &port->events, EPOLLIN);
}

static kvf_status start_worker(struct ucx_port *port)
{
    kvf_status status = ucx_check_descriptors();
    if (!status)
        status = ucx_check_ports(port->backend);
    if (!status)
        status = ucx_check_locked_memory(port->backend);
    if (status)
        return status;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker;
    kvf_rdma_open_begin();
    ucx_collect_sockets(port);
    ucs_status_t result = ucp_worker_create(port->backend->context, &params, &worker);
    ucx_collect_sockets(NULL);
    kvf_rdma_open_end();
    if (result != UCS_OK) {
        status = ucx_check_ports(port->backend); /* another process may have taken the last */
        return status ? status : FAIL_UCX(result, "create a worker");
    }
    port->worker = worker;
    status = random_id(&port->id);
    if (!status)
        status = ucx_address_write(port);
    return status ? status : start_listening(port);
}

static kvf_status port_open(void *backend, kvf_port *host, void **state_out,
                            struct kvf_bytes *address_out)
{
    struct ucx_port *port = calloc(1, sizeof *port);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    port->backend = backend;
    port->host = host;
    list_init(&port->endpoints);
    list_init(&port->operations);
    list_init(&port->open_requests);
    list_init(&port->spare_buffers);
    kvf_status status = port->backend->needs_worker ? start_worker(port) : KVF_OK;
    if (status) {
        port_close(port);
        return status;
    }
    *state_out = port;
    *address_out = (struct kvf_bytes){port->address.data, port->address.length};
    return KVF_OK;
}

static int listening_socket(void *state, size_t index)
{
    const struct ucx_port *port = state;
    return index < port->socket_count ? port->sockets[index] : -1;
}

const struct kvf_carrier_ops ucx_transport = {
    .size = sizeof ucx_transport,
    .port_open = port_open,
    .port_close = port_close,
    .port_progress = port_progress,
    .polls_itself = true,
    .port_arm = port_arm,
    .port_tick = probes_tick,
    .connect = ucx_connect,
    .disconnect = ucx_disconnect,
    .frame_begin = ucx_frame_begin,
    .frame_send = ucx_frame_send,
    .direct_post = ucx_direct_post,
    .direct_flush = ucx_direct_flush,
    .direct_veto = ucx_direct_veto,
    .reaches = ucx_reaches,
    .listening_socket = listening_socket,
};
