/* The listening sockets of one port. */
#ifndef KVF_EXCHANGE_SOCKETS_H
#define KVF_EXCHANGE_SOCKETS_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

#define MOST_SOCKETS 8

struct sockets {
    int fds[MOST_SOCKETS];
    size_t count;
    int port;
    bool is_named; /* the user chose the addresses */
};

/* `addresses` is a comma-separated list; an empty one means every interface. Port 0 picks one.
 * On failure there is nothing to close. */
kvf_status sockets_open(struct sockets *sockets, const char *addresses, int port);
void sockets_close(struct sockets *sockets);

/* Whether an accepted connection comes from this network namespace. False if it cannot tell. */
bool socket_is_from_this_host(int fd);

#endif
