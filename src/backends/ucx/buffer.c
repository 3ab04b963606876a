/* Registered buffers for outgoing messages. UCX never holds the user's memory for a frame, so a
 * request that uses frames alone can be cancelled at once. */
#include "backends/ucx/ucx.h"

#include <stdlib.h>

#define PAGE_BYTES 4096
#define MAX_SPARE_BUFFERS 32

static void buffer_free(struct ucx_port *port, struct send_buffer *buffer)
{
    if (buffer->handle)
        ucp_mem_unmap(port->backend->context, buffer->handle);
    free(buffer->data);
    free(buffer);
}

kvf_status buffer_borrow(struct ucx_port *port, size_t capacity, struct send_buffer **buffer_out)
{
    /* Search backwards: the most recently used buffer is last, and still in the cache. */
    for (struct list *node = port->spare_buffers.previous; node != &port->spare_buffers;
         node = node->previous) {
        struct send_buffer *spare = CONTAINER_OF(node, struct send_buffer, node);
        if (spare->capacity >= capacity) {
            list_remove(node);
            port->spare_count--;
            *buffer_out = spare;
            return KVF_OK;
        }
    }

    struct send_buffer *buffer = calloc(1, sizeof *buffer);
    if (!buffer)
        return FAIL_NO_MEMORY("a frame");
    list_init(&buffer->node);
    buffer->capacity = (capacity + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    buffer->data = aligned_alloc(PAGE_BYTES, buffer->capacity);
    ucs_status_t result = buffer->data ? ucx_map_host(port->backend, buffer->data, buffer->capacity,
                                                      false, &buffer->handle)
                                       : UCS_ERR_NO_MEMORY;
    if (result != UCS_OK) {
        buffer->handle = NULL;
        buffer_free(port, buffer);
        return FAIL_UCX(result, "register a frame's buffer (check `ulimit -l`)");
    }
    *buffer_out = buffer;
    return KVF_OK;
}

void buffer_return(struct ucx_port *port, struct send_buffer *buffer)
{
    list_append(&port->spare_buffers, &buffer->node);
    if (++port->spare_count > MAX_SPARE_BUFFERS) {
        port->spare_count--;
        buffer_free(port, CONTAINER_OF(list_pop(&port->spare_buffers), struct send_buffer, node));
    }
}

void buffers_free(struct ucx_port *port)
{
    for (struct list *node; (node = list_pop(&port->spare_buffers));)
        buffer_free(port, CONTAINER_OF(node, struct send_buffer, node));
}

static void sent(struct operation *operation)
{
    struct send_buffer *buffer = CONTAINER_OF(operation, struct send_buffer, operation);
    list_remove(&buffer->node);
    if (buffer->channel)
        buffer->channel->sending_count--;
    if (operation->status)
        endpoint_fail(operation->endpoint, operation->status);
    buffer_return(operation->endpoint->port, buffer);
}

void buffer_send(struct ucx_channel *channel, struct send_buffer *buffer, size_t length)
{
    struct ucx_endpoint *endpoint = channel->endpoint;
    buffer->channel = channel;
    list_append(&channel->sending, &buffer->node);
    channel->sending_count++;

    ucp_request_param_t param = operation_begin(&buffer->operation, endpoint, sent);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMH;
    param.flags = UCP_AM_SEND_FLAG_EAGER;
    param.memh = buffer->handle;
    if (!endpoint->failure)
        operation_track(&buffer->operation,
                        ucp_am_send_nbx(endpoint->ep, MESSAGE_ID, buffer->header, HEADER_BYTES,
                                        buffer->data, length, &param));
    operation_seal(&buffer->operation);
}
