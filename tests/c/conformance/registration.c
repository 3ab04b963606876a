#include "conformance/suites.h"
#include "support/pair.h"

static kvf_status deregister_ours(struct pair *pair, size_t offset, size_t length)
{
    struct kvf_desc region = block_at(pair->memory + offset, length);
    return kvf_memory_deregister(pair->agent, KVF_MEM_DRAM, &region, 1);
}

static void a_block_may_span_adjacent_regions(void **state)
{
    struct pair *pair = *state;
    expect_ok(deregister_ours(pair, 0, POOL_BYTES));
    expect_ok(target_deregister(&pair->target, 0, POOL_BYTES));
    const size_t our_cuts[] = {0, 1, 700, LARGE + 5, MIB};
    const size_t their_cuts[] = {0, 300, 301, 3 * LARGE - 1, MIB};
    for (size_t i = 0; i + 1 < COUNT_OF(our_cuts); i++) {
        register_block(pair->agent, pair->memory + our_cuts[i], our_cuts[i + 1] - our_cuts[i]);
        expect_ok(target_register(&pair->target, their_cuts[i], their_cuts[i + 1] - their_cuts[i]));
    }
    target_introduce(&pair->target, pair->agent);

    for (int round = 0; round < 4; round++) {
        kvf_op op = round % 2 ? KVF_WRITE : KVF_READ;
        fill_random(op == KVF_READ ? pair->target.memory : pair->memory, MIB, (uint64_t)round);
        expect_ok(pair_move(pair, op, 0, MIB, round < 2 ? SMALL : MIB));
        assert_true(memcmp(pair->memory, pair->target.memory, MIB) == 0);
    }
}

static void a_nested_region_and_its_host_each_outlive_the_other(void **state)
{
    struct pair *pair = *state;
    expect_ok(target_register(&pair->target, LARGE, LARGE));
    target_introduce(&pair->target, pair->agent);
    expect_ok(pair_move(pair, KVF_READ, 0, 4 * LARGE, 4 * LARGE));
    assert_int_equal(count_bytes(pair->memory, MIB, THEIRS), 4 * LARGE);

    /* The initiator is not told, so its first frame names the key that is gone. */
    expect_ok(target_deregister(&pair->target, LARGE, LARGE));
    memset(pair->memory, 7, MIB);
    expect_ok(pair_move(pair, KVF_WRITE, LARGE, 8 * LARGE, SMALL));
    assert_int_equal(count_bytes(pair->target.memory, MIB, 7), 8 * LARGE);

    expect_ok(target_register(&pair->target, LARGE, LARGE));
    target_introduce(&pair->target, pair->agent);
    expect_ok(target_deregister(&pair->target, 0, POOL_BYTES));
    expect_ok(pair_move(pair, KVF_READ, LARGE, LARGE, LARGE));
}

static void each_repeat_needs_its_own_deregistration(void **state)
{
    struct pair *pair = *state;
    expect_ok(target_register(&pair->target, 0, POOL_BYTES));
    expect_ok(target_deregister(&pair->target, 0, POOL_BYTES));
    expect_ok(pair_move(pair, KVF_WRITE, 0, LARGE, LARGE));
    expect_ok(target_deregister(&pair->target, 0, POOL_BYTES));
    assert_int_equal(target_deregister(&pair->target, 0, POOL_BYTES), KVF_ERR_NOT_FOUND);
}

static void deregistered_memory_is_out_of_reach_until_registered_again(void **state)
{
    struct pair *pair = *state;
    for (int round = 0; round < 4; round++) {
        size_t block = round < 2 ? SMALL : LARGE;
        kvf_xfer *xfer = pair_xfer(pair, round % 2 ? KVF_WRITE : KVF_READ, 0, MIB, block);
        expect_ok(run_xfer(xfer));
        expect_ok(target_deregister(&pair->target, 0, POOL_BYTES));
        pair_refill(pair);
        assert_true(run_xfer(xfer) < 0);
        expect_text(kvf_last_error(), pair->target.name);
        assert_int_equal(count_bytes(pair->memory, MIB, OURS), MIB);
        assert_int_equal(count_bytes(pair->target.memory, MIB, THEIRS), MIB);

        expect_ok(target_register(&pair->target, 0, POOL_BYTES));
        target_introduce(&pair->target, pair->agent);
        expect_ok(run_xfer(xfer));
        expect_route(pair, xfer, block);
        assert_true(memcmp(pair->memory, pair->target.memory, MIB) == 0);
        expect_ok(kvf_xfer_destroy(xfer));
    }
}

static void deregistering_stops_a_running_write(void **state)
{
    struct pair *pair = *state;
    for (size_t block = SMALL; block <= LARGE; block *= LARGE / SMALL) {
        kvf_xfer *xfer = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, block);
        expect_ok(pair_move(pair, KVF_WRITE, 0, block, block));
        post_xfer(xfer);
        expect_ok(target_deregister(&pair->target, 0, POOL_BYTES));
        memset(pair->target.memory, 7, POOL_BYTES);
        assert_int_not_equal(kvf_xfer_wait(xfer, PATIENCE_MS), KVF_IN_PROGRESS);
        expect_ok(kvf_xfer_destroy(xfer));
        pair_idle(pair, 50);
        assert_int_equal(count_bytes(pair->target.memory, POOL_BYTES, 7), POOL_BYTES);
        expect_ok(target_register(&pair->target, 0, POOL_BYTES));
        target_introduce(&pair->target, pair->agent);
    }
}

static void deregistering_protects_local_memory_from_a_running_read(void **state)
{
    struct pair *pair = *state;
    for (size_t block = SMALL; block <= LARGE; block *= LARGE / SMALL) {
        kvf_xfer *xfer = pair_xfer(pair, KVF_READ, 0, POOL_BYTES, block);
        expect_ok(pair_move(pair, KVF_READ, 0, block, block));
        post_xfer(xfer);
        kvf_status status;
        while ((status = deregister_ours(pair, 0, POOL_BYTES)) == KVF_ERR_BUSY) {
        }
        expect_ok(status);
        memset(pair->memory, 7, POOL_BYTES);
        assert_int_not_equal(kvf_xfer_wait(xfer, PATIENCE_MS), KVF_IN_PROGRESS);
        expect_error(kvf_xfer_post(xfer), KVF_ERR_NOT_FOUND, "the local side");
        pair_idle(pair, 50);
        assert_int_equal(count_bytes(pair->memory, POOL_BYTES, 7), POOL_BYTES);
        expect_ok(kvf_xfer_destroy(xfer));
        register_block(pair->agent, pair->memory, POOL_BYTES);
    }
}

int test_registration(void)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(a_block_may_span_adjacent_regions),
        PAIR_TEST(a_nested_region_and_its_host_each_outlive_the_other),
        PAIR_TEST(each_repeat_needs_its_own_deregistration),
        PAIR_TEST(deregistered_memory_is_out_of_reach_until_registered_again),
        PAIR_TEST(deregistering_stops_a_running_write),
        PAIR_TEST(deregistering_protects_local_memory_from_a_running_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
