/* The listening sockets of one port. */
#ifndef KVF_EXCHANGE_SOCKETS_H
#define KVF_EXCHANGE_SOCKETS_H

#include "sys/listener.h"

struct sockets {
    struct service service;
    bool is_named; /* the user chose the addresses */
};

/* `addresses` is a comma-separated list; an empty one means the agent's interfaces and loopback.
 * Port 0 picks one. Close them even on failure. */
kvf_status sockets_open(struct sockets *sockets, kvf_agent *agent, const char *addresses, int port);
void sockets_close(struct sockets *sockets, kvf_agent *agent);

/* Whether an accepted connection comes from this network namespace. False if it cannot tell. */
bool socket_is_from_this_host(int fd);

#endif
