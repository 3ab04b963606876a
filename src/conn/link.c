/* What transports call: the kvf_port_* and kvf_link_* functions of backend.h. */
#include "conn/internal.h"

#include "base/sized.h"
#include "conn/inplace.h"
#include "conn/metrics.h"

#include <stdio.h>
#include <stdlib.h>

kvf_status kvf_port_watch(kvf_port *port, struct kvf_watch *watch, uint32_t epoll_events)
{
    return poller_watch(&port->worker->poller, watch, epoll_events);
}

bool kvf_port_poll(kvf_port *port)
{
    return poller_dispatch(&port->worker->poller);
}

void kvf_port_request_tick(kvf_port *port)
{
    worker_set_tick(port->worker, &port->tick);
}

void kvf_port_stop_spinning(kvf_port *port)
{
    port->worker->holds_up_peer = true;
}

uint64_t kvf_port_now_ns(const kvf_port *port)
{
    return port->worker->now_ns;
}

uint64_t kvf_port_handshake_timeout_ns(const kvf_port *port)
{
    return port->worker->config.agent->handshake_ns;
}

void kvf_port_count_drops(kvf_port *port, const uint64_t *drops, size_t count)
{
    struct traffic_sink *sink = port->worker->config.agent->traffic_sink;
    uint64_t known[KVF_DROP_REASONS] = {0};
    memcpy(known, drops, min_u64(count, KVF_DROP_REASONS) * sizeof *drops);
    if (sink)
        sink->count_drops(sink, known);
}

kvf_status kvf_port_accept(kvf_port *port, void *channel, kvf_link **link_out)
{
    struct conn *conn = conn_new(port->worker, true);
    if (!conn)
        return FAIL_NO_MEMORY("a connection");
    conn_set_state(conn, CONN_CONNECTING);
    list_init(&conn->in.notifs.held);
    conn->in.offered_fd = -1;
    conn->port = port;
    conn->channel = channel;
    port->conn_count++;
    admission_arrive(conn);
    *link_out = CONTAINER_OF(conn, kvf_link, conn);
    return KVF_OK;
}

void kvf_link_set_tried(kvf_link *link, const char *format, ...)
{
    struct conn *conn = &link->conn;
    if (conn->inbound || conn->state >= CONN_ESTABLISHED)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(conn->out.tried, sizeof conn->out.tried, format, arguments);
    va_end(arguments);
}

void kvf_link_ready(kvf_link *link, const struct kvf_channel_traits *theirs)
{
    struct conn *conn = &link->conn;
    struct kvf_channel_traits traits;
    if (conn->state != CONN_CONNECTING)
        return;
    kvf_status status = sized_read(&traits, sizeof traits, theirs);
    if (status) {
        conn_fail(conn, status, "the traits of a channel: %s", kvf_last_error());
        return;
    }
    conn->max_frames = traits.window_grows ? MAX_WINDOW_FRAMES : KVF_MAX_WINDOW;
    if (conn->inbound)
        conn->in.replies = malloc(max_replies(conn) * sizeof *conn->in.replies);
    if (conn->inbound && !conn->in.replies) {
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for a connection");
        return;
    }
    const struct kvf_carrier_ops *transport = &conn->port->transport;
    bool has_rma = traits.direct_threshold && transport->direct_post && transport->direct_flush;
    conn->payload_bytes =
        (uint32_t)min_u64(max_u64(traits.payload_bytes, KVF_MIN_PAYLOAD), KVF_MAX_PAYLOAD);
    conn->rma =
        (struct rma_traits){has_rma ? traits.direct_threshold : UINT64_MAX, traits.direct_gpu_only,
                            traits.direct_stoppable != 0, traits.direct_gets_only != 0};
    conn_set_state(conn, CONN_HANDSHAKE);
    if (conn->inbound)
        return;
    window_init(&conn->out.window, (unsigned)min_u64(max_u64(traits.window, 1), KVF_MAX_WINDOW));
    size_t used = strlen(conn->out.reason);
    snprintf(conn->out.reason + used, sizeof conn->out.reason - used, "%s%s",
             traits.description ? traits.description : "",
             conn->port->description_suffix ? conn->port->description_suffix : "");
    conn_activate(conn);
}

static message_handler *find_handler(const struct conn *conn, unsigned kind)
{
    if (kind >= MESSAGE_KINDS)
        return NULL;
    message_handler *ours = (conn->inbound ? target_handlers : initiator_handlers)[kind];
    /* A refusal comes in place of WELCOME, and a PROBE may overtake it. */
    if (!conn_is_established(conn))
        return ours && (kind == MESSAGE_GOODBYE || kind == MESSAGE_PROBE) ? ours
                                                                          : handshake_receive;
    if (!conn_had_handshake(conn))
        return NULL; /* no initiator speaks before WELCOME */
    if (ours || conn->inbound != (kind < FIRST_TARGET_MESSAGE))
        return ours;
    for (const struct conn_proto *proto = conn->protos + conn->proto_count;
         proto-- > conn->protos;) {
        for (const struct handler *handler = proto->ops ? proto->ops->handlers : NULL;
             handler && handler->kind; handler++) {
            if (handler->kind == kind)
                return handler->receive;
        }
    }
    return NULL;
}

