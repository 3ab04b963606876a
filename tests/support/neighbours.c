#include "support/neighbours.h"

static void refill(struct neighbours *both)
{
    memset(both->ours, OURS, NEIGHBOUR_BYTES);
    memset(both->theirs, THEIRS, NEIGHBOUR_BYTES);
}

struct neighbours neighbours_open(kvf_agent *initiator, kvf_agent *target)
{
    struct neighbours both = {initiator, target, malloc(NEIGHBOUR_BYTES), malloc(NEIGHBOUR_BYTES)};
    require(both.ours && both.theirs);
    refill(&both);
    register_block(initiator, both.ours, NEIGHBOUR_BYTES);
    register_block(target, both.theirs, NEIGHBOUR_BYTES);
    introduce(target, initiator);
    return both;
}

struct neighbours neighbours_join(const struct neighbours *both, kvf_agent *initiator)
{
    register_block(initiator, both->ours, NEIGHBOUR_BYTES);
    introduce(both->target, initiator);
    return (struct neighbours){initiator, both->target, both->ours, both->theirs};
}

void neighbours_close(struct neighbours *both)
{
    kvf_agent_destroy(both->initiator);
    kvf_agent_destroy(both->target);
    free(both->ours);
    free(both->theirs);
}

static struct kvf_xfer_info move(struct neighbours *both, kvf_op op, const char *backends)
{
    struct kvf_desc local = block_at(both->ours, NEIGHBOUR_BYTES);
    struct kvf_desc remote = block_at(both->theirs, NEIGHBOUR_BYTES);
    struct kvf_xfer_opts opts = {.size = sizeof opts, .backends = backends};
    kvf_xfer *xfer = NULL;
    fill_random(op == KVF_READ ? both->theirs : both->ours, NEIGHBOUR_BYTES, op);
    expect_ok(kvf_xfer_create(both->initiator, op, KVF_MEM_DRAM, &local,
                              kvf_agent_name(both->target), KVF_MEM_DRAM, &remote, 1, &opts,
                              &xfer));
    expect_ok(run_xfer(xfer));
    assert_true(memcmp(both->ours, both->theirs, NEIGHBOUR_BYTES) == 0);
    struct kvf_xfer_info info = describe_xfer(xfer);
    expect_ok(kvf_xfer_destroy(xfer));
    return info;
}

struct kvf_xfer_info neighbours_move(struct neighbours *both, const char *backends)
{
    move(both, KVF_WRITE, backends);
    struct kvf_xfer_info info = move(both, KVF_READ, backends);
    refill(both);
    return info;
}

void expect_nothing_moved(const struct neighbours *both)
{
    assert_int_equal(count_bytes(both->ours, NEIGHBOUR_BYTES, OURS), NEIGHBOUR_BYTES);
    assert_int_equal(count_bytes(both->theirs, NEIGHBOUR_BYTES, THEIRS), NEIGHBOUR_BYTES);
}
