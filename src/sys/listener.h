/* The one accept loop: a set of listening sockets, and the accepted connections that the owner may
 * still evict. The owner supplies the event loop and the locking. It watches `watch`, calls
 * listener_accept() when that is readable, and calls listener_tick() until nothing is due. */
#ifndef KVF_SYS_LISTENER_H
#define KVF_SYS_LISTENER_H

#include "base/list.h"
#include "sys/address.h"

#include <errno.h>

enum {
    LISTEN_REUSE_PORT = 1, /* even while an earlier process's connections linger on it */
    LISTEN_IPV6_ONLY = 2,
    LISTEN_BOTH_FAMILIES = 4,
};

/* Embedded in a connection. list_remove() of the node exempts the connection from eviction. */
struct pending_conn {
    struct list node;
    uint64_t deadline_ns;
};

struct listener {
    struct kvf_watch watch; /* an epoll set of the sockets; the handler is the owner's */
    void (*evict)(struct pending_conn *conn); /* frees the connection, which is in no list */
    struct list pending;                      /* evicted from the front */
    uint64_t resume_ns;                       /* NEVER unless accepting is suspended */
    unsigned failures;                        /* since the last accept that succeeded */
    size_t count;
    struct listening_socket {
        union ip_address address; /* of an IP socket, with the port that it got */
        int fd;
    } sockets[MAX_ADDRESSES + 2];
};

/* Starts with no socket. Call listener_close() even after a failure, once the watch has ended. */
kvf_status listener_open(struct listener *listener, bool (*handle)(struct kvf_watch *, uint32_t),
                         void (*evict)(struct pending_conn *));
void listener_close(struct listener *listener);

/* Appends a socket. Returns zero or an errno value. */
int listener_add(struct listener *listener, const void *address, socklen_t length, unsigned flags);
void listener_remove(struct listener *listener, size_t index);

/* Returns a non-blocking descriptor, or -1. A shortage of descriptors or memory is logged once and
 * suspends accepting, with backoff; clients wait in the kernel's backlog meanwhile. */
int listener_accept(struct listener *listener);

/* Queues a connection for eviction at its deadline. If `limit` are queued already, the first is
 * evicted now, so that silent clients cannot keep a new one out. */
void listener_hold(struct listener *listener, struct pending_conn *conn, size_t limit);
void listener_evict_first(struct listener *listener);

/* Evicts expired connections and resumes accepting. Returns when it is next due, or NEVER. */
uint64_t listener_tick(struct listener *listener, uint64_t now_ns);

/* How many unauthenticated connections a transport keeps on each port: an eighth of the limit on
 * open files, from 16 to 1024. */
size_t max_pending_conns(void);

/* Whether listening failed because this machine lacks the address, or its whole family. */
static inline bool errno_is_unavailable(int error)
{
    return error == EAFNOSUPPORT || error == EADDRNOTAVAIL;
}

static inline bool errno_is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM;
}

#endif
