#include "sys/listener.h"

#include "base/backoff.h"
#include "base/error.h"
#include "sys/clock.h"
#include "sys/poller.h"
#include "sys/spare_fds.h"

#define MIN_BACKOFF_NS (25 * MILLISECOND)
#define MAX_BACKOFF_NS (200 * MILLISECOND)
#define FAILURES_PER_WARNING 64 /* about 13 s of a shortage that goes on */

kvf_status listener_open(struct listener *listener, bool (*handle)(struct kvf_watch *, uint32_t),
                         void (*evict)(struct pending_conn *))
{
    struct poller set;
    kvf_status status = poller_open(&set);
    *listener = (struct listener){
        .watch = {.handle = handle, .fd = set.fd}, .evict = evict, .resume_ns = NEVER};
    list_init(&listener->pending);
    return status;
}

void listener_close(struct listener *listener)
{
    while (listener->count)
        listener_remove(listener, listener->count - 1);
    while (!list_is_empty(&listener->pending))
        listener_evict_first(listener);
    close_fd(&listener->watch.fd);
}

static int control(const struct listener *listener, int operation, int fd, uint32_t events)
{
    return epoll_ctl(listener->watch.fd, operation, fd, &(struct epoll_event){events, {.fd = fd}});
}

int listener_add(struct listener *listener, const void *address, socklen_t length, unsigned flags)
{
    if (listener->count == COUNT_OF(listener->sockets))
        return E2BIG;
    int family = ((const struct sockaddr *)address)->sa_family;
    int fd = kvf_socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return errno;
    if (flags & LISTEN_REUSE_PORT)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (family == AF_INET6 && (flags & (LISTEN_IPV6_ONLY | LISTEN_BOTH_FAMILIES)))
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){(flags & LISTEN_IPV6_ONLY) != 0},
                   sizeof(int));
    struct listening_socket added = {.fd = fd};
    if (bind(fd, address, length) || listen(fd, SOMAXCONN) ||
        getsockname(fd, &added.address.any, &(socklen_t){sizeof added.address}) ||
        control(listener, EPOLL_CTL_ADD, fd, EPOLLIN)) {
        int error = errno;
        close_fd(&fd);
        return error;
    }
    listener->sockets[listener->count++] = added;
    return 0;
}

void listener_remove(struct listener *listener, size_t index)
{
    assert(index < listener->count);
    struct listening_socket *removed = &listener->sockets[index];
    control(listener, EPOLL_CTL_DEL, removed->fd, 0);
    /* Frees the address at once, even if a child that is starting still has the descriptor. */
    shutdown(removed->fd, SHUT_RDWR);
    close_fd(&removed->fd);
    memmove(removed, removed + 1, (--listener->count - index) * sizeof *removed);
}

static void suspend_until(struct listener *listener, uint64_t resume_ns)
{
    listener->resume_ns = resume_ns;
    for (size_t i = 0; i < listener->count; i++)
        control(listener, EPOLL_CTL_MOD, listener->sockets[i].fd, resume_ns == NEVER ? EPOLLIN : 0);
}

int listener_accept(struct listener *listener)
{
    /* The kernel takes turns among the sockets that are ready. */
    struct epoll_event ready;
    if (epoll_wait(listener->watch.fd, &ready, 1, 0) != 1)
        return -1;
    int fd = kvf_accept(ready.data.fd, NULL, NULL, SOCK_NONBLOCK);
    if (fd >= 0) {
        listener->failures = 0;
    } else if (errno_is_shortage(errno)) {
        if (listener->failures % FAILURES_PER_WARNING == 0)
            kvf_log(KVF_LOG_WARN, "cannot accept a connection: %s", errno_text(errno));
        suspend_until(listener, clock_ns() + backoff_ns(MIN_BACKOFF_NS, MAX_BACKOFF_NS,
                                                        listener->failures++));
    }
    return fd;
}

void listener_evict_first(struct listener *listener)
{
    assert(!list_is_empty(&listener->pending));
    listener->evict(CONTAINER_OF(list_pop(&listener->pending), struct pending_conn, node));
}

void listener_hold(struct listener *listener, struct pending_conn *conn, size_t limit)
{
    size_t count = 0;
    LIST_FOR_EACH (node, &listener->pending)
        count++;
    if (count >= limit)
        listener_evict_first(listener);
    list_append(&listener->pending, &conn->node);
}

uint64_t listener_tick(struct listener *listener, uint64_t now_ns)
{
    if (listener->resume_ns <= now_ns)
        suspend_until(listener, NEVER);
    uint64_t due_ns = listener->resume_ns;
    LIST_FOR_EACH (node, &listener->pending) {
        struct pending_conn *conn = CONTAINER_OF(node, struct pending_conn, node);
        if (conn->deadline_ns > now_ns) {
            due_ns = min_u64(due_ns, conn->deadline_ns);
        } else {
            list_remove(node);
            listener->evict(conn);
        }
    }
    return due_ns;
}

size_t max_pending_conns(void)
{
    return min_u64(max_u64(descriptor_limit() / 8, 16), 1024);
}
