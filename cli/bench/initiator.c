/* The process that posts the requests and prints the table. */
#include <stdlib.h>

#include "bench/measure.h"
#include "bench/report.h"
#include "bench/side.h"
#include "fail.h"

/* Returns the address of the target's buffer. */
static uint64_t add_target(const struct side *side)
{
    struct introduction introduction;
    channel_receive(&side->channel, &introduction, sizeof introduction, "start its agent");
    size_t length = introduction.metadata_length;
    void *metadata = allocate(length, 1);
    channel_receive(&side->channel, metadata, length, "send its metadata");
    require(kvf_peer_add(side->agent, metadata, length, NULL), "add the target");
    free(metadata);
    return introduction.buffer_address;
}

void initiator_run(const struct flags *flags, struct channel to_target)
{
    struct side side = {
        .flags = flags,
        .channel = to_target,
        .is_source = flags->op == KVF_WRITE,
        .type = flags->initiator_type,
        .peer_type = flags->target_type,
    };
    side_open(&side, "initiator");
    channel_meet(&side.channel, "start");
    uint64_t target_address = add_target(&side);

    report_heading(flags);
    for (struct row row = {0}; sweep_next(flags, &row);) {
        side_begin_row(&side, &row);
        struct measurement measurement = measure_row(&side, &row, target_address);
        side_end_row(&side, &row);
        report_row(flags, &row, &measurement);
    }
    side_close(&side);
}
