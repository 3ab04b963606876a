/* Channels over an endpoint. Each active message has a header: its kind, its sequence number in the
 * channel (UCX promises no order), the sending port's id, and the channel's id. */
#include "backends/ucx/ucx.h"
#include "sys/identity.h"

#include <stdlib.h>

#define WINDOW KVF_MAX_WINDOW
#define MAX_EARLY_BYTES (32 * MIB)
#define MAX_OPEN_BYTES (64 * KIB)
/* Sends in flight. RDMA holds a buffer for an RTT, and a socket only until it has room. */
#define RDMA_SENDS 16
#define SOCKET_SENDS 2

enum message_kind {
    OPEN = 1,
    ACCEPT,
    FRAME,
    CLOSE
};

struct header {
    uint32_t kind, sequence;
    uint64_t sender, channel;
};

struct held_message {
    struct list node;
    struct header header;
    size_t length;
    char data[];
};

static char *begin_message(struct ucx_channel *channel, size_t capacity)
{
    if (!channel->filling && buffer_borrow(channel->endpoint->port, capacity, &channel->filling)) {
        if (channel->conn)
            kvf_link_break(channel->conn, KVF_ERR_BACKEND, "%s", kvf_last_error());
        return NULL;
    }
    return channel->filling->data;
}

static void send_message(struct ucx_channel *channel, enum message_kind kind, size_t length)
{
    struct send_buffer *buffer = channel->filling;
    channel->filling = NULL;
    store_u32(buffer->header, kind);
    store_u32(buffer->header + 4, kind == OPEN ? 0 : channel->next_to_send++);
    store_u64(buffer->header + 8, channel->endpoint->port->id);
    store_u64(buffer->header + 16, channel->id);
    buffer_send(channel, buffer, length);
}

void *ucx_frame_begin(void *state, size_t capacity, bool ordered)
{
    (void)capacity;
    (void)ordered;
    struct ucx_channel *channel = state;
    if (channel->sending_count >= (channel->endpoint->rdma ? RDMA_SENDS : SOCKET_SENDS))
        return NULL;
    return begin_message(channel, KVF_FRAME_BYTES(channel->endpoint->payload_bytes));
}

void ucx_frame_send(void *channel, size_t length)
{
    send_message(channel, FRAME, length);
}

/* A control message holds the endpoint's nonce. OPEN also holds our address. */
static void send_control(struct ucx_channel *channel, enum message_kind kind)
{
    const struct writer *address = &channel->endpoint->port->address;
    size_t length = sizeof(uint64_t) + (kind == OPEN ? address->length : 0);
    char *data = begin_message(channel, length);
    if (!data)
        return;
    store_u64(data, channel->endpoint->nonce);
    memcpy(data + sizeof(uint64_t), address->data, length - sizeof(uint64_t));
    send_message(channel, kind, length);
}

static struct ucx_channel *channel_new(struct ucx_endpoint *endpoint, uint64_t id)
{
    struct ucx_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return NULL;
    channel->endpoint = endpoint;
    channel->id = id;
    endpoint->references++;
    list_init(&channel->early_messages);
    list_init(&channel->sending);
    list_append(&endpoint->channels, &channel->node);
    return channel;
}

void held_messages_free(struct list *messages)
{
    for (struct list *node; (node = list_pop(messages));)
        free(CONTAINER_OF(node, struct held_message, node));
}

void ucx_disconnect(void *state, bool abandon)
{
    struct ucx_channel *channel = state;
    struct ucx_endpoint *endpoint = channel->endpoint;
    list_remove(&channel->node);
    channel->conn = NULL;
    if (abandon && endpoint->rdma)
        endpoint_fail(endpoint, UCS_ERR_ENDPOINT_TIMEOUT);
    if (!endpoint->failure)
        send_control(channel, CLOSE);
    if (channel->filling)
        buffer_return(endpoint->port, channel->filling);
    for (struct list *node; (node = list_pop(&channel->sending));)
        CONTAINER_OF(node, struct send_buffer, node)->channel = NULL;
    held_messages_free(&channel->early_messages);
    endpoint_drop(endpoint);
    free(channel);
}

/* `endpoint` is NULL until there is one. */
static void tell_attempt(kvf_link *conn, const struct ucx_address *peer,
                         const struct ucx_endpoint *endpoint)
{
    struct address_record record;
    char text[ERROR_TEXT_BYTES / 2] = "";
    if (!(endpoint && endpoint->rdma) && address_record_read(peer->sockets, &record))
        address_record_text(&record, text, sizeof text);
    kvf_link_set_tried(conn, "%s%s%s", endpoint ? endpoint->description : "UCX",
                       *text ? ", whose TCP at the peer listens on " : "", text);
}

kvf_status ucx_connect(void *port, struct kvf_bytes address, kvf_link *conn, void **channel_out)
{
    struct ucx_address peer;
    if (!ucx_address_parse(address, &peer))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed");
    uint64_t id;
    struct ucx_endpoint *endpoint = NULL;
    kvf_status status = random_id(&id);
    if (!status)
        status = endpoint_get(port, &peer, &endpoint);
    tell_attempt(conn, &peer, endpoint);
    if (status)
        return status;
    struct ucx_channel *channel = channel_new(endpoint, id);
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    channel->conn = conn;
    *channel_out = channel;
    send_control(channel, OPEN);
    probe_begin(channel);
    return KVF_OK;
}

