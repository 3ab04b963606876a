/* How to reach a door from another host, when nobody has named an address. */
#ifndef CLI_BENCH_INVITATION_H
#define CLI_BENCH_INVITATION_H

#include "bench/door.h"

#define MOST_INVITED_ADDRESSES 16

struct invitation {
    uint64_t password;
    uint64_t count;
    union address addresses[MOST_INVITED_ADDRESSES]; /* best first */
};

/* Opens a door on a free port of KVFERRY_LISTEN_ADDRESS, else of every interface. */
struct invitation invitation_open_door(const struct flags *flags, struct door *door);

/* As door_enter(), by whichever address works. */
bool invitation_follow(const struct invitation *invitation, uint64_t deadline_ns,
                       struct group *group);

#endif
