/* Two agents of one process, and their pools. Define POOL first, as the bytes of each. */
#ifndef KVF_TESTS_TWO_AGENTS_H
#define KVF_TESTS_TWO_AGENTS_H

#include "support/testing.h"

static uint8_t ours[POOL], theirs[POOL];
static kvf_agent *initiator, *target;

static inline void open_agents(const struct kvf_param *initiators, const struct kvf_param *targets)
{
    initiator = make_agent("initiator", NULL, "SPRAY", initiators);
    target = make_agent("target", NULL, "SPRAY", targets);
    register_block(initiator, ours, POOL);
    register_block(target, theirs, POOL);
    introduce(target, initiator);
}

static inline int close_agents(void **state)
{
    (void)state;
    kvf_agent_destroy(initiator);
    kvf_agent_destroy(target);
    initiator = target = NULL;
    return 0;
}

static inline kvf_xfer *whole_pool(kvf_op op)
{
    return make_xfer(initiator, op, block_at(ours, POOL), "target", block_at(theirs, POOL));
}

static inline void expect_moves(const char *route_reason)
{
    static uint64_t seed;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        fill_random(op == KVF_WRITE ? ours : theirs, POOL, ++seed);
        kvf_xfer *xfer = whole_pool(op);
        expect_ok(run_xfer(xfer));
        assert_true(memcmp(ours, theirs, POOL) == 0);
        expect_text(describe_xfer(xfer).route_reason, route_reason);
        expect_ok(kvf_xfer_destroy(xfer));
    }
}

static inline void expect_failure(kvf_status status, const char *text)
{
    kvf_xfer *xfer = whole_pool(KVF_READ);
    expect_error(run_xfer(xfer), status, text);
    expect_ok(kvf_xfer_destroy(xfer));
}

#endif