static void announce(struct ucx_channel *channel)
{
    const struct ucx_endpoint *endpoint = channel->endpoint;
    kvf_link_ready(
        channel->conn,
        &(struct kvf_channel_traits){
            .size = sizeof(struct kvf_channel_traits),
            .payload_bytes = endpoint->payload_bytes,
            .window = WINDOW,
            .direct_threshold = endpoint->rdma ? endpoint->port->backend->direct_threshold : 0,
            .description = endpoint->description,
        });
}

static kvf_status serve_open_request(struct ucx_port *port, const struct held_message *request)
{
    struct reader reader = {.data = (const uint8_t *)request->data, .left = request->length};
    uint64_t nonce = read_u64(&reader);
    struct ucx_address peer;
    if (!ucx_address_parse((struct kvf_bytes){reader.data, reader.left}, &peer) ||
        peer.id != request->header.sender)
        return KVF_FAIL(KVF_ERR_MISMATCH, "its address is malformed");

    /* A new nonce means that the peer has closed its old endpoint, which we may not have noticed.
     */
    struct ucx_endpoint *endpoint = endpoint_find(port, peer.id);
    if (endpoint && endpoint->peer_nonce && endpoint->peer_nonce != nonce)
        endpoint_fail(endpoint, UCS_ERR_CONNECTION_RESET);
    kvf_status status = endpoint_get(port, &peer, &endpoint);
    if (status)
        return status;
    endpoint->peer_nonce = nonce;

    struct ucx_channel *channel = channel_new(endpoint, request->header.channel);
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    /* Room for the ACCEPT comes first, since no frame may go before it. */
    status = buffer_borrow(port, sizeof nonce, &channel->filling);
    if (!status)
        status = kvf_port_accept(port->host, channel, &channel->conn);
    if (status) {
        ucx_disconnect(channel, false);
        return status;
    }
    announce(channel);
    send_control(channel, ACCEPT);
    return KVF_OK;
}

bool ucx_serve_open_requests(struct ucx_port *port)
{
    bool any = !list_is_empty(&port->open_requests);
    for (struct list *node; (node = list_pop(&port->open_requests));) {
        struct held_message *request = CONTAINER_OF(node, struct held_message, node);
        if (serve_open_request(port, request) != KVF_OK)
            probe_record_refusal(port, kvf_last_error());
        free(request);
    }
    return any;
}

static bool hold(struct list *messages, const struct header *header, const void *data,
                 size_t length)
{
    struct held_message *message = malloc(sizeof *message + length);
    if (!message)
        return false;
    message->header = *header;
    message->length = length;
    memcpy(message->data, data, length);
    list_append(messages, &message->node);
    return true;
}

static void take(struct ucx_channel *channel, const struct header *header, const void *data,
                 size_t length)
{
    channel->next_to_receive++;
    if (header->kind == FRAME) {
        kvf_link_receive(channel->conn, data, length);
    } else if (header->kind == ACCEPT && length == sizeof(uint64_t)) {
        channel->endpoint->peer_nonce = load_u64(data);
        announce(channel);
    } else {
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "the peer has closed the connection");
    }
}

static struct held_message *next_early_message(struct ucx_channel *channel)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a message is unlinked before it is freed */
    LIST_FOR_EACH (node, &channel->early_messages) {
        struct held_message *message = CONTAINER_OF(node, struct held_message, node);
        if (message->header.sequence == channel->next_to_receive) {
            list_remove(node);
            channel->early_bytes -= sizeof *message + message->length;
            return message;
        }
    }
    return NULL;
}

static void take_in_order(struct ucx_channel *channel, const struct header *header,
                          const void *data, size_t length)
{
    if (header->sequence != channel->next_to_receive) {
        channel->early_bytes += sizeof(struct held_message) + length;
        if (channel->early_bytes > MAX_EARLY_BYTES ||
            !hold(&channel->early_messages, header, data, length))
            kvf_link_break(channel->conn, KVF_ERR_LIMIT, "too many messages came out of order");
        return;
    }
    take(channel, header, data, length);

    for (struct held_message *next; (next = next_early_message(channel));) {
        take(channel, &next->header, next->data, next->length);
        free(next);
    }
}

ucs_status_t ucx_receive(void *state, const void *head, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param)
{
    struct ucx_port *port = state;
    if (header_length != HEADER_BYTES || !length || (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    port->had_events = true;
    const char *bytes = head;
    const struct header header = {load_u32(bytes), load_u32(bytes + 4), load_u64(bytes + 8),
                                  load_u64(bytes + 16)};
    struct ucx_channel *channel = channel_find(port, header.sender, header.channel);
    if (header.kind == OPEN) {
        if (length > MAX_OPEN_BYTES || !hold(&port->open_requests, &header, data, length))
            probe_record_refusal(port, "no memory for its address");
    } else if (channel) {
        take_in_order(channel, &header, data, length);
    }
    return UCS_OK;
}
