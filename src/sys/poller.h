/* Descriptors with handlers, and counters that make a descriptor readable. */
#ifndef KVF_SYS_POLLER_H
#define KVF_SYS_POLLER_H

#include <kvferry/backend.h>

#include <poll.h>
#include <sys/epoll.h>

struct poller {
    int fd;
    int ready_count;
    struct epoll_event ready[32];
};

kvf_status poller_open(struct poller *poller);

/* As kvf_port_watch(). A handler may end any watch, even one whose turn has not come. */
kvf_status poller_watch(struct poller *poller, struct kvf_watch *watch, uint32_t events);

/* Runs the handlers of ready descriptors, without waiting. Returns whether any did work. */
bool poller_dispatch(struct poller *poller);

/* Sleeps until a deadline of clock_ns() at most. Returns whether a descriptor is ready. */
bool poll_until(struct pollfd *fds, size_t count, uint64_t deadline_ns);

kvf_status event_open(int *fd_out);
void event_raise(int fd);
bool event_clear(int fd); /* returns whether it was raised; takes a timerfd too */

/* Closes *fd unless it is -1, and sets it to -1. */
void close_fd(int *fd);

#endif
