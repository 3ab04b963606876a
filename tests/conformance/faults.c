/* A frozen target keeps a request of small blocks unfinished. RMA would carry on, and so would
 * CUDA IPC once it has mapped the memory: here it has yet to, and gpu.c tests the other case. */
#include "conformance/suites.h"
#include "support/pair.h"

static kvf_xfer *start_against_frozen_target(struct pair *pair, kvf_op op)
{
    kvf_xfer *xfer = pair_xfer(pair, op, 0, POOL_BYTES, SMALL);
    expect_ok(run_xfer(xfer)); /* connects the worker that it was given */
    expect_route(pair, xfer, SMALL);
    if (setup_maps_target(pair->setup)) {
        expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
        pair_register(pair, THERE, 0, POOL_BYTES);
        target_introduce(&pair->target, pair->agent);
        expect_ok(kvf_xfer_destroy(xfer));
        xfer = pair_xfer(pair, op, 0, POOL_BYTES, SMALL);
    }
    pair_refill(pair);
    target_freeze(&pair->target);
    expect_ok(kvf_xfer_set_notification(xfer, "never", 5));
    post_xfer(xfer);
    assert_int_equal(kvf_xfer_wait(xfer, 0), KVF_IN_PROGRESS);
    assert_int_equal(kvf_xfer_wait(xfer, 200), KVF_IN_PROGRESS);
    return xfer;
}

/* Frames may yet land. A mapping's copies have ended with the request, and packed blocks leave only
 * once the target has lent a buffer. */
static void expect_fenced_unless_frames_left(const struct pair *pair, kvf_xfer *xfer)
{
    const struct setup *setup = pair->setup;
    bool are_packed = setup_type(setup, HERE) == KVF_MEM_VRAM &&
                      setup_type(setup, THERE) == KVF_MEM_VRAM &&
                      setup->large_route != KVF_ROUTE_RELAY;
    /* With allocated memory the target may be told to copy, or blocks this small take the ring. */
    if (!setup_has_allocation(setup))
        assert_int_equal(describe_xfer(xfer).fenced, setup_maps_target(setup) || are_packed);
}

static void destroy_until_done(kvf_xfer *xfer)
{
    kvf_status status;
    while ((status = kvf_xfer_destroy(xfer)) == KVF_ERR_BUSY) {
    }
    expect_ok(status);
}

static void a_running_request_refuses_to_be_posted_or_changed(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = start_against_frozen_target(pair, KVF_READ);
    expect_error(kvf_xfer_post(xfer), KVF_ERR_ACTIVE, "still running");
    expect_error(kvf_xfer_set_notification(xfer, "x", 1), KVF_ERR_ACTIVE, "still running");
    assert_int_equal(describe_xfer(xfer).transfer_ns, 0);
    target_thaw(&pair->target);
    expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    expect_route(pair, xfer, SMALL);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_cancelled_read_writes_nothing_more(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = start_against_frozen_target(pair, KVF_READ);
    expect_ok(kvf_xfer_cancel(xfer));
    expect_error(kvf_xfer_test(xfer), KVF_ERR_CANCELED, "READ from peer 'target'");
    expect_ok(kvf_xfer_destroy(xfer));
    target_thaw(&pair->target);
    expect_ok(pair_move(pair, KVF_READ, POOL_BYTES / 2, POOL_BYTES / 2, SMALL));
    assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES / 2, OURS), POOL_BYTES / 2);
    expect_no_message(pair);
}

