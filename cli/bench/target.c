/* A process whose memory is read or written only counts notifications. */
#include <inttypes.h>

#include "bench/measure.h"

/* If a notification never comes, rank 0 times out waiting for the end of the row. */
static void count_notifications(const struct side *side, uint64_t posts)
{
    const struct flags *flags = side->flags;
    const struct row *row = side->row;
    uint64_t expected = posts * flags->num_threads * peer_count(flags, TARGET);
    for (uint64_t count = 0; count < expected; count++) {
        struct kvf_notification *notification;
        kvf_status status;
        do
            status = kvf_notification_receive(side->agent, flags->blocking ? -1 : 0, &notification);
        while (status == KVF_IN_PROGRESS);
        require(status, "receive a notification");

        if (notification->length != sizeof row->number ||
            memcmp(notification->message, &row->number, sizeof row->number) != 0)
            fail("the target got a notification that does not belong to row %" PRIu64, row->number);
        kvf_free(notification);
    }
}

struct measurement serve_row(const struct side *side)
{
    count_notifications(side, side->row->warmup_posts);
    group_barrier(side->group, "warm up");
    uint64_t start_ns = cpu_time_ns();
    count_notifications(side, side->row->timed_posts);
    return (struct measurement){.cpu_ns = cpu_time_ns() - start_ns};
}
