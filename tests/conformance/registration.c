#include "conformance/suites.h"
#include "support/pair.h"

static void a_block_may_span_adjacent_regions(void **state)
{
    struct pair *pair = *state;
    expect_ok(pair_deregister(pair, HERE, 0, POOL_BYTES));
    expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
    const size_t our_cuts[] = {0, 1, 700, LARGE + 5, MIB};
    const size_t their_cuts[] = {0, 300, 301, 3 * LARGE - 1, MIB};
    for (size_t i = 0; i + 1 < COUNT_OF(our_cuts); i++) {
        pair_register(pair, HERE, our_cuts[i], our_cuts[i + 1] - our_cuts[i]);
        pair_register(pair, THERE, their_cuts[i], their_cuts[i + 1] - their_cuts[i]);
    }
    target_introduce(&pair->target, pair->agent);

    for (int round = 0; round < 4; round++) {
        kvf_op op = round % 2 ? KVF_WRITE : KVF_READ;
        pair_fill_random(pair, source_of(op), MIB, (uint64_t)round);
        expect_ok(pair_move(pair, op, 0, MIB, round < 2 ? SMALL : MIB));
        expect_same_start(pair, MIB);
    }
}

/* CUDA IPC and packing go by key alone, so they leave such a request to frames. */
static void move_with_stale_key(struct pair *pair, kvf_op op, size_t offset, size_t length,
                                size_t block)
{
    kvf_xfer *xfer = pair_xfer(pair, op, offset, length, block);
    expect_ok(run_xfer(xfer));
    if (setup_maps_target(pair->setup) && pair->setup->cuda_ipc) {
        struct kvf_xfer_info info = describe_xfer(xfer);
        assert_int_equal(info.route, pair->setup->small_route);
        expect_text(info.route_reason, "no CUDA IPC: the peer");
    } else if (pair->setup->gpudirect) {
        expect_text(describe_xfer(xfer).route_reason, "staged: an rkey may be stale");
    } else {
        expect_route(pair, xfer, block);
    }
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_nested_region_and_its_host_each_outlive_the_other(void **state)
{
    struct pair *pair = pair_that_writes_anywhere(state);
    pair_register(pair, THERE, LARGE, LARGE);
    target_introduce(&pair->target, pair->agent);
    expect_ok(pair_move(pair, KVF_READ, 0, 4 * LARGE, 4 * LARGE));
    assert_int_equal(pair_count(pair, HERE, 0, MIB, THEIRS), 4 * LARGE);

    /* The initiator is not told, so its first frame names the key that is gone. */
    expect_ok(pair_deregister(pair, THERE, LARGE, LARGE));
    pair_fill(pair, HERE, 0, MIB, 7);
    move_with_stale_key(pair, KVF_WRITE, LARGE, 8 * LARGE, SMALL);
    assert_int_equal(pair_count(pair, THERE, 0, MIB, 7), 8 * LARGE);

    pair_register(pair, THERE, LARGE, LARGE);
    target_introduce(&pair->target, pair->agent);
    expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
    expect_ok(pair_move(pair, KVF_READ, LARGE, LARGE, LARGE));
}

static void each_repeat_needs_its_own_deregistration(void **state)
{
    struct pair *pair = *state;
    pair_register(pair, THERE, 0, POOL_BYTES);
    expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
    expect_ok(pair_move(pair, KVF_WRITE, 0, LARGE, LARGE));
    expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
    assert_int_equal(pair_deregister(pair, THERE, 0, POOL_BYTES), KVF_ERR_NOT_FOUND);
}

static void deregistered_memory_is_out_of_reach_until_registered_again(void **state)
{
    struct pair *pair = *state;
    for (int round = 0; round < 4; round++) {
        size_t block = round < 2 ? SMALL : LARGE;
        kvf_xfer *xfer = pair_xfer(pair, round % 2 ? KVF_WRITE : KVF_READ, 0, MIB, block);
        expect_ok(run_xfer(xfer));
        expect_route(pair, xfer, block);
        expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
        pair_refill(pair);
        assert_true(run_xfer(xfer) < 0);
        expect_text(kvf_last_error(), pair->target.name);
        assert_int_equal(pair_count(pair, HERE, 0, MIB, OURS), MIB);
        assert_int_equal(pair_count(pair, THERE, 0, MIB, THEIRS), MIB);

        pair_register(pair, THERE, 0, POOL_BYTES);
        target_introduce(&pair->target, pair->agent);
        expect_error(run_xfer(xfer), KVF_ERR_NOT_FOUND, "prepare again");
        assert_int_equal(pair_count(pair, HERE, 0, MIB, OURS), MIB);
        assert_int_equal(pair_count(pair, THERE, 0, MIB, THEIRS), MIB);
        expect_ok(kvf_xfer_destroy(xfer));

        xfer = pair_xfer(pair, round % 2 ? KVF_WRITE : KVF_READ, 0, MIB, block);
        expect_ok(run_xfer(xfer));
        expect_route(pair, xfer, block);
        expect_same_start(pair, MIB);
        expect_ok(kvf_xfer_destroy(xfer));
    }
}

static kvf_list *prepare_start(const struct pair *pair, enum end end)
{
    kvf_list *list = NULL;
    struct kvf_desc block = pair_block(pair, end, 0, LARGE);
    expect_ok(kvf_list_prepare(pair->agent, end == HERE ? NULL : pair->target.name,
                               setup_type(pair->setup, end), &block, 1, &list));
    return list;
}

static void a_list_and_its_request_last_as_long_as_their_registration(void **state)
{
    struct pair *pair = *state;
    const int64_t first = 0;
    for (enum end end = HERE; end <= THERE; end++) {
        kvf_list *local = prepare_start(pair, HERE);
        kvf_list *remote = prepare_start(pair, THERE);
        pair_register(pair, end, 0, POOL_BYTES);
        expect_ok(pair_deregister(pair, end, 0, POOL_BYTES));
        target_introduce(&pair->target, pair->agent);
        kvf_xfer *xfer = NULL;
        expect_ok(kvf_xfer_pick(KVF_READ, local, &first, remote, &first, 1, NULL, &xfer));
        expect_ok(run_xfer(xfer));

        expect_ok(pair_deregister(pair, end, 0, POOL_BYTES));
        pair_register(pair, end, 0, POOL_BYTES);
        target_introduce(&pair->target, pair->agent);
        pair_fill(pair, HERE, 0, LARGE, 7);
        expect_error(run_xfer(xfer), KVF_ERR_NOT_FOUND, "prepare again");
        assert_int_equal(pair_count(pair, HERE, 0, LARGE, 7), LARGE);
        expect_ok(kvf_xfer_destroy(xfer));
        expect_error(kvf_xfer_pick(KVF_READ, local, &first, remote, &first, 1, NULL, &xfer),
                     KVF_ERR_NOT_FOUND, "prepare again");
        kvf_list_destroy(local);
        kvf_list_destroy(remote);
    }
}

static void deregistering_stops_a_running_write(void **state)
{
    struct pair *pair = *state;
    for (size_t block = SMALL; block <= LARGE; block *= LARGE / SMALL) {
        kvf_xfer *xfer = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, block);
        expect_ok(pair_move(pair, KVF_WRITE, 0, block, block));
        post_xfer(xfer);
        expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
        pair_fill(pair, THERE, 0, POOL_BYTES, 7);
        assert_int_not_equal(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS), KVF_IN_PROGRESS);
        expect_ok(kvf_xfer_destroy(xfer));
        pair_idle(pair, 50);
        assert_int_equal(pair_count(pair, THERE, 0, POOL_BYTES, 7), POOL_BYTES);
        pair_register(pair, THERE, 0, POOL_BYTES);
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
        while ((status = pair_deregister(pair, HERE, 0, POOL_BYTES)) == KVF_ERR_BUSY) {
        }
        expect_ok(status);
        pair_fill(pair, HERE, 0, POOL_BYTES, 7);
        assert_int_not_equal(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS), KVF_IN_PROGRESS);
        expect_error(kvf_xfer_post(xfer), KVF_ERR_NOT_FOUND, "the local side");
        pair_idle(pair, 50);
        assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, 7), POOL_BYTES);
        expect_ok(kvf_xfer_destroy(xfer));
        pair_register(pair, HERE, 0, POOL_BYTES);
    }
}

int test_registration(void)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(a_block_may_span_adjacent_regions),
        PAIR_TEST(a_nested_region_and_its_host_each_outlive_the_other),
        PAIR_TEST(each_repeat_needs_its_own_deregistration),
        PAIR_TEST(deregistered_memory_is_out_of_reach_until_registered_again),
        PAIR_TEST(a_list_and_its_request_last_as_long_as_their_registration),
        PAIR_TEST(deregistering_stops_a_running_write),
        PAIR_TEST(deregistering_protects_local_memory_from_a_running_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
