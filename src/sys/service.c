#include "sys/service.h"

#include "sys/clock.h"

#include <poll.h>
#include <stdlib.h>

static void client_free(struct service_client *client)
{
    list_remove(&client->pending.node);
    poller_watch(&client->service->poller, &client->watch, 0);
    close_fd(&client->watch.fd);
    free(client->buffer.data);
    free(client);
}

static void evict(struct pending_conn *conn)
{
    client_free(CONTAINER_OF(conn, struct service_client, pending));
}

bool service_continue(struct service_client *client, bool keep)
{
    keep = keep && poller_watch(&client->service->poller, &client->watch,
                                client->is_responding ? EPOLLOUT : EPOLLIN) == KVF_OK;
    if (!keep)
        client_free(client);
    return keep;
}

ssize_t service_send(struct service_client *client)
{
    ssize_t sent = send(client->watch.fd, client->buffer.data + client->sent,
                        client->buffer.length - client->sent, MSG_NOSIGNAL);
    client->sent += sent > 0 ? (size_t)sent : 0;
    if (client->sent == client->buffer.length) {
        writer_reset(&client->buffer);
        client->sent = 0;
        client->is_responding = false;
    }
    return sent;
}

static bool accept_client(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct service *service = CONTAINER_OF(watch, struct service, listener.watch);
    pthread_mutex_lock(&service->lock);
    int fd = listener_accept(&service->listener);
    pthread_mutex_unlock(&service->lock);
    struct service_client *client = fd < 0 ? NULL : calloc(1, service->ops->client_bytes);
    if (!client) {
        close_fd(&fd);
        return false;
    }
    client->service = service;
    client->watch = (struct kvf_watch){.handle = service->ops->serve, .fd = fd};
    client->pending.deadline_ns = clock_ns() + service->ops->timeout_ns;
    listener_hold(&service->listener, &client->pending, service->ops->max_clients);
    return service_continue(client, true);
}

static void *run(void *argument)
{
    struct service *service = argument;
    struct pollfd fds[] = {{service->wake_fd, POLLIN, 0}, {service->poller.fd, POLLIN, 0}};
    while (atomic_load(&service->is_running)) {
        poller_dispatch(&service->poller);
        uint64_t due_ns = service->ops->tick(service);
        pthread_mutex_lock(&service->lock);
        due_ns = min_u64(due_ns, listener_tick(&service->listener, clock_ns()));
        pthread_mutex_unlock(&service->lock);
        if (poll_until(fds, COUNT_OF(fds), due_ns) && fds[0].revents)
            event_clear(service->wake_fd);
    }
    return NULL;
}

kvf_status service_init(struct service *service, const struct service_ops *ops, uint16_t port)
{
    *service = (struct service){.ops = ops, .port = port, .poller.fd = -1, .wake_fd = -1};
    pthread_mutex_init(&service->lock, NULL);
    kvf_status status = listener_open(&service->listener, accept_client, evict);
    if (!status)
        status = event_open(&service->wake_fd);
    if (!status)
        status = poller_open(&service->poller);
    return status ? status : poller_watch(&service->poller, &service->listener.watch, EPOLLIN);
}

kvf_status service_start(struct service *service)
{
    atomic_store(&service->is_running, true);
    kvf_status status = thread_start(service->ops->thread_name, run, service, &service->thread);
    atomic_store(&service->is_running, !status);
    return status;
}

void service_stop(struct service *service)
{
    if (atomic_exchange(&service->is_running, false)) {
        event_raise(service->wake_fd);
        pthread_join(service->thread, NULL);
    }
    while (service->listener.count)
        listener_remove(&service->listener, 0);
}

void service_destroy(struct service *service)
{
    service_stop(service);
    listener_close(&service->listener);
    close_fd(&service->poller.fd);
    close_fd(&service->wake_fd);
    pthread_mutex_destroy(&service->lock);
}

static int add_socket(struct service *service, struct interface where, unsigned families)
{
    address_set_port(&where.address, service->port);
    int error = listener_add(&service->listener, &where.address, address_length(&where.address),
                             LISTEN_REUSE_PORT | families);
    if (error)
        return error;
    const struct listening_socket *added = &service->listener.sockets[service->listener.count - 1];
    socket_bind_device(added->fd, interface_device(&where));
    if (service->ops->tune)
        service->ops->tune(added->fd);
    if (!service->port)
        service->port = address_port(&added->address);
    return 0;
}

int service_add(struct service *service, union ip_address address)
{
    pthread_mutex_lock(&service->lock);
    int error = add_socket(service, (struct interface){.address = address}, LISTEN_IPV6_ONLY);
    pthread_mutex_unlock(&service->lock);
    return error;
}

/* Returns a port that is free on every address. The kernel's pick for one address need not be. */
static uint16_t pick_port(void)
{
    union ip_address any = {.v6.sin6_family = AF_INET6};
    int fd = kvf_socket(AF_INET6, SOCK_STREAM, 0);
    if (fd < 0) {
        any.any.sa_family = AF_INET;
        fd = kvf_socket(AF_INET, SOCK_STREAM, 0);
    }
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (fd >= 0 && !bind(fd, &any.any, address_length(&any)))
        getsockname(fd, &any.any, &(socklen_t){sizeof any});
    close_fd(&fd);
    return address_port(&any);
}

static bool listens_on(const struct listener *listener, const union ip_address *address)
{
    for (size_t i = 0; i < listener->count; i++) {
        if (address_same_host(&listener->sockets[i].address, address))
            return true;
    }
    return false;
}

int service_confine(struct service *service, const struct interfaces *allowed)
{
    /* Loopback beside the allowed interfaces, or else the wildcard addresses alone. */
    bool is_confined = allowed->is_confined;
    const struct interface fixed[] = {
        {.address.v6 = {AF_INET6, .sin6_addr = is_confined ? in6addr_loopback : in6addr_any}},
        {.address.v4 = {AF_INET, .sin_addr = {htonl(is_confined ? INADDR_LOOPBACK : INADDR_ANY)}}},
    };
    struct listener *listener = &service->listener;
    pthread_mutex_lock(&service->lock);
    if (!service->port)
        service->port = pick_port();
    for (size_t i = listener->count; i--;) {
        const union ip_address *address = &listener->sockets[i].address;
        if (!address_same_host(address, &fixed[0].address) &&
            !address_same_host(address, &fixed[1].address) &&
            !(is_confined && interfaces_find(allowed, address)))
            listener_remove(listener, i);
    }
    /* An address that this machine turns out to lack is skipped. */
    int error = 0;
    size_t count = COUNT_OF(fixed) + (is_confined ? allowed->count : 0);
    for (size_t i = 0; i < count && (!error || errno_is_unavailable(error)); i++) {
        const struct interface *one =
            i < COUNT_OF(fixed) ? &fixed[i] : &allowed->entries[i - COUNT_OF(fixed)];
        /* One wildcard socket takes both families. */
        if (is_confined ? !listens_on(listener, &one->address) : !listener->count)
            error = add_socket(service, *one, LISTEN_BOTH_FAMILIES);
    }
    if (listener->count && errno_is_unavailable(error))
        error = 0;
    pthread_mutex_unlock(&service->lock);
    return error;
}
