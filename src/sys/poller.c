#include "sys/poller.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/clock.h"

#include <sys/eventfd.h>
#include <unistd.h>

kvf_status poller_open(struct poller *poller)
{
    poller->ready_count = 0;
    poller->fd = epoll_create1(EPOLL_CLOEXEC);
    return poller->fd < 0 ? FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create an epoll set") : KVF_OK;
}

static void forget(struct poller *poller, struct kvf_watch *watch)
{
    epoll_ctl(poller->fd, EPOLL_CTL_DEL, watch->fd, NULL);
    for (int i = 0; i < poller->ready_count; i++) {
        if (poller->ready[i].data.ptr == watch)
            poller->ready[i].data.ptr = NULL;
    }
}

kvf_status poller_watch(struct poller *poller, struct kvf_watch *watch, uint32_t events)
{
    if (events == watch->events)
        return KVF_OK;
    struct epoll_event event = {.events = events, .data.ptr = watch};
    if (!events)
        forget(poller, watch);
    else if (epoll_ctl(poller->fd, watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, watch->fd,
                       &event))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot watch descriptor %d", watch->fd);
    watch->events = events;
    return KVF_OK;
}

bool poller_dispatch(struct poller *poller)
{
    bool worked = false;
    poller->ready_count = epoll_wait(poller->fd, poller->ready, COUNT_OF(poller->ready), 0);
    for (int i = 0; i < poller->ready_count; i++) {
        struct kvf_watch *watch = poller->ready[i].data.ptr;
        if (watch)
            worked |= watch->handle(watch, poller->ready[i].events);
    }
    poller->ready_count = 0;
    return worked;
}

bool poll_until(struct pollfd *fds, size_t count, uint64_t deadline_ns)
{
    int ready;
    do {
        uint64_t now = clock_ns();
        struct timespec left = to_timespec(deadline_ns > now ? deadline_ns - now : 0);
        ready = ppoll(fds, count, deadline_ns == NEVER ? NULL : &left, NULL);
    } while (ready < 0 && errno == EINTR);
    return ready > 0;
}

kvf_status event_open(int *fd_out)
{
    *fd_out = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return *fd_out < 0 ? FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create an eventfd") : KVF_OK;
}

void event_raise(int fd)
{
    eventfd_write(fd, 1);
}

bool event_clear(int fd)
{
    eventfd_t count;
    return eventfd_read(fd, &count) == 0;
}

void close_fd(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}
