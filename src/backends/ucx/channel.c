/* Channels over an endpoint. Each active message has an envelope: its kind, its number within the
 * channel (UCX promises no order), the sending port's id, and the channel's. */
#include "backends/ucx/ucx.h"
#include "sys/identity.h"

#include <stdlib.h>

#define WINDOW KVF_MAX_WINDOW
#define MOST_EARLY_BYTES (32 * MIB)
#define MOST_OPENING_BYTES (64 * KIB)
/* RDMA keeps a buffer for a round trip; a socket only until there is room. */
#define RDMA_SENDS 16
#define SOCKET_SENDS 2

enum envelope_kind {
    OPEN = 1,
    ACCEPT,
    FRAME,
    CLOSE
};

struct held_message {
    struct list node;
    char envelope[ENVELOPE_BYTES];
    size_t length;
    char data[];
};

static uint32_t kind_of(const char *envelope)
{
    return load_u32(envelope);
}

static uint32_t number_of(const char *envelope)
{
    return load_u32(envelope + 4);
}

static uint64_t sender_of(const char *envelope)
{
    return load_u64(envelope + 8);
}

static uint64_t channel_of(const char *envelope)
{
    return load_u64(envelope + 16);
}

static char *begin_message(struct ucx_channel *channel, size_t capacity)
{
    if (!channel->filling && buffer_borrow(channel->endpoint->port, capacity, &channel->filling)) {
        if (channel->link)
            kvf_link_break(channel->link, KVF_ERR_BACKEND, "%s", kvf_last_error());
        return NULL;
    }
    return channel->filling->data;
}

