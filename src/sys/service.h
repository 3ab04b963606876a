/* A TCP server on a thread of its own, for the metadata listener and the Prometheus port. It has
 * one port number on several addresses, which other threads may change. */
#ifndef KVF_SYS_SERVICE_H
#define KVF_SYS_SERVICE_H

#include "sys/interfaces.h"
#include "sys/listener.h"
#include "sys/poller.h"
#include "sys/thread.h"

/* The first member of the owner's struct for a client. */
struct service_client {
    struct kvf_watch watch;
    struct pending_conn pending;
    struct service *service;
    struct writer buffer; /* the request while it arrives, and then the response */
    size_t sent;
    bool is_responding;
};

/* The callbacks run on the service's thread. */
struct service_ops {
    const char *thread_name;
    size_t client_bytes, max_clients;
    uint64_t timeout_ns; /* from accepting a client until its first deadline */
    /* Takes the readiness of a client's socket, and ends with service_continue(). */
    bool (*serve)(struct kvf_watch *watch, uint32_t events);
    /* Called before each sleep. Returns when it is next due, or NEVER. */
    uint64_t (*tick)(struct service *service);
    void (*tune)(int listening_fd); /* optional */
};

struct service {
    struct service *next; /* for the agent's list */
    const struct service_ops *ops;
    pthread_mutex_t lock; /* for the listener's sockets and the port */
    struct listener listener;
    uint16_t port; /* zero until the first socket picks one */
    struct poller poller;
    int wake_fd;
    pthread_t thread;
    atomic_bool is_running;
};

/* Starts with no address and no thread. Call service_destroy() even after a failure. */
kvf_status service_init(struct service *service, const struct service_ops *ops, uint16_t port);
kvf_status service_start(struct service *service);
/* Ends the thread and frees the addresses. Clients stay until service_destroy(). */
void service_stop(struct service *service);
void service_destroy(struct service *service);

/* Any thread. Returns zero or an errno value. */
int service_add(struct service *service, union ip_address address);
/* Any thread. Listens on those interfaces and on loopback, and nowhere else. Returns zero, or an
 * errno value if some are missing. */
int service_confine(struct service *service, const struct interfaces *allowed);

/* As send() for the rest of the response. After its last byte the client may send a request. */
ssize_t service_send(struct service_client *client);
/* Waits for the client's socket again, or with `keep` false frees the client. Returns whether the
 * client still exists. */
bool service_continue(struct service_client *client, bool keep);

#endif
