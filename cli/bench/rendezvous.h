/* The message that tells other hosts how to reach rank 0's listener, when no flag names it. */
#ifndef CLI_BENCH_RENDEZVOUS_H
#define CLI_BENCH_RENDEZVOUS_H

#include "bench/listener.h"

#define MAX_RENDEZVOUS_ADDRESSES 16

struct rendezvous {
    uint64_t password;
    uint64_t count;
    union address addresses[MAX_RENDEZVOUS_ADDRESSES]; /* best first */
};

/* Opens a listener on a free port of KVFERRY_LISTEN_ADDRESS, else of every interface. */
struct rendezvous rendezvous_listen(const struct flags *flags, struct listener *listener);

/* As listener_join(), by the first address that works. */
bool rendezvous_join(const struct rendezvous *rendezvous, uint64_t deadline_ns,
                     struct group *group);

#endif
