/* A run against storage, which needs one process. */
#include <stdio.h>

#include "bench/batch.h"
#include "bench/report.h"

/* Moves each thread's blocks once, outside the timing. */
static void move_all(const struct side *side, kvf_op op)
{
    for (uint64_t thread = 0; thread < side->flags->num_threads; thread++) {
        struct batch batch = batch_create(side, thread);
        for (uint64_t turn = 0; turn < side->layouts[INITIATOR].turns_used; turn++) {
            kvf_xfer *xfer = batch_request(&batch, 0, turn, op);
            kvf_status status = kvf_xfer_post(xfer);
            require(status == KVF_IN_PROGRESS ? kvf_xfer_wait(xfer, -1) : status,
                    op == KVF_WRITE ? "fill the storage" : "read the storage back");
            batch_release(&batch, 0, turn, xfer);
        }
        batch_destroy(&batch);
    }
}

static struct measurement run_row(struct side *side)
{
    const struct flags *flags = side->flags;
    side_apply_pattern(side, FILL_SOURCE);
    if (flags->op == KVF_READ) {
        move_all(side, KVF_WRITE);
        side_apply_pattern(side, FILL_DESTINATION);
    }
    struct measurement measurement = measure_row(side);
    if (flags->check_consistency && flags->op == KVF_WRITE) {
        side_apply_pattern(side, FILL_DESTINATION);
        move_all(side, KVF_READ);
    }
    side_apply_pattern(side, VERIFY);
    return measurement;
}

void storage_run(struct flags *flags)
{
    struct side side;
    side_open(&side, flags, NULL);
    snprintf(side.peers[0], sizeof *side.peers, "%s", kvf_agent_name(side.agent));
    struct store store = store_open(flags, side.agent);
    side.store = &store;

    struct report report = {.flags = flags};
    report_begin(&report);
    for (struct row row = {0}; sweep_next(flags, &row);) {
        side_begin_row(&side, &row);
        struct measurement measurement = run_row(&side);
        report_row(&report, &row, &measurement, 1, (struct limit){0});
        side_end_row(&side);
    }
    report_end(&report);
    side_close(&side);
    store_close(&store);
}
