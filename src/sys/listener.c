#include "sys/listener.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/poller.h"

#include <netinet/in.h>
#include <sys/resource.h>

static bool accept_one(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct listener *listener = CONTAINER_OF(watch, struct listener, watch);
    int fd = kvf_accept(watch->fd, NULL, NULL, SOCK_NONBLOCK);
    if (fd >= 0) {
        listener->warned = false;
        listener->accepted(listener->owner, fd);
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
        if (!listener->warned)
            kvf_log(KVF_LOG_WARN, "cannot accept a connection: %s", errno_text(errno));
        listener->warned = true;
        kvf_port_watch(listener->port, watch, 0);
        kvf_port_request_tick(listener->port);
    }
    return fd >= 0;
}

int listening_open(struct sockaddr *address, socklen_t length, unsigned flags)
{
    int fd = kvf_socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    if (flags & LISTEN_REUSE_PORT)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (address->sa_family == AF_INET6 && (flags & (LISTEN_IPV6_ONLY | LISTEN_BOTH_FAMILIES)))
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){(flags & LISTEN_IPV6_ONLY) != 0},
                   sizeof(int));
    if (bind(fd, address, length) || listen(fd, SOMAXCONN) || getsockname(fd, address, &length)) {
        int error = errno;
        close_fd(&fd);
        errno = error;
    }
    return fd;
}

void listening_close(int *fd)
{
    if (*fd >= 0)
        shutdown(*fd, SHUT_RDWR);
    close_fd(fd);
}

kvf_status service_init(struct service *service, uint16_t port, void (*tune)(int fd))
{
    *service = (struct service){.port = port, .tune = tune};
    pthread_mutex_init(&service->lock, NULL);
    struct poller poller;
    kvf_status status = poller_open(&poller);
    service->fd = poller.fd;
    return status;
}

static void remove_socket(struct service *service, size_t index)
{
    epoll_ctl(service->fd, EPOLL_CTL_DEL, service->sockets[index].fd, NULL);
    listening_close(&service->sockets[index].fd);
    service->sockets[index] = service->sockets[--service->count];
}

void service_destroy(struct service *service)
{
    while (service->count)
        remove_socket(service, 0);
    close_fd(&service->fd);
    pthread_mutex_destroy(&service->lock);
}

static int add_socket(struct service *service, struct service_socket entry, unsigned families)
{
    if (service->count == COUNT_OF(service->sockets))
        return E2BIG;
    address_set_port(&entry.address, service->port);
    entry.fd = listening_open(&entry.address.any, address_length(&entry.address),
                              LISTEN_REUSE_PORT | families);
    if (entry.fd < 0)
        return errno;
    socket_bind_device(entry.fd, entry.device);
    if (service->tune)
        service->tune(entry.fd);
    struct epoll_event event = {.events = EPOLLIN, .data.fd = entry.fd};
    if (epoll_ctl(service->fd, EPOLL_CTL_ADD, entry.fd, &event)) {
        int error = errno;
        listening_close(&entry.fd);
        return error;
    }
    if (!service->port)
        service->port = address_port(&entry.address);
    service->sockets[service->count++] = entry;
    return 0;
}

int service_add(struct service *service, union ip_address address)
{
    pthread_mutex_lock(&service->lock);
    int error = add_socket(service, (struct service_socket){.address = address}, LISTEN_IPV6_ONLY);
    pthread_mutex_unlock(&service->lock);
    return error;
}

static bool has_address(const struct service_socket *sockets, size_t count,
                        const union ip_address *address)
{
    for (size_t i = 0; i < count; i++) {
        if (address_same_host(&sockets[i].address, address))
            return true;
    }
    return false;
}

/* Each address that this machine turns out to lack is passed over. */
static size_t list_wanted(const struct interfaces *allowed, struct service_socket *wanted)
{
    wanted[0] = (struct service_socket){.address.v6.sin6_family = AF_INET6};
    wanted[1] = (struct service_socket){.address.v4.sin_family = AF_INET};
    if (!allowed->is_confined)
        return 2;
    wanted[0].address.v6.sin6_addr = in6addr_loopback;
    wanted[1].address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    for (size_t i = 0; i < allowed->count; i++)
        wanted[2 + i] = (struct service_socket){.address = allowed->entries[i].address,
                                                .device = interface_device(&allowed->entries[i])};
    return 2 + allowed->count;
}

/* One that is free on every address, which a pick for the first of them need not be. */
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

int service_confine(struct service *service, const struct interfaces *allowed)
{
    struct service_socket wanted[COUNT_OF(service->sockets)];
    size_t count = list_wanted(allowed, wanted);
    pthread_mutex_lock(&service->lock);
    if (!service->port)
        service->port = pick_port();
    for (size_t i = service->count; i--;) {
        if (!has_address(wanted, count, &service->sockets[i].address))
            remove_socket(service, i);
    }
    int error = 0;
    for (size_t i = 0; i < count && (!error || is_unavailable(error)); i++) {
        /* One socket takes both families on every interface. */
        if (allowed->is_confined
                ? !has_address(service->sockets, service->count, &wanted[i].address)
                : !service->count)
            error = add_socket(service, wanted[i], LISTEN_BOTH_FAMILIES);
    }
    if (service->count && is_unavailable(error))
        error = 0;
    pthread_mutex_unlock(&service->lock);
    return error;
}

int service_accept(struct service *service)
{
    pthread_mutex_lock(&service->lock);
    int fd = -1;
    int error = EAGAIN;
    /* The kernel takes turns among the sockets that are ready. */
    struct epoll_event ready;
    if (epoll_wait(service->fd, &ready, 1, 0) == 1) {
        fd = kvf_accept(ready.data.fd, NULL, NULL, SOCK_NONBLOCK);
        error = errno;
    }
    pthread_mutex_unlock(&service->lock);
    errno = error;
    return fd;
}

kvf_status listener_open(struct listener *listener, struct sockaddr *address, socklen_t length)
{
    listener->watch = (struct kvf_watch){.handle = accept_one,
                                         .fd = listening_open(address, length, listener->flags)};
    if (listener->watch.fd < 0) {
        kvf_status failure = errno == EADDRINUSE ? KVF_ERR_BUSY : KVF_ERR_BACKEND;
        return FAIL_ERRNO(failure, "cannot listen");
    }
    kvf_status status = kvf_port_watch(listener->port, &listener->watch, EPOLLIN);
    if (status)
        listener_close(listener);
    return status;
}

void listener_close(struct listener *listener)
{
    kvf_port_watch(listener->port, &listener->watch, 0);
    listening_close(&listener->watch.fd);
}

void listener_resume(struct listener *listener)
{
    if (listener->watch.fd >= 0 &&
        kvf_port_watch(listener->port, &listener->watch, EPOLLIN) != KVF_OK)
        kvf_port_request_tick(listener->port);
}

size_t most_strangers(void)
{
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return min_u64(max_u64(files.rlim_cur / 8, 16), 1024);
}

void watch_close(kvf_port *port, struct kvf_watch *watch)
{
    kvf_port_watch(port, watch, 0);
    close_fd(&watch->fd);
}
