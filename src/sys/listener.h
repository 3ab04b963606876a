/* Listening sockets, by themselves and on a worker's port. */
#ifndef KVF_SYS_LISTENER_H
#define KVF_SYS_LISTENER_H

#include "sys/interfaces.h"

#include <kvferry/backend.h>

#include <errno.h>
#include <pthread.h>
#include <sys/socket.h>

enum {
    LISTEN_REUSE_PORT = 1, /* even while an earlier process's connections linger on it */
    LISTEN_IPV6_ONLY = 2,
    LISTEN_BOTH_FAMILIES = 4,
};

/* A non-blocking descriptor, or -1 with errno. The address gets what the kernel chose. */
int listening_open(struct sockaddr *address, socklen_t length, unsigned flags);
/* Frees the address at once, even while a child is starting. Leaves -1 behind, and ignores it. */
void listening_close(int *fd);

/* One port number on several addresses, which another thread may change. */
struct service {
    struct service *next; /* for its owner */
    pthread_mutex_t lock;
    int fd;               /* readable when a client waits */
    uint16_t port;        /* zero until the first socket picks one */
    void (*tune)(int fd); /* or NULL */
    size_t count;
    struct service_socket {
        union ip_address address;
        unsigned device;
        int fd;
    } sockets[MOST_ADDRESSES + 2];
};

/* It listens nowhere yet. Destroy it even on failure. */
kvf_status service_init(struct service *service, uint16_t port, void (*tune)(int fd));
void service_destroy(struct service *service);
/* These two return zero or an errno value. */
int service_add(struct service *service, union ip_address address);
/* Listens on those interfaces and on loopback, and nowhere else. On failure it may lack some. */
int service_confine(struct service *service, const struct interfaces *allowed);
/* As accept4(), with neither side blocking. */
int service_accept(struct service *service);

/* Whether listening failed because this machine lacks the address, or its whole family. */
static inline bool is_unavailable(int error)
{
    return error == EAFNOSUPPORT || error == EADDRNOTAVAIL;
}

struct listener {
    struct kvf_watch watch;
    kvf_port *port;
    void (*accepted)(void *owner, int fd); /* takes over a non-blocking descriptor */
    void *owner;
    unsigned flags;
    bool warned;
};

/* Set port, accepted, owner and flags first. The address is updated with what the kernel chose.
 * On failure there is nothing to close. KVF_ERR_BUSY: the address is taken. */
kvf_status listener_open(struct listener *listener, struct sockaddr *address, socklen_t length);
void listener_close(struct listener *listener);

/* Call it on each tick: a listener that ran out of descriptors pauses until then. */
void listener_resume(struct listener *listener);

/* How many connections that have yet to say who they are a port keeps: an eighth of the limit on
 * open files, from 16 to 1024. */
size_t most_strangers(void);

/* Ends the watch and closes its descriptor, if it has one. */
void watch_close(kvf_port *port, struct kvf_watch *watch);

#endif
