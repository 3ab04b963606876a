/* The TCP port at which rank 0 accepts the processes that it did not start. */
#ifndef CLI_BENCH_LISTENER_H
#define CLI_BENCH_LISTENER_H

#include <netinet/in.h>

#include "bench/group.h"

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Refuses a host that has no address, as the value of `setting`. Returns how many it found. */
size_t address_look_up(const char *setting, const char *host, union address *found,
                       size_t capacity);

/* The port is in the network's byte order, and lies at the same place in both families. */
static inline void address_set_port(union address *address, in_port_t port)
{
    address->v4.sin_port = port;
}

struct listener {
    int fd;
    in_port_t port;
    uint64_t password;
    int clients[MAX_RANKS];
    size_t client_count;
};

/* False, with errno, when the address is taken or not this host's. */
bool listener_open(struct listener *listener, const union address *address, uint64_t password);

/* Accepts clients for about `timeout_ms`. Returns true as soon as they complete the group. */
bool listener_accept(struct listener *listener, const struct group *group, int timeout_ms);

/* Makes the caller rank 0, and assigns the other ranks in the order of arrival. */
void listener_assign_ranks(struct listener *listener, struct group *group);

/* Also disconnects the clients that have no rank. */
void listener_close(struct listener *listener);

/* Connects to rank 0's listener, and waits for a rank. False, with errno, when none came by the
 * deadline: EINPROGRESS if we were accepted, and the group is still incomplete. */
bool listener_join(const union address *address, uint64_t password, uint64_t deadline_ns,
                   struct group *group);

/* Makes both ends of one TCP connection. False where loopback is down. */
bool listener_make_loopback_pair(int fds[2]);

#endif
