/* Connection probes. A target that cannot create an endpoint has no way to refuse a channel. So an
 * initiator that has waited for a while probes its channel, and the target answers on the reply
 * endpoint that UCX supplies.
 *
 * Both messages are a header alone: u32 kind, u64 the sending port's id, u64 the channel's id;
 * then, for UNKNOWN, why the port last failed to accept a channel. */
#include "backends/ucx/ucx.h"

#include <stdio.h>

#define QUIET_TICKS 4
#define PROBE_HEADER_BYTES 20
#define DENIALS 2 /* the first probe may have overtaken the request for the channel */

enum probe_kind {
    PROBE = 1,
    KNOWN,
    UNKNOWN
};

static bool send_header(ucp_ep_h ep, enum probe_kind kind, const struct ucx_port *port,
                        uint64_t channel_id)
{
    char header[PROBE_HEADER_BYTES + sizeof port->last_refusal];
    size_t reason_length = kind == UNKNOWN ? strlen(port->last_refusal) : 0;
    store_u32(header, kind);
    store_u64(header + 4, port->id);
    store_u64(header + 12, channel_id);
    memcpy(header + PROBE_HEADER_BYTES, port->last_refusal, reason_length);
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_AM_SEND_FLAG_EAGER |
                                                UCP_AM_SEND_FLAG_COPY_HEADER |
                                                (kind == PROBE ? UCP_AM_SEND_FLAG_REPLY : 0)};
    ucs_status_ptr_t request =
        ucp_am_send_nbx(ep, PROBE_ID, header, PROBE_HEADER_BYTES + reason_length, NULL, 0, &param);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    return !UCS_PTR_IS_ERR(request);
}

static bool is_unanswered(const struct ucx_channel *channel)
{
    return channel->probe.is_wanted && !channel->next_to_receive && !channel->endpoint->failure;
}

void probe_begin(struct ucx_channel *channel)
{
    channel->probe.is_wanted = true;
    channel->endpoint->port->has_probes = true;
    kvf_port_request_tick(channel->endpoint->port->host);
}

void probes_tick(void *state, uint64_t now_ns)
{
    (void)now_ns;
    struct ucx_port *port = state;
    if (!port->has_probes)
        return;
    port->has_probes = false;
    LIST_FOR_EACH (node, &port->endpoints) {
        struct ucx_endpoint *endpoint = CONTAINER_OF(node, struct ucx_endpoint, node);
        LIST_FOR_EACH (inner, &endpoint->channels) {
            struct ucx_channel *channel = CONTAINER_OF(inner, struct ucx_channel, node);
            if (!is_unanswered(channel))
                continue;
            probe_begin(channel);
            if (++channel->probe.ticks > QUIET_TICKS && !channel->probe.is_out)
                channel->probe.is_out = send_header(endpoint->ep, PROBE, port, channel->id);
        }
    }
}

ucs_status_t probe_receive(void *state, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param)
{
    (void)data, (void)length;
    struct ucx_port *port = state;
    struct reader reader = {.data = header, .left = header_length};
    uint32_t kind = read_u32(&reader);
    uint64_t peer_id = read_u64(&reader);
    uint64_t id = read_u64(&reader);
    if (reader.failed)
        return UCS_OK;
    port->had_events = true;
    struct ucx_channel *channel = channel_find(port, peer_id, id);
    if (kind == PROBE && (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)) {
        bool may_be_known =
            channel || !port->last_refusal[0] || !list_is_empty(&port->open_requests);
        send_header(param->reply_ep, may_be_known ? KNOWN : UNKNOWN, port, id);
    } else if (channel && is_unanswered(channel)) {
        channel->probe.is_out = false;
        if (kind == UNKNOWN && ++channel->probe.denials == DENIALS)
            kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED,
                           "the target cannot accept the connection: %.*s",
                           (int)min_u64(reader.left, sizeof port->last_refusal),
                           (const char *)reader.data);
    }
    return UCS_OK;
}

void probe_record_refusal(struct ucx_port *port, const char *reason)
{
    kvf_log(KVF_LOG_WARN, "cannot accept a UCX connection: %s", reason);
    snprintf(port->last_refusal, sizeof port->last_refusal, "%s", reason);
}
