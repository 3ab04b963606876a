/* A client's TCP connection. Its calls block, but only while the other side keeps pace. */
#ifndef KVF_EXCHANGE_WIRE_H
#define KVF_EXCHANGE_WIRE_H

#include "base/codec.h"
#include "base/util.h"
#include "sys/clock.h"

#include <netdb.h>

#define HOST_BYTES 256
#define PATIENCE_NS (5 * SECOND)

struct endpoint {
    char host[HOST_BYTES]; /* without brackets */
    int port;
};

struct wire {
    struct endpoint endpoint;
    char title[HOST_BYTES + 40]; /* "the listener at [::1]:8888" */
    int fd;
    int cancel_fd; /* once readable, calls give KVF_ERR_CANCELED; may be -1 */
    uint64_t patience_ns, deadline;
    bool refused; /* the last attempt to connect found nobody listening */
};

/* Bytes buy time, so that a large message may take long but a trickle of under 100 kB/s may not. */
static inline uint64_t extend_deadline(uint64_t deadline, size_t bytes, uint64_t patience_ns)
{
    return min_u64(deadline + bytes * 10 * MICROSECOND, clock_ns() + patience_ns);
}

/* The host need not be terminated. */
kvf_status endpoint_set(struct endpoint *endpoint, const char *host, size_t length, int port);

/* The caller frees the list with freeaddrinfo(). */
kvf_status endpoint_resolve(const struct endpoint *endpoint, struct addrinfo **list_out);

void wire_init(struct wire *wire, const char *kind, const struct endpoint *endpoint, int cancel_fd,
               uint64_t patience_ns);
kvf_status wire_connect(struct wire *wire);
void wire_close(struct wire *wire);

/* Gives the other side its full time again. */
void wire_restart_clock(struct wire *wire);

/* These close the connection when they fail. */
kvf_status wire_send(struct wire *wire, const void *data, size_t length);
kvf_status wire_receive(struct wire *wire, void *data, size_t length);
kvf_status wire_append(struct wire *wire, uint64_t length, struct writer *writer);

#endif
