/* Two processes meet at one address. As in nixlbench, the one that can listen there is rank 0. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "bench/door.h"

#define MOST_ADDRESSES 8
#define NO_PASSWORD 0
#define RETRY_US 100000

static void host(struct door *door, struct group *group)
{
    const struct flags *flags = group->flags;
    fprintf(stderr, "kvferry: waiting for the target at %s, port %" PRIu64 "\n",
            flags->asio_address, flags->asio_port);
    if (!door_admit(door, group, (int)flags->peer_timeout * 1000))
        fail("no target came to %s, port %" PRIu64 ", within %" PRIu64 " s (--peer_timeout)",
             flags->asio_address, flags->asio_port, flags->peer_timeout);
    door_assign_ranks(door, group);
    door_close(door);
}

void group_meet_by_asio(struct group *group)
{
    const struct flags *flags = group->flags;
    union address addresses[MOST_ADDRESSES];
    size_t count =
        address_look_up("--asio_address", flags->asio_address, addresses, MOST_ADDRESSES);
    uint64_t deadline_ns = now_ns() + flags->peer_timeout * SECOND_NS;
    for (;; usleep(RETRY_US)) {
        for (size_t i = 0; i < count; i++) {
            struct door door;
            address_set_port(&addresses[i], htons((uint16_t)flags->asio_port));
            if (door_open(&door, &addresses[i], NO_PASSWORD)) {
                host(&door, group);
                return;
            }
            if (door_enter(&addresses[i], NO_PASSWORD, deadline_ns, group))
                return;
        }
        if (now_ns() >= deadline_ns)
            fail("no kvferry bench answered at %s, port %" PRIu64 ", within %" PRIu64
                 " s (--peer_timeout): %s",
                 flags->asio_address, flags->asio_port, flags->peer_timeout, strerror(errno));
    }
}