static void a_cancelled_write_is_fenced_and_never_overwrites_a_later_one(void **state)
{
    struct pair *pair = pair_of_processes(state);
    for (size_t block = SMALL; block <= LARGE; block *= LARGE / SMALL) {
        kvf_xfer *cancelled = start_against_frozen_target(pair, KVF_WRITE);
        expect_ok(kvf_xfer_cancel(cancelled));
        expect_fenced_unless_frames_left(pair, cancelled);

        pair_fill(pair, HERE, 0, POOL_BYTES, 7);
        kvf_xfer *later = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, block);
        post_xfer(later);
        pair_idle(pair, 50);
        target_thaw(&pair->target);
        expect_ok(kvf_xfer_wait(later, TEST_TIMEOUT_MS));
        expect_route(pair, later, block);
        for (int waited = 0; !describe_xfer(cancelled).fenced; waited += 10) {
            assert_true(waited < TEST_TIMEOUT_MS);
            pair_idle(pair, 10);
        }
        expect_no_message(pair);
        assert_int_equal(pair_count(pair, THERE, 0, POOL_BYTES, 7), POOL_BYTES);
        expect_ok(kvf_xfer_destroy(later));
        expect_ok(kvf_xfer_destroy(cancelled));
    }
}

static void releasing_at_any_moment_leaves_the_buffer_alone(void **state)
{
    struct pair *pair = *state;
    for (int round = 0; round < 8; round++) {
        kvf_xfer *xfer = pair_xfer(pair, KVF_READ, 0, POOL_BYTES, round % 2 ? LARGE : SMALL);
        post_xfer(xfer);
        for (int polls = 0; polls < round * round; polls++)
            kvf_xfer_test(xfer);
        destroy_until_done(xfer);
        pair_fill(pair, HERE, 0, POOL_BYTES, 7);
        expect_ok(pair_move(pair, KVF_WRITE, 0, SMALL, SMALL));
        pair_idle(pair, 20);
        assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, 7), POOL_BYTES);
    }
}

static void a_dead_peer_fails_its_requests_and_can_return_under_its_name(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = start_against_frozen_target(pair, KVF_WRITE);
    target_kill(&pair->target);
    expect_error(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS), KVF_ERR_DISCONNECTED, "peer 'target'");
    expect_fenced_unless_frames_left(pair, xfer);
    expect_error(kvf_peer_check(pair->agent, "target", setup_type(pair->setup, THERE), NULL, 0),
                 KVF_ERR_DISCONNECTED, "'target'");

    target_stop(&pair->target);
    pair->target = pair_add_target(pair, "target");
    expect_error(kvf_xfer_post(xfer), KVF_ERR_NOT_FOUND, "restarted");
    expect_ok(kvf_xfer_destroy(xfer));
    expect_ok(kvf_peer_check(pair->agent, "target", setup_type(pair->setup, THERE), NULL, 0));
    expect_ok(pair_move(pair, KVF_WRITE, 0, MIB, LARGE));
    assert_int_equal(pair_count(pair, THERE, 0, 2 * MIB, OURS), MIB);
}

static void use_stall_timeout(struct pair *pair)
{
    kvf_agent_destroy(pair->agent);
    bool emulated =
        pair->setup->large_route == KVF_ROUTE_DIRECT && !strstr(pair->setup->reason, "efa");
    pair->agent = setup_agent(pair->setup, "initiator", emulated ? 10000 : 1500);
    pair_register(pair, HERE, 0, POOL_BYTES);
    target_introduce(&pair->target, pair->agent);
}

static void a_peer_that_died_before_the_first_request_is_an_error(void **state)
{
    struct pair *pair = pair_of_processes(state);
    use_stall_timeout(pair);
    target_kill(&pair->target);
    kvf_status status = pair_move(pair, KVF_READ, 0, LARGE, LARGE);
    assert_true(status == KVF_ERR_DISCONNECTED || status == KVF_ERR_STALLED);
    expect_text(kvf_last_error(), "peer 'target'");
}

