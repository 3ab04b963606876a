/* Buffers for messages, and each port's pool of those that it sends from. */
#include "backends/libfabric/backend.h"

#include <sys/mman.h>

#define SHORT_BYTES (HEADER_BYTES + KVF_SHORT_FRAME_BYTES)
/* The frame, which follows the header, then starts on a cache line. */
#define DATA_OFFSET (4 * CACHE_LINE - HEADER_BYTES)

_Static_assert(sizeof(struct buffer) <= DATA_OFFSET, "a buffer's data follows its struct");

struct buffer *buffer_new(size_t capacity)
{
    struct buffer *buffer = mmap(NULL, DATA_OFFSET + capacity, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) {
        (void)FAIL_NO_MEMORY("a buffer");
        return NULL;
    }
    *buffer = (struct buffer){.capacity = capacity, .data = (char *)buffer + DATA_OFFSET};
    list_init(&buffer->node);
    return buffer;
}

void buffer_free(struct buffer *buffer)
{
    for (size_t i = 0; i < COUNT_OF(buffer->regions); i++) {
        if (buffer->regions[i])
            fi_close(&buffer->regions[i]->fid);
    }
    munmap(buffer, DATA_OFFSET + buffer->capacity);
}

kvf_status buffer_register(struct buffer *buffer, struct rail *rail)
{
    struct fid_mr **region = &buffer->regions[rail->slot];
    return *region ? KVF_OK
                   : register_for_messages(rail->nic, rail->domain->domain,
                                           (struct iovec){buffer->data, buffer->capacity}, region);
}

struct buffer *buffer_borrow(struct port *port, size_t capacity)
{
    bool is_long = capacity > SHORT_BYTES;
    struct list *spare = &port->spare_buffers[is_long];
    struct buffer *buffer;
    if (list_is_empty(spare)) {
        buffer = buffer_new(is_long ? longest_message(port->backend) : SHORT_BYTES);
    } else {
        /* The one that came back last may still be in the cache. */
        buffer = CONTAINER_OF(spare->previous, struct buffer, node);
        list_remove(&buffer->node);
    }
    if (buffer)
        buffer->references = 1;
    return buffer;
}

void buffer_drop(struct port *port, struct buffer *buffer)
{
    if (!--buffer->references)
        list_append(&port->spare_buffers[buffer->capacity > SHORT_BYTES], &buffer->node);
}

void buffers_free(struct list *buffers)
{
    for (struct list *node; (node = list_pop(buffers));)
        buffer_free(CONTAINER_OF(node, struct buffer, node));
}

void buffers_trim(struct port *port)
{
    for (size_t i = 0; i < COUNT_OF(port->spare_buffers); i++)
        buffers_free(&port->spare_buffers[i]);
}
