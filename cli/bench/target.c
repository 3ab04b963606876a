/* The process whose memory is read or written. It only counts notifications. */
#include <inttypes.h>
#include <string.h>

#include "bench/side.h"
#include "fail.h"

static void introduce(const struct side *side)
{
    void *metadata;
    size_t length;
    require(kvf_metadata_export(side->agent, NULL, &metadata, &length), "export metadata");
    struct introduction introduction = {buffer_region(&side->buffer).address, length};
    channel_send(&side->channel, &introduction, sizeof introduction);
    channel_send(&side->channel, metadata, length);
    kvf_free(metadata);
}

/* If one never comes, the initiator gives up waiting for the end of the row. */
static void count_notifications(const struct side *side, const struct row *row)
{
    uint64_t expected = (row->warmup_posts + row->timed_posts) * side->flags->num_threads;
    for (uint64_t count = 0; count < expected; count++) {
        struct kvf_notification *notification;
        kvf_status status;
        do
            status = kvf_notification_receive(side->agent, 0, &notification);
        while (status == KVF_IN_PROGRESS);
        require(status, "receive a notification");

        if (notification->length != sizeof row->number ||
            memcmp(notification->message, &row->number, sizeof row->number) != 0)
            fail("the target got a notification that does not belong to row %" PRIu64, row->number);
        kvf_free(notification);
    }
}

void target_run(const struct flags *flags, struct channel to_initiator)
{
    struct side side = {
        .flags = flags,
        .channel = to_initiator,
        .is_source = flags->op == KVF_READ,
        .type = flags->target_type,
        .peer_type = flags->initiator_type,
    };
    /* The initiator opens first, so that a bad backend or option is reported once. */
    channel_meet(&side.channel, "start its agent");
    side_open(&side, "target");
    introduce(&side);

    for (struct row row = {0}; sweep_next(flags, &row);) {
        side_begin_row(&side, &row);
        count_notifications(&side, &row);
        side_end_row(&side, &row);
    }
    side_close(&side);
}