static void a_frozen_peer_stalls_alone_and_is_reached_again_later(void **state)
{
    struct pair *pair = pair_of_processes(state);
    use_stall_timeout(pair);
    struct pair healthy = *pair;
    healthy.target = pair_add_target(pair, "healthy");
    kvf_xfer *xfer = start_against_frozen_target(pair, KVF_WRITE);
    expect_ok(pair_move(&healthy, KVF_WRITE, 0, MIB, SMALL));
    target_stop(&healthy.target);
    expect_error(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS), KVF_ERR_STALLED, "KVFERRY_STALL_TIMEOUT_MS");
    expect_fenced_unless_frames_left(pair, xfer);

    /* The old connection's frames wait at the target while the new one opens. */
    pair_fill(pair, HERE, 0, POOL_BYTES, 7);
    kvf_xfer *later = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, SMALL);
    post_xfer(later);
    target_thaw(&pair->target);
    expect_ok(kvf_xfer_wait(later, TEST_TIMEOUT_MS));
    expect_route(pair, later, SMALL);
    assert_true(describe_xfer(xfer).fenced);
    expect_no_message(pair);
    assert_int_equal(pair_count(pair, THERE, 0, POOL_BYTES, 7), POOL_BYTES);
    expect_ok(kvf_xfer_destroy(later));
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_live_peer_is_not_displaced_by_a_namesake(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_agent *namesake = setup_agent(pair->setup, "target", TEST_TIMEOUT_MS);
    void *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(namesake, NULL, &blob, &length));
    kvf_xfer *xfer = pair_xfer(pair, KVF_READ, 0, LARGE, LARGE);
    for (int round = 0; round < 2; round++) { /* before the first connection, and beside it */
        expect_error(kvf_peer_add(pair->agent, blob, length, NULL), KVF_ERR_NAME_TAKEN, "'target'");
        expect_ok(run_xfer(xfer));
    }
    assert_int_equal(pair_count(pair, HERE, 0, MIB, THEIRS), LARGE);
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_free(blob);
    kvf_agent_destroy(namesake);
}

static void removing_a_peer_ends_its_requests_for_good(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = start_against_frozen_target(pair, KVF_READ);
    expect_ok(kvf_peer_remove(pair->agent, "target"));
    expect_error(kvf_xfer_test(xfer), KVF_ERR_NOT_FOUND, "was removed");
    target_thaw(&pair->target);
    target_introduce(&pair->target, pair->agent);
    expect_error(kvf_xfer_post(xfer), KVF_ERR_NOT_FOUND, "was removed");
    expect_ok(kvf_xfer_destroy(xfer));
    expect_ok(pair_move(pair, KVF_READ, 0, LARGE, LARGE));
    assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, THEIRS), LARGE);
}

static void a_request_may_outlive_its_agent(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = start_against_frozen_target(pair, KVF_READ);
    kvf_xfer *direct = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, LARGE);
    post_xfer(direct);
    kvf_agent_destroy(pair->agent);
    pair->agent = NULL;
    assert_int_not_equal(kvf_xfer_test(direct), KVF_IN_PROGRESS);
    expect_error(kvf_xfer_test(xfer), KVF_ERR_CLOSED, "closed");
    expect_error(kvf_xfer_post(xfer), KVF_ERR_CLOSED, "closed");
    expect_ok(kvf_xfer_destroy(direct));
    expect_ok(kvf_xfer_destroy(xfer));
}

int test_faults(void)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(a_running_request_refuses_to_be_posted_or_changed),
        PAIR_TEST(a_cancelled_read_writes_nothing_more),
        PAIR_TEST(a_cancelled_write_is_fenced_and_never_overwrites_a_later_one),
        PAIR_TEST(releasing_at_any_moment_leaves_the_buffer_alone),
        PAIR_TEST(a_dead_peer_fails_its_requests_and_can_return_under_its_name),
        PAIR_TEST(a_peer_that_died_before_the_first_request_is_an_error),
        PAIR_TEST(a_frozen_peer_stalls_alone_and_is_reached_again_later),
        PAIR_TEST(a_live_peer_is_not_displaced_by_a_namesake),
        PAIR_TEST(removing_a_peer_ends_its_requests_for_good),
        PAIR_TEST(a_request_may_outlive_its_agent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
