#include "support/pair.h"

const struct setup *pair_setup;

void pair_refill(struct pair *pair)
{
    memset(pair->memory, OURS, POOL_BYTES);
    memset(pair->target.memory, THEIRS, POOL_BYTES);
}

struct target pair_add_target(struct pair *pair, const char *name)
{
    struct target target = pair->setup->small_route == KVF_ROUTE_SELF
                               ? target_self(pair->agent, "initiator")
                               : target_start(pair->setup, name);
    memset(target.memory, THEIRS, POOL_BYTES);
    expect_ok(target_register(&target, 0, POOL_BYTES));
    target_introduce(&target, pair->agent);
    return target;
}

int pair_open(void **state)
{
    static struct pair pair;
    pair = (struct pair){.setup = pair_setup,
                         .agent = setup_agent(pair_setup, "initiator", PATIENCE_MS),
                         .memory = pool_new()};
    memset(pair.memory, OURS, POOL_BYTES);
    register_block(pair.agent, pair.memory, POOL_BYTES);
    pair.target = pair_add_target(&pair, "target");
    *state = &pair;
    return 0;
}

int pair_close(void **state)
{
    struct pair *pair = *state;
    kvf_agent_destroy(pair->agent);
    pool_free(pair->memory);
    target_stop(&pair->target);
    return 0;
}

struct pair *pair_of_processes(void **state)
{
    struct pair *pair = *state;
    if (pair->target.agent)
        skip();
    return pair;
}

kvf_xfer *pair_xfer(struct pair *pair, kvf_op op, size_t offset, size_t length, size_t block)
{
    return make_split_xfer(pair->agent, op, block_at(pair->memory + offset, length),
                           pair->target.name, target_block(&pair->target, offset, length), block);
}

void expect_route(const struct pair *pair, kvf_xfer *xfer, size_t longest_block)
{
    struct kvf_xfer_info info = describe_xfer(xfer);
    kvf_route route =
        longest_block >= 16 * KIB ? pair->setup->large_route : pair->setup->small_route;
    assert_string_equal(kvf_route_name(info.route), kvf_route_name(route));
    assert_string_equal(info.backend, pair->setup->backend);
    expect_text(info.route_reason, pair->setup->reason);
}

kvf_status pair_move(struct pair *pair, kvf_op op, size_t offset, size_t length, size_t block)
{
    kvf_xfer *xfer = pair_xfer(pair, op, offset, length, block);
    kvf_status status = run_xfer(xfer);
    if (status == KVF_OK)
        expect_route(pair, xfer, block);
    assert_int_equal(kvf_xfer_destroy(xfer), KVF_OK);
    return status;
}

void pair_idle(struct pair *pair, int milliseconds)
{
    struct kvf_notification *none = NULL;
    assert_int_equal(kvf_notification_receive(pair->agent, milliseconds, &none), KVF_IN_PROGRESS);
}

void expect_message(struct pair *pair, const void *message, size_t length)
{
    struct message got = target_receive(&pair->target, pair->agent, PATIENCE_MS);
    expect_ok(got.status);
    assert_string_equal(got.sender, "initiator");
    assert_int_equal(got.length, length);
    assert_true(memcmp(got.data, message, length) == 0);
    free(got.data);
}

void expect_no_message(struct pair *pair)
{
    struct message got = target_receive(&pair->target, pair->agent, 100);
    free(got.data);
    assert_int_equal(got.status, KVF_IN_PROGRESS);
}
