/* Descriptors with handlers, and counters that make a descriptor readable. */
#ifndef KVF_SYS_POLLER_H
#define KVF_SYS_POLLER_H

#include <kvferry/backend.h>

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

kvf_status event_open(int *fd_out);
void event_raise(int fd);
bool event_clear(int fd); /* returns whether it was raised; takes a timerfd too */

/* Leaves -1 behind, and ignores it. */
void close_fd(int *fd);

#endif