static void receive(struct conn *conn, const void *frame, size_t length)
{
    struct reader reader = {.data = frame, .left = length};
    conn_postpone_trim(conn);
    if (conn->filters)
        reader = filters_decode(conn, reader);
    if (conn_has_failed(conn))
        leases_receive_while_draining(conn, reader);
    while (reader.left && !conn_has_failed(conn)) {
        const uint8_t *encoded = read_raw(&reader, HEADER_BYTES);
        if (!encoded || conn->state == CONN_CONNECTING) {
            conn_malformed(conn, "a message is cut short or comes too early");
            return;
        }
        struct header header = header_load((const char *)encoded);
        message_handler *handler = find_handler(conn, header.kind);
        if (!conn->inbound) {
            conn->out.may_fall_back = false; /* another route would lead to the same answer */
            conn_activate(conn);
        }
        if (handler)
            handler(conn, &header, &reader);
        else
            conn_malformed(conn, "a message is of no known kind, or out of turn");
    }
}

void kvf_link_receive(kvf_link *link, const void *frame, size_t length)
{
    struct conn *conn = &link->conn;
    if (!list_is_empty(&conn->arriving.batches))
        stage_begin_receive(conn, frame);
    receive(conn, frame, length);
    if (conn->arriving.lent)
        stage_end_receive(conn);
}

void *kvf_link_receive_buffer(kvf_link *link, size_t length)
{
    return stage_lend(&link->conn, length);
}

static kvf_status receive_in_place(struct conn *conn, const struct kvf_partial_frame *frame)
{
    if (!conn_is_established(conn) || !conn_had_handshake(conn) || conn->filters ||
        frame->start.length < HEADER_BYTES)
        return KVF_ERR_UNSUPPORTED;
    struct header header = header_load(frame->start.data);
    for (const struct conn_proto *proto = conn->protos; proto < conn->protos + conn->proto_count;
         proto++) {
        if (proto->ops && proto->ops->receive_in_place)
            return proto->ops->receive_in_place(conn, &header, frame);
    }
    return KVF_ERR_UNSUPPORTED;
}

kvf_status kvf_link_receive_in_place(kvf_link *link, const struct kvf_partial_frame *theirs)
{
    struct kvf_partial_frame frame;
    kvf_status status = sized_read(&frame, sizeof frame, theirs);
    if (status) {
        conn_fail(&link->conn, status, "a partial frame: %s", kvf_last_error());
        return KVF_ERR_CANCELED;
    }
    status = receive_in_place(&link->conn, &frame);
    if (status != KVF_ERR_UNSUPPORTED || inplace_may_decline(&frame))
        return status;
    /* Frames go on arriving until the disconnect, and must not turn a reroute into a failure. */
    if (!conn_has_failed(&link->conn))
        conn_malformed(&link->conn, "a frame lost its destination as it arrived");
    return KVF_ERR_CANCELED;
}

void kvf_direct_done(struct kvf_direct_batch *batch, kvf_status status)
{
    struct rma_op *op = CONTAINER_OF(batch, struct rma_op, batch);
    struct conn *conn = op->conn;
    conn->out.rma_ops--;
    conn->stall.advanced = true;
    op->on_done(op, status > KVF_OK ? KVF_ERR_BACKEND : status);
    conn_activate(conn);
}

void kvf_link_break(kvf_link *link, kvf_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    conn_vfail(&link->conn, status, format, arguments);
    va_end(arguments);
}

void kvf_link_reroute(kvf_link *link, const char *format, ...)
{
    struct conn *conn = &link->conn;
    if (conn_has_failed(conn))
        return;
    va_list arguments;
    va_start(arguments, format);
    conn_vfail(conn, KVF_ERR_DISCONNECTED, format, arguments);
    va_end(arguments);
    conn->failure.is_reroute = !conn->inbound && !conn_has_rma(conn);
}

kvf_status kvf_link_describe(const kvf_link *link, struct kvf_link_info *info)
{
    const struct conn *conn = &link->conn;
    struct kvf_link_info ours = {
        .is_established = conn_is_established(conn),
        .is_waiting = !conn_is_established(conn) || (!conn->inbound && !initiator_is_idle(conn)),
        .has_leases = initiator_holds_gpu_leases(conn),
        .peer_name = conn_peer_name(conn),
        .peer_instance = conn->inbound ? 0 : conn->out.peer->instance,
    };
    return sized_write(info, &ours, sizeof ours);
}

void kvf_link_set_reader_distant(kvf_link *link, bool is_distant)
{
    link->conn.reader_is_distant = is_distant;
}

void kvf_link_count_path(kvf_link *link, unsigned path, const uint64_t *metrics, size_t count)
{
    struct traffic_sink *sink = link->conn.agent->traffic_sink;
    struct path_traffic traffic = {0};
    memcpy(traffic.figures, metrics, min_u64(count, KVF_PATH_METRICS) * sizeof *metrics);
    if (sink && (!link->conn.inbound || link->conn.proto_count)) /* a stranger gets no label */
        sink->count_path(sink, conn_peer_name(&link->conn), path, &traffic);
}
