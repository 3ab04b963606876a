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
