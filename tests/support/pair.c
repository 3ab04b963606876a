#include "support/pair.h"

const struct setup *pair_setup;

const struct pool *pair_pool(const struct pair *pair, enum end end)
{
    return end == HERE ? &pair->pool : &pair->target.pool;
}

struct kvf_desc pair_block(const struct pair *pair, enum end end, size_t offset, size_t length)
{
    return pool_block(pair_pool(pair, end), offset, length);
}

void pair_register(struct pair *pair, enum end end, size_t offset, size_t length)
{
    struct kvf_desc region = pair_block(pair, end, offset, length);
    expect_ok(end == HERE
                  ? kvf_memory_register(pair->agent, setup_type(pair->setup, end), &region, 1, NULL)
                  : target_register(&pair->target, offset, length));
}

kvf_status pair_deregister(struct pair *pair, enum end end, size_t offset, size_t length)
{
    struct kvf_desc region = pair_block(pair, end, offset, length);
    if (end == HERE)
        return kvf_memory_deregister(pair->agent, setup_type(pair->setup, end), &region, 1);
    /* The target waits until we have let go of its handles, even those that we could not map. */
    bool drive = (pair->setup->cuda_ipc || setup_has_allocation(pair->setup)) &&
                 (pair->setup->agent_flags & KVF_AGENT_NO_THREADS);
    return target_deregister(&pair->target, drive ? pair->agent : NULL, offset, length);
}

const unsigned char *pair_look(const struct pair *pair, enum end end, size_t offset, size_t length)
{
    if (end == HERE)
        pool_fetch(&pair->pool, offset, length);
    else
        target_fetch(&pair->target, offset, length);
    return pair_pool(pair, end)->view + offset;
}

size_t pair_count(const struct pair *pair, enum end end, size_t offset, size_t length, int value)
{
    return count_bytes(pair_look(pair, end, offset, length), length, value);
}

void expect_same_start(const struct pair *pair, size_t length)
{
    assert_true(
        memcmp(pair_look(pair, HERE, 0, length), pair_look(pair, THERE, 0, length), length) == 0);
}

void pair_store(const struct pair *pair, enum end end, size_t offset, size_t length)
{
    if (end == HERE)
        pool_store(&pair->pool, offset, length);
    else
        target_store(&pair->target, offset, length);
}

void pair_fill(const struct pair *pair, enum end end, size_t offset, size_t length, int value)
{
    memset(pair_pool(pair, end)->view + offset, value, length);
    pair_store(pair, end, offset, length);
}

void pair_fill_random(const struct pair *pair, enum end end, size_t length, uint64_t seed)
{
    fill_random(pair_pool(pair, end)->view, length, seed);
    pair_store(pair, end, 0, length);
}

void pair_refill(struct pair *pair)
{
    pair_fill(pair, HERE, 0, POOL_BYTES, OURS);
    pair_fill(pair, THERE, 0, POOL_BYTES, THEIRS);
}

struct target pair_add_target(struct pair *pair, const char *name)
{
    struct target target =
        pair->setup->small_route == KVF_ROUTE_SELF || setup_is_storage(pair->setup)
            ? target_self(pair->setup, pair->agent, "initiator")
            : target_start(pair->setup, name);
    memset(target.pool.view, THEIRS, POOL_BYTES);
    target_store(&target, 0, POOL_BYTES);
    expect_ok(target_register(&target, 0, POOL_BYTES));
    target_introduce(&target, pair->agent);
    return target;
}

int pair_open(void **state)
{
    static struct pair pair;
    pair = (struct pair){.setup = pair_setup, .pool = pool_open(pair_setup->memory[HERE], -1)};
    pair.agent = setup_agent(pair_setup, "initiator", TEST_TIMEOUT_MS);
    pair_fill(&pair, HERE, 0, POOL_BYTES, OURS);
    pair_register(&pair, HERE, 0, POOL_BYTES);
    pair.target = pair_add_target(&pair, "target");
    *state = &pair;
    return 0;
}

int pair_close(void **state)
{
    struct pair *pair = *state;
    kvf_agent_destroy(pair->agent);
    pool_close(&pair->pool);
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

struct pair *pair_that_writes_anywhere(void **state)
{
    struct pair *pair = *state;
    if (!pair_can(pair, KVF_WRITE))
        skip();
    return pair;
}

kvf_xfer *pair_xfer(struct pair *pair, kvf_op op, size_t offset, size_t length, size_t block)
{
    return make_typed_xfer(pair->agent, op, setup_type(pair->setup, HERE),
                           pair_block(pair, HERE, offset, length), pair->target.name,
                           setup_type(pair->setup, THERE), pair_block(pair, THERE, offset, length),
                           block);
}

void expect_route(const struct pair *pair, kvf_xfer *xfer, size_t longest_block)
{
    setup_expect_route(pair->setup, xfer, longest_block);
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
    struct message got = target_receive(&pair->target, pair->agent, TEST_TIMEOUT_MS);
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
