/* Puts and gets, on a NIC that finishes when the test says so. */
#include "scripted/stage.h"

#define BATCH (KVF_MAX_DIRECT_BLOCKS * LARGE)

static void complete(kvf_status status)
{
    script_complete(status);
    stage_deliver_all();
}

static void a_write_flushes_once_and_ends_only_after_that(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, NEIGHBOUR_BYTES, LARGE, "done");
    while (!script.batches[0].is_flush)
        complete(KVF_OK);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    assert_int_equal(stage_count_notifications(), 0);
    complete(KVF_OK);

    assert_int_equal(script.batch_count, 0);
    assert_int_equal(script.flushes, 1);
    assert_int_equal(stage_count_notifications(), 1);
    assert_int_equal(count_bytes(stage.theirs, NEIGHBOUR_BYTES, OURS), NEIGHBOUR_BYTES);
    struct kvf_xfer_info info = describe_xfer(xfer);
    assert_int_equal(info.route, KVF_ROUTE_DIRECT);
    assert_int_equal(info.direct_bytes, NEIGHBOUR_BYTES);
    assert_int_equal(info.operations, NEIGHBOUR_BYTES / LARGE);
    expect_ok(stage_finish(xfer));
}

static void a_read_needs_no_flush_and_each_batch_keeps_to_one_region(void **state)
{
    (void)state;
    for (size_t i = 1; i < 20; i++) {
        register_block(stage.initiator, stage.ours + i * 50001, 3000);
        register_block(stage.target, stage.theirs + i * 4999, 5001);
    }
    introduce(stage.target, stage.initiator);
    fill_random(stage.theirs, NEIGHBOUR_BYTES, 1);
    kvf_xfer *xfer = stage_post(KVF_READ, 0, NEIGHBOUR_BYTES, 2 * LARGE, NULL);
    stage_settle();
    expect_ok(stage_finish(xfer));
    assert_true(memcmp(stage.ours, stage.theirs, NEIGHBOUR_BYTES) == 0);
    assert_int_equal(script.flushes, 0);
}

static void batches_count_as_on_the_wire_and_then_as_done(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_READ, 0, 2 * BATCH, LARGE, NULL);
    struct kvf_xfer_info before = describe_xfer(xfer);
    sleep_ms(2);
    struct kvf_xfer_info after = describe_xfer(xfer);
    assert_int_equal(after.wire_ns - before.wire_ns, after.elapsed_ns - before.elapsed_ns);
    assert_int_equal(after.bytes_done, 0);
    complete(KVF_OK);
    assert_int_equal(describe_xfer(xfer).bytes_done, BATCH);
    stage_settle();
    expect_ok(stage_finish(xfer));
}

static void posting_that_fails_part_way_is_drained_before_the_error(void **state)
{
    (void)state;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        script.posts = 0;
        script.failing_post = 4;
        kvf_xfer *xfer = stage_post(op, 0, 8 * BATCH, LARGE, "never");
        assert_int_equal(script.posts, 4);
        assert_int_equal(script.batch_count, op == KVF_WRITE ? 4 : 3);
        while (script.batch_count) {
            assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
            complete(KVF_OK);
        }
        assert_true(describe_xfer(xfer).fenced);
        expect_error(stage_finish(xfer), KVF_ERR_BACKEND,
                     "peer 'target' over SCRIPT: the send queue is full");
    }
    assert_int_equal(stage_count_notifications(), 0);
}

static void a_failed_flush_is_fenced_only_by_a_new_connection(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, BATCH, LARGE, "never");
    complete(KVF_OK);
    script_complete(KVF_ERR_DISCONNECTED);
    stage_advance_to(MESSAGE_WELCOME);
    assert_false(describe_xfer(xfer).fenced);
    stage_deliver_all();
    assert_true(describe_xfer(xfer).fenced);
    expect_error(stage_finish(xfer), KVF_ERR_DISCONNECTED, "the NIC gave up");
    assert_int_equal(stage_count_notifications(), 0);
}

