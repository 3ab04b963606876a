/* Two processes connect at one address. As in nixlbench, the one that can listen there is rank 0.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "bench/listener.h"

#define MAX_ADDRESSES 8
#define NO_PASSWORD 0
#define RETRY_US 100000

static void serve_as_rank_0(struct listener *listener, struct group *group)
{
    const struct flags *flags = group->flags;
    fprintf(stderr, "kvferry: waiting for the target at %s, port %" PRIu64 "\n",
            flags->asio_address, flags->asio_port);
    if (!listener_accept(listener, group, (int)flags->peer_timeout * 1000))
        fail("no target came to %s, port %" PRIu64 ", within %" PRIu64 " s (--peer_timeout)",
             flags->asio_address, flags->asio_port, flags->peer_timeout);
    listener_assign_ranks(listener, group);
    listener_close(listener);
}

void group_join_by_asio(struct group *group)
{
    const struct flags *flags = group->flags;
    union address addresses[MAX_ADDRESSES];
    size_t count = address_look_up("--asio_address", flags->asio_address, addresses, MAX_ADDRESSES);
    uint64_t deadline_ns = now_ns() + flags->peer_timeout * SECOND_NS;
    for (;; usleep(RETRY_US)) {
        for (size_t i = 0; i < count; i++) {
            struct listener listener;
            address_set_port(&addresses[i], htons((uint16_t)flags->asio_port));
            if (listener_open(&listener, &addresses[i], NO_PASSWORD)) {
                serve_as_rank_0(&listener, group);
                return;
            }
            if (listener_join(&addresses[i], NO_PASSWORD, deadline_ns, group))
                return;
        }
        if (now_ns() >= deadline_ns)
            fail("no kvferry bench answered at %s, port %" PRIu64 ", within %" PRIu64
                 " s (--peer_timeout): %s",
                 flags->asio_address, flags->asio_port, flags->peer_timeout, strerror(errno));
    }
}
