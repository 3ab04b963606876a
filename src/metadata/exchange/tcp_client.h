/* A client's TCP connection. Its calls block, but only while the server makes progress. */
#ifndef KVF_EXCHANGE_TCP_CLIENT_H
#define KVF_EXCHANGE_TCP_CLIENT_H

#include "base/codec.h"
#include "base/util.h"
#include "sys/clock.h"

#include <netdb.h>

#define HOST_BYTES 256
#define IO_TIMEOUT_NS (5 * SECOND)

struct host_port {
    char host[HOST_BYTES]; /* without brackets */
    int port;
};

struct tcp_client {
    struct host_port address;
    char title[HOST_BYTES + 40]; /* "the listener at [::1]:8888" */
    int fd;
    int cancel_fd; /* once readable, calls give KVF_ERR_CANCELED; may be -1 */
    uint64_t timeout_ns, deadline;
    bool refused; /* the last attempt to connect found nobody listening */
};

/* Progress extends a deadline, so a large message may take long, but not at under 100 kB/s. */
static inline uint64_t extend_deadline(uint64_t deadline, size_t bytes, uint64_t timeout_ns)
{
    return min_u64(deadline + bytes * 10 * MICROSECOND, clock_ns() + timeout_ns);
}

/* The host need not be terminated. */
kvf_status host_port_set(struct host_port *address, const char *host, size_t length, int port);

/* The caller frees the list with freeaddrinfo(). */
kvf_status host_port_resolve(const struct host_port *address, struct addrinfo **list_out);

void tcp_client_init(struct tcp_client *tcp, const char *kind, const struct host_port *address,
                     int cancel_fd, uint64_t timeout_ns);
kvf_status tcp_client_connect(struct tcp_client *tcp);
void tcp_client_close(struct tcp_client *tcp);

/* Restarts the timeout. */
void tcp_client_restart_clock(struct tcp_client *tcp);

/* Sending and receiving close the connection when they fail. */
kvf_status tcp_client_send(struct tcp_client *tcp, const void *data, size_t length);
kvf_status tcp_client_receive(struct tcp_client *tcp, void *data, size_t length);
kvf_status tcp_client_append(struct tcp_client *tcp, uint64_t length, struct writer *writer);

#endif