static void cancelling_and_deregistering_are_busy_until_the_nic_lets_go(void **state)
{
    (void)state;
    struct kvf_desc pool = block_at(stage.ours, NEIGHBOUR_BYTES);
    kvf_xfer *xfer = stage_post(KVF_READ, 0, 2 * BATCH, LARGE, "never");
    kvf_xfer *later = make_split_xfer(stage.initiator, KVF_READ, block_at(stage.ours, BATCH),
                                      "target", block_at(stage.theirs, BATCH), LARGE);
    expect_error(kvf_xfer_destroy(xfer), KVF_ERR_BUSY, "hardware");
    complete(KVF_OK);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    expect_error(kvf_memory_deregister(stage.initiator, KVF_MEM_DRAM, &pool, 1), KVF_ERR_BUSY,
                 "hardware");
    complete(KVF_OK);
    expect_error(stage_finish(xfer), KVF_ERR_CANCELED, "cancelled");
    assert_int_equal(stage_count_notifications(), 0);

    post_xfer(later);
    stage_settle();
    expect_ok(stage_finish(later));
    expect_ok(kvf_memory_deregister(stage.initiator, KVF_MEM_DRAM, &pool, 1));
}

static void a_broken_connection_waits_for_the_nic_too(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, 2 * BATCH, LARGE, NULL);
    script_cut();
    stage_step();
    while (script.batch_count) {
        assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
        stage_deliver_all();
        sleep_ms(100); /* the connection's successor falls idle, and its last tick passes */
        stage_deliver_all();
        script_complete(KVF_ERR_CANCELED);
        stage_step();
    }
    assert_false(describe_xfer(xfer).fenced);
    stage_until(describe_xfer(xfer).fenced);
    expect_error(stage_finish(xfer), KVF_ERR_DISCONNECTED, "the cable was cut");
}

static void a_put_waits_until_abandoned_frames_are_fenced(void **state)
{
    (void)state;
    kvf_xfer *cancelled = stage_post(KVF_WRITE, 0, LARGE, SMALL, NULL);
    assert_int_equal(kvf_xfer_destroy(cancelled), KVF_OK);
    memset(stage.ours, 7, LARGE);
    kvf_xfer *later = stage_post(KVF_WRITE, 0, LARGE, LARGE, NULL);
    assert_int_equal(script.posts, 0);
    stage_settle();
    expect_ok(stage_finish(later));
    assert_int_equal(count_bytes(stage.theirs, NEIGHBOUR_BYTES, 7), LARGE);
}

static void revoking_is_busy_until_the_initiator_has_drained_and_left(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, 4 * LARGE, LARGE, "done");
    size_t channels = script.channels;
    expect_error(kvf_peer_revoke(stage.target, "initiator", 0), KVF_ERR_BUSY, "peer 'initiator'");
    stage_deliver_all();
    assert_true(script.batch_count > 0);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    assert_int_equal(script.channels, channels);
    assert_int_equal(kvf_peer_revoke(stage.target, "initiator", 0), KVF_ERR_BUSY);

    stage_settle();
    expect_error(stage_finish(xfer), KVF_ERR_DISCONNECTED, "has been revoked");
    assert_int_equal(script.flushes, 1);
    assert_int_equal(script.channels, channels - 1);
    script_cut(); /* this transport does not pass a closing on by itself */
    expect_ok(kvf_peer_revoke(stage.target, "initiator", 0));
    assert_int_equal(stage_count_notifications(), 0);
}

int test_rma(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(a_write_flushes_once_and_ends_only_after_that),
        STAGE_TEST(a_read_needs_no_flush_and_each_batch_keeps_to_one_region),
        STAGE_TEST(batches_count_as_on_the_wire_and_then_as_done),
        STAGE_TEST(posting_that_fails_part_way_is_drained_before_the_error),
        STAGE_TEST(a_failed_flush_is_fenced_only_by_a_new_connection),
        STAGE_TEST(cancelling_and_deregistering_are_busy_until_the_nic_lets_go),
        STAGE_TEST(a_broken_connection_waits_for_the_nic_too),
        STAGE_TEST(a_put_waits_until_abandoned_frames_are_fenced),
        STAGE_TEST(revoking_is_busy_until_the_initiator_has_drained_and_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
