/* The TCP port at which rank 0 gathers processes that it did not start. */
#ifndef CLI_BENCH_DOOR_H
#define CLI_BENCH_DOOR_H

#include <netinet/in.h>

#include "bench/group.h"

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Refuses a host that has no address, as the value of `setting`. Returns how many it found. */
size_t address_look_up(const char *setting, const char *host, union address *found, size_t most);

/* The port is in the network's byte order, and lies at the same place in both families. */
static inline void address_set_port(union address *address, in_port_t port)
{
    address->v4.sin_port = port;
}

struct door {
    int listener;
    in_port_t port;
    uint64_t password;
    int guests[MAX_RANKS];
    size_t guest_count;
};

/* False, with errno, when the address is taken or not this host's. */
bool door_open(struct door *door, const union address *address, uint64_t password);

/* Lets guests in for about that long. True as soon as they complete the group. */
bool door_admit(struct door *door, const struct group *group, int timeout_ms);

/* Makes the caller rank 0, and hands out the other ranks in the order of arrival. */
void door_assign_ranks(struct door *door, struct group *group);

/* Guests without a rank are turned away. */
void door_close(struct door *door);

/* Waits at another's door for a rank. False, with errno, when none came by the deadline:
 * EINPROGRESS if we were let in, and the group is still incomplete. */
bool door_enter(const union address *address, uint64_t password, uint64_t deadline_ns,
                struct group *group);

/* Two ends of one connection. False where loopback is down. */
bool door_make_loopback_pair(int fds[2]);

#endif
