/* A run against storage, which needs one process. */
#include "bench/batch.h"
#include "bench/measure.h"
#include "bench/report.h"
#include "fail.h"

/* Moves each thread's blocks once, outside the timing. */
static void move_all(const struct side *side, const struct row *row, kvf_op op)
{
    for (uint64_t thread = 0; thread < side->flags->num_threads; thread++) {
        struct batch batch = batch_create(side, row, 0, thread);
        kvf_xfer *xfer = batch_request(&batch, op);
        kvf_status status = kvf_xfer_post(xfer);
        require(status == KVF_IN_PROGRESS ? kvf_xfer_wait(xfer, -1) : status,
                op == KVF_WRITE ? "fill the storage" : "read the storage back");
        require(kvf_xfer_destroy(xfer), "release a request");
        batch_destroy(&batch);
    }
}

static struct measurement run_row(struct side *side, const struct row *row)
{
    const struct flags *flags = side->flags;
    bool checks = flags->check_consistency;
    if (checks)
        buffer_fill(&side->buffer, row, true);
    if (flags->op == KVF_READ) {
        move_all(side, row, KVF_WRITE);
        if (checks)
            buffer_fill(&side->buffer, row, false);
    }
    struct measurement measurement = measure_row(side, row, 0);
    if (checks && flags->op == KVF_WRITE) {
        buffer_fill(&side->buffer, row, false);
        move_all(side, row, KVF_READ);
    }
    if (checks)
        buffer_verify(&side->buffer, row);
    return measurement;
}

void storage_run(const struct flags *flags)
{
    struct side side = {.flags = flags,
                        .channel.peer = "initiator",
                        .type = flags->initiator_type,
                        .peer_type = flags->target_type};
    side_open(&side, side.channel.peer);
    struct store store = store_open(flags, side.agent);
    side.store = &store;

    report_heading(flags);
    for (struct row row = {0}; sweep_next(flags, &row);) {
        struct measurement measurement = run_row(&side, &row);
        report_row(flags, &row, &measurement);
    }
    side_close(&side);
    store_close(&store);
}
