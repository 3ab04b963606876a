/* The listening sockets, which all workers of an agent's TCP share, so that it has one port number.
 * The first worker accepts, and passes each stream to the worker that its hello names. */
#include "backends/tcp/tcp.h"

#include <stdlib.h>

kvf_status acceptor_new(struct acceptor **acceptor_out)
{
    struct acceptor *acceptor = calloc(1, sizeof *acceptor);
    if (!acceptor)
        return FAIL_NO_MEMORY("the TCP backend");
    acceptor->references = 1;
    pthread_mutex_init(&acceptor->lock, NULL);
    list_init(&acceptor->guests);
    *acceptor_out = acceptor;
    return KVF_OK;
}

void acceptor_drop(struct acceptor *acceptor)
{
    if (--acceptor->references)
        return;
    pthread_mutex_destroy(&acceptor->lock);
    free(acceptor);
}

static bool is_same_choice(const struct interfaces *a, const struct interfaces *b)
{
    bool is_same = a->count == b->count;
    for (size_t i = 0; is_same && i < a->count; i++)
        is_same = address_same_host(&a->entries[i].address, &b->entries[i].address) &&
                  interface_device(&a->entries[i]) == interface_device(&b->entries[i]);
    return is_same;
}

void tcp_share_listener(void *state, void *earlier_state)
{
    struct tcp_backend *backend = state;
    struct acceptor *theirs = ((struct tcp_backend *)earlier_state)->acceptor;
    const struct tcp_backend *owner = theirs->owner->backend;
    /* A later backend must not be able to narrow the owner's interfaces, and not ours. */
    if (backend->acceptor->owner || owner->range.first != backend->range.first ||
        owner->range.last != backend->range.last ||
        !is_same_choice(&owner->interfaces, &backend->interfaces) ||
        (backend->interfaces.is_own_choice && !owner->interfaces.is_own_choice))
        return;
    acceptor_drop(backend->acceptor);
    backend->acceptor = theirs;
    theirs->references++;
}

static int add_socket(void *context, union ip_address *address)
{
    struct acceptor *acceptor = context;
    struct listener *listener = &acceptor->listener;
    int error = listener_add(listener, address, address_length(address),
                             acceptor->owner->backend->range.first ? LISTEN_REUSE_PORT : 0);
    if (!error)
        *address = listener->sockets[listener->count - 1].address;
    return error;
}

static void remove_sockets(void *context)
{
    struct listener *listener = &((struct acceptor *)context)->listener;
    while (listener->count)
        listener_remove(listener, listener->count - 1);
}

static kvf_status start_listening(struct acceptor *acceptor, struct tcp_port *port)
{
    static const struct listen_ops ops = {"TCP", "each agent", add_socket, remove_sockets};
    acceptor->owner = port;
    port->is_owner = true;
    kvf_status status = listener_open(&acceptor->listener, tcp_accept, stream_free);
    if (!status)
        status = kvf_port_watch(port->host, &acceptor->listener.watch, EPOLLIN);
    if (status)
        return status;
    return port_range_listen(&port->backend->range, &port->backend->interfaces, &ops, acceptor);
}

static bool is_on_allowed_address(const struct stream *stream)
{
    union ip_address ours = {.v6 = {0}};
    getsockname(stream->watch.fd, &ours.any, &(socklen_t){sizeof ours});
    return interfaces_find(&stream->port->backend->interfaces, &ours);
}

static struct stream *take_passed(struct tcp_port *port)
{
    struct acceptor *acceptor = port->backend->acceptor;
    pthread_mutex_lock(&acceptor->lock);
    struct list *node = list_pop(&port->passed);
    pthread_mutex_unlock(&acceptor->lock);
    return node ? STREAM_OF(node) : NULL;
}

static bool streams_were_passed(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct tcp_port *port = CONTAINER_OF(watch, struct tcp_port, doorbell);
    event_clear(watch->fd);
    for (struct stream *stream; (stream = take_passed(port));) {
        if (is_on_allowed_address(stream))
            stream_answer_hello(stream);
        else
            stream_close(stream);
    }
    return true;
}

kvf_status acceptor_join(struct tcp_port *port)
{
    struct acceptor *acceptor = port->backend->acceptor;
    list_init(&port->node);
    list_init(&port->passed);
    port->doorbell = (struct kvf_watch){.handle = streams_were_passed, .fd = -1};
    if (!acceptor->owner)
        return start_listening(acceptor, port);
    kvf_status status = event_open(&port->doorbell.fd);
    if (!status)
        status = kvf_port_watch(port->host, &port->doorbell, EPOLLIN);
    if (status)
        return status;
    pthread_mutex_lock(&acceptor->lock);
    list_append(&acceptor->guests, &port->node);
    pthread_mutex_unlock(&acceptor->lock);
    return KVF_OK;
}

void acceptor_leave(struct tcp_port *port)
{
    struct acceptor *acceptor = port->backend->acceptor;
    if (port->is_owner) {
        kvf_port_watch(port->host, &acceptor->listener.watch, 0);
        listener_close(&acceptor->listener);
        return;
    }
    pthread_mutex_lock(&acceptor->lock);
    list_remove(&port->node);
    pthread_mutex_unlock(&acceptor->lock);
    for (struct stream *stream; (stream = take_passed(port));)
        stream_close(stream);
    watch_close(port->host, &port->doorbell);
}

bool acceptor_pass_on(struct stream *stream, uint64_t token)
{
    struct acceptor *acceptor = stream->port->backend->acceptor;
    bool is_passed = false;
    list_remove(&stream->pending.node);
    kvf_port_watch(stream->port->host, &stream->watch, 0);
    pthread_mutex_lock(&acceptor->lock);
    LIST_FOR_EACH (node, &acceptor->guests) {
        struct tcp_port *guest = CONTAINER_OF(node, struct tcp_port, node);
        is_passed = guest->token == token;
        if (is_passed) {
            stream->port = guest;
            list_append(&guest->passed, &stream->pending.node);
            event_raise(guest->doorbell.fd);
            break;
        }
    }
    pthread_mutex_unlock(&acceptor->lock);
    return is_passed;
}
