#include "sys/listener.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/poller.h"

#include <sys/resource.h>

static bool accept_one(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct listener *listener = CONTAINER_OF(watch, struct listener, watch);
    int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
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

kvf_status listener_open(struct listener *listener, struct sockaddr *address, socklen_t length)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    listener->watch = (struct kvf_watch){.handle = accept_one, .fd = fd};
    kvf_status status;
    if (fd < 0 || bind(fd, address, length) || listen(fd, SOMAXCONN) ||
        getsockname(fd, address, &length))
        status = FAIL_ERRNO(KVF_ERR_BACKEND, "cannot listen");
    else
        status = kvf_port_watch(listener->port, &listener->watch, EPOLLIN);
    if (status)
        listener_close(listener);
    return status;
}

void listener_close(struct listener *listener)
{
    if (listener->watch.fd >= 0)
        shutdown(listener->watch.fd, SHUT_RDWR); /* a forked child may hold the descriptor too */
    watch_close(listener->port, &listener->watch);
}

void listener_resume(struct listener *listener)
{
    if (kvf_port_watch(listener->port, &listener->watch, EPOLLIN) != KVF_OK)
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