static void send_message(struct ucx_channel *channel, enum envelope_kind kind, size_t length)
{
    struct send_buffer *buffer = channel->filling;
    channel->filling = NULL;
    store_u32(buffer->envelope, kind);
    store_u32(buffer->envelope + 4, kind == OPEN ? 0 : channel->next_to_send++);
    store_u64(buffer->envelope + 8, channel->endpoint->port->id);
    store_u64(buffer->envelope + 16, channel->id);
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

/* Each holds the endpoint's nonce, and OPEN our address too. */
static void send_control(struct ucx_channel *channel, enum envelope_kind kind)
{
    const struct writer *card = &channel->endpoint->port->card;
    size_t length = sizeof(uint64_t) + (kind == OPEN ? card->length : 0);
    char *data = begin_message(channel, length);
    if (!data)
        return;
    store_u64(data, channel->endpoint->nonce);
    memcpy(data + sizeof(uint64_t), card->data, length - sizeof(uint64_t));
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

static void free_messages(struct list *messages)
{
    for (struct list *node; (node = list_pop(messages));)
        free(CONTAINER_OF(node, struct held_message, node));
}

void ucx_disconnect(void *state, bool abandon)
{
    struct ucx_channel *channel = state;
    struct ucx_endpoint *endpoint = channel->endpoint;
    list_remove(&channel->node);
    channel->link = NULL;
    if (abandon && endpoint_has_hardware(endpoint))
        endpoint_fail(endpoint, UCS_ERR_ENDPOINT_TIMEOUT);
    if (!endpoint->failure)
        send_control(channel, CLOSE);
    if (channel->filling)
        buffer_return(endpoint->port, channel->filling);
    for (struct list *node; (node = list_pop(&channel->sending));)
        CONTAINER_OF(node, struct send_buffer, node)->channel = NULL;
    free_messages(&channel->early_messages);
    endpoint_drop(endpoint);
    free(channel);
}

kvf_status ucx_connect(void *port, struct kvf_bytes address, kvf_link *link, void **channel_out)
{
    struct ucx_card card;
    if (!card_parse(address, &card))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed");
    uint64_t id;
    struct ucx_endpoint *endpoint;
    kvf_status status = random_id(&id);
    if (!status)
        status = endpoint_get(port, &card, &endpoint);
    if (status)
        return status;
    struct ucx_channel *channel = channel_new(endpoint, id);
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    channel->link = link;
    *channel_out = channel;
    send_control(channel, OPEN);
    enquiry_begin(channel);
    return KVF_OK;
}

static void announce(struct ucx_channel *channel)
{
    const struct ucx_endpoint *endpoint = channel->endpoint;
    kvf_link_ready(channel->link,
                   &(struct kvf_channel_traits){
                       .size = sizeof(struct kvf_channel_traits),
                       .payload_bytes = endpoint->payload_bytes,
                       .window = WINDOW,
                       .direct_threshold = endpoint_has_hardware(endpoint)
                                               ? endpoint->port->backend->direct_threshold
                                               : 0,
                       .description = endpoint->description,
                       .direct_gpu_only = endpoint->joins_gpus,
                       .direct_mapped_types = endpoint->mapped_types,
                   });
}

static kvf_status serve_opening(struct ucx_port *port, const struct held_message *opening)
{
    struct reader reader = {.data = (const uint8_t *)opening->data, .left = opening->length};
    uint64_t nonce = read_u64(&reader);
    struct ucx_card card;
    if (!card_parse((struct kvf_bytes){reader.data, reader.left}, &card) ||
        card.id != sender_of(opening->envelope))
        return KVF_FAIL(KVF_ERR_MISMATCH, "its address is malformed");

    /* The peer has given up its old endpoint, which we may not have noticed. */
    struct ucx_endpoint *endpoint = endpoint_find(port, card.id);
    if (endpoint && endpoint->peer_nonce && endpoint->peer_nonce != nonce)
        endpoint_fail(endpoint, UCS_ERR_CONNECTION_RESET);
    kvf_status status = endpoint_get(port, &card, &endpoint);
    if (status)
        return status;
    endpoint->peer_nonce = nonce;

    struct ucx_channel *channel = channel_new(endpoint, channel_of(opening->envelope));
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    /* Room for the ACCEPT comes first, since no frame may go before it. */
    status = buffer_borrow(port, sizeof nonce, &channel->filling);
    if (!status)
        status = kvf_port_accept(port->host, channel, &channel->link);
    if (status) {
        ucx_disconnect(channel, false);
        return status;
    }
    announce(channel);
    send_control(channel, ACCEPT);
    return KVF_OK;
}

bool ucx_serve_openings(struct ucx_port *port)
{
    bool any = !list_is_empty(&port->openings);
    for (struct list *node; (node = list_pop(&port->openings));) {
        struct held_message *opening = CONTAINER_OF(node, struct held_message, node);
        if (serve_opening(port, opening) != KVF_OK)
            enquiry_note_refusal(port, kvf_last_error());
        free(opening);
    }
    return any;
}

void ucx_drop_openings(struct ucx_port *port)
{
    free_messages(&port->openings);
}

static bool hold(struct list *messages, const char *envelope, const void *data, size_t length)
{
    struct held_message *message = malloc(sizeof *message + length);
    if (!message)
        return false;
    memcpy(message->envelope, envelope, ENVELOPE_BYTES);
    message->length = length;
    memcpy(message->data, data, length);
    list_append(messages, &message->node);
    return true;
}

static void take(struct ucx_channel *channel, const char *envelope, const void *data, size_t length)
{
    channel->next_to_receive++;
    if (kind_of(envelope) == FRAME) {
        kvf_link_receive(channel->link, data, length);
    } else if (kind_of(envelope) == ACCEPT && length == sizeof(uint64_t)) {
        channel->endpoint->peer_nonce = load_u64(data);
        announce(channel);
    } else {
        kvf_link_break(channel->link, KVF_ERR_DISCONNECTED, "the peer has closed the connection");
    }
}

static struct held_message *next_early_message(struct ucx_channel *channel)
{
    LIST_FOR_EACH (node, &channel->early_messages) {
        struct held_message *message = CONTAINER_OF(node, struct held_message, node);
        if (number_of(message->envelope) == channel->next_to_receive) {
            list_remove(node);
            channel->early_bytes -= sizeof *message + message->length;
            return message;
        }
    }
    return NULL;
}

static void take_in_order(struct ucx_channel *channel, const char *envelope, const void *data,
                          size_t length)
{
    if (number_of(envelope) != channel->next_to_receive) {
        channel->early_bytes += sizeof(struct held_message) + length;
        if (channel->early_bytes > MOST_EARLY_BYTES ||
            !hold(&channel->early_messages, envelope, data, length))
            kvf_link_break(channel->link, KVF_ERR_LIMIT, "too many messages came out of order");
        return;
    }
    take(channel, envelope, data, length);
    struct list taken;
    list_init(&taken);
    for (struct held_message *next; (next = next_early_message(channel));) {
        take(channel, next->envelope, next->data, next->length);
        list_append(&taken, &next->node);
    }
    free_messages(&taken);
}

ucs_status_t ucx_receive(void *state, const void *envelope, size_t envelope_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param)
{
    struct ucx_port *port = state;
    if (envelope_length != ENVELOPE_BYTES || !length ||
        (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    port->had_events = true;
    if (kind_of(envelope) == OPEN) {
        if (length > MOST_OPENING_BYTES || !hold(&port->openings, envelope, data, length))
            enquiry_note_refusal(port, "no memory for its address");
        return UCS_OK;
    }

    struct ucx_endpoint *endpoint = endpoint_find(port, sender_of(envelope));
    if (!endpoint)
        return UCS_OK;
    LIST_FOR_EACH (node, &endpoint->channels) {
        struct ucx_channel *channel = CONTAINER_OF(node, struct ucx_channel, node);
        if (channel->id == channel_of(envelope))
            take_in_order(channel, envelope, data, length);
    }
    return UCS_OK;
}
