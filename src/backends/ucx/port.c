/* A UCX worker: its address, its progress and its end. */
#include "backends/ucx/ucx.h"
#include "sys/clock.h"
#include "sys/identity.h"

#include <stdlib.h>
#include <sys/epoll.h>

#define LAST_WORDS_NS (100 * MILLISECOND)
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

static bool progress_worker(struct ucx_port *port)
{
    struct nvidia_visit visit = nvidia_enter(port->nvidia, NULL);
    bool worked = ucp_worker_progress(port->worker) != 0;
    nvidia_leave(visit);
    return worked;
}

static bool arm_worker(struct ucx_port *port)
{
    struct nvidia_visit visit = nvidia_enter(port->nvidia, NULL);
    bool armed = ucp_worker_arm(port->worker) == UCS_OK;
    nvidia_leave(visit);
    return armed;
}

static bool port_progress(void *state)
{
    struct ucx_port *port = state;
    if (!port->worker)
        return false;
    port->had_events = false;
    bool worked = progress_worker(port);
    worked |= close_failed_endpoints(port);
    worked |= ucx_serve_openings(port);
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
    if (port_progress(port) || !arm_worker(port))
        return false;
    if (kvf_port_watch(port->host, &port->events, EPOLLIN) != KVF_OK)
        kvf_port_request_tick(port->host);
    return true;
}

static bool events_ready(struct kvf_watch *watch, uint32_t events)
{
    (void)watch;
    (void)events;
    return false; /* waking the worker was all; port_progress() does the rest */
}

static bool has_operations(const struct ucx_port *port, bool of_hardware_only)
{
    LIST_FOR_EACH (node, &port->operations) {
        if (!of_hardware_only ||
            endpoint_has_hardware(CONTAINER_OF(node, struct operation, node)->endpoint))
            return true;
    }
    return false;
}

static void drain(struct ucx_port *port, bool hardware_only, uint64_t patience_ns)
{
    for (uint64_t deadline = clock_ns() + patience_ns;
         has_operations(port, hardware_only) && clock_ns() < deadline;)
        progress_worker(port);
}

static void port_close(void *state)
{
    struct ucx_port *port = state;
    kvf_port_watch(port->host, &port->events, 0);
    drain(port, false, port->backend->force_close ? 0 : LAST_WORDS_NS);
    /* The others go with the worker, so that no progress follows their closing. */
    LIST_FOR_EACH (node, &port->endpoints) {
        struct ucx_endpoint *endpoint = CONTAINER_OF(node, struct ucx_endpoint, node);
        if (endpoint_has_hardware(endpoint))
            endpoint_close(endpoint);
    }
    drain(port, true, DRAIN_NS);
    struct nvidia_visit visit = nvidia_enter(&port->backend->nvidia, NULL);
    if (port->worker)
        ucp_worker_destroy(port->worker);
    nvidia_leave(visit);
    /* The queues of any that are left went with the worker. */
    port->worker = NULL;
    while (!list_is_empty(&port->operations)) {
        struct operation *operation = CONTAINER_OF(port->operations.next, struct operation, node);
        operation->status = UCS_ERR_CANCELED;
        operation_end(operation);
    }
    for (struct list *node; (node = list_pop(&port->endpoints));)
        endpoint_drop(CONTAINER_OF(node, struct ucx_endpoint, node));
    ucx_drop_openings(port);
    buffers_free(port);
    free(port->card.data);
    free(port);
}

static kvf_status write_card(struct ucx_port *port)
{
    ucp_worker_attr_t about = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucs_status_t result = ucp_worker_query(port->worker, &about);
    if (result != UCS_OK)
        return FAIL_UCX(result, "tell its address");
    write_u64(&port->card, port->id);
    write_u32(&port->card, port->backend->reports_peers);
    write_u64(&port->card, port->backend->tcp_segment);
    write_u32(&port->card, port->backend->networks.kinds);
    write_u64(&port->card, port->backend->networks.rocm_network);
    const struct fabric *fabric = &port->backend->equipment.fabric;
    write_raw(&port->card, fabric->cluster, sizeof fabric->cluster);
    write_u32(&port->card, fabric->clique);
    write_bytes(&port->card, (struct kvf_bytes){about.address, about.address_length});
    ucp_worker_release_address(port->worker, about.address);
    return port->card.failed ? FAIL_NO_MEMORY("a port's address") : KVF_OK;
}

bool card_parse(struct kvf_bytes encoded, struct ucx_card *card)
{
    struct reader reader = {.data = encoded.data, .left = encoded.length};
    card->id = read_u64(&reader);
    card->reports_peers = read_u32(&reader);
    card->tcp_segment = read_u64(&reader);
    card->networks.kinds = read_u32(&reader);
    card->networks.rocm_network = read_u64(&reader);
    const void *cluster = read_raw(&reader, sizeof card->fabric.cluster);
    if (!cluster)
        return false;
    memcpy(card->fabric.cluster, cluster, sizeof card->fabric.cluster);
    card->fabric.clique = read_u32(&reader);
    card->worker = read_bytes(&reader);
    return card->worker.length && !reader.left;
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
        result = set_handler(port, ENQUIRY_ID, enquiry_receive);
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
        status = ucx_check_locked_memory(port->backend);
    if (status)
        return status;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker;
    kvf_rdma_open_begin();
    ucs_status_t result = ucp_worker_create(port->backend->context, &params, &worker);
    kvf_rdma_open_end();
    if (result != UCS_OK)
        return FAIL_UCX(result, "create a worker");
    port->worker = worker;
    status = random_id(&port->id);
    if (!status)
        status = write_card(port);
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
    list_init(&port->openings);
    list_init(&port->spare_buffers);
    kvf_status status = port->backend->needs_worker ? start_worker(port) : KVF_OK;
    if (status) {
        port_close(port);
        return status;
    }
    *state_out = port;
    *address_out = (struct kvf_bytes){port->card.data, port->card.length};
    return KVF_OK;
}

const struct kvf_carrier_ops ucx_carrier = {
    .size = sizeof ucx_carrier,
    .port_open = port_open,
    .port_close = port_close,
    .port_progress = port_progress,
    .port_arm = port_arm,
    .port_tick = enquiries_tick,
    .connect = ucx_connect,
    .disconnect = ucx_disconnect,
    .frame_begin = ucx_frame_begin,
    .frame_send = ucx_frame_send,
    .direct_post = ucx_direct_post,
    .direct_flush = ucx_direct_flush,
    .reaches = ucx_reaches,
};
