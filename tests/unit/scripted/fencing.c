/* When a failed WRITE counts as fenced, and what removing its initiator does to it. */
#include "scripted/stage.h"

#define FRAME KVF_MIN_PAYLOAD

static void fenced_covers_the_earlier_posts_too(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    expect_ok(kvf_xfer_cancel(xfer));
    expect_ok(kvf_peer_remove(stage.initiator, "target"));
    expect_error(kvf_xfer_post(xfer), KVF_ERR_NOT_FOUND, "was removed");
    assert_false(describe_xfer(xfer).fenced);
    stage_deliver_all();
    assert_true(describe_xfer(xfer).fenced);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_broken_connections_write_is_fenced_with_no_further_request(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, "never");
    struct script_frame late = script_take(0);
    script_cut_for_sender(&late);
    stage_advance_to(MESSAGE_HELLO);
    script_cut_for_sender(&script.frames[0]);
    free(script_take(0).data);
    stage_step();
    assert_false(describe_xfer(xfer).fenced);
    stage_until(describe_xfer(xfer).fenced);
    script_deliver(late);
    expect_nothing_moved(&stage);
    assert_int_equal(stage_count_notifications(), 0);
    expect_error(stage_finish(xfer), KVF_ERR_DISCONNECTED, "the cable was cut");
}

static void nothing_reconnects_for_a_request_that_was_released(void **state)
{
    (void)state;
    expect_ok(kvf_xfer_destroy(stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL)));
    script_cut();
    stage_step();
    assert_int_equal(script.channels, 0);
}

static void a_reconnection_that_is_called_off_fails_no_request(void **state)
{
    (void)state;
    kvf_xfer *failed = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    script_cut();
    kvf_agent_progress(stage.initiator);
    expect_error(stage_finish(failed), KVF_ERR_DISCONNECTED, "the cable was cut");
    kvf_agent_progress(stage.initiator);
    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
    stage_deliver_all();
    expect_ok(stage_finish(xfer));
}

static void a_dead_connections_fence_holds_up_no_notification_on_the_next(void **state)
{
    (void)state;
    expect_ok(kvf_xfer_destroy(stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL)));
    stage_advance_to(MESSAGE_FENCE);
    free(script_take(0).data);
    expect_ok(kvf_peer_remove(stage.initiator, "target"));
    introduce(stage.target, stage.initiator);
    expect_ok(kvf_notification_send(stage.initiator, "target", "a", 1, NULL));
    kvf_free(stage_await_notification());
}

/* Requests of two blocks and more take the other worker. */
static void use_two_workers(void)
{
    stage_close(NULL);
    struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS, .stall_timeout_ms = -1};
    const struct kvf_param *params = PARAMS({"num_threads", "1"}, {"split_batch_size", "2"});
    stage = neighbours_open(make_agent("initiator", &opts, "SCRIPT", params),
                            stage_agent("target", "SCRIPT"));
    expect_ok(kvf_peer_connect(stage.initiator, "target", NULL));
    stage_deliver_all();
}

static void a_write_on_another_connection_does_not_overtake_a_cancelled_one(void **state)
{
    (void)state;
    use_two_workers();
    for (int is_dead = 0; is_dead < 2; is_dead++) {
        memset(stage.ours, OURS, FRAME);
        kvf_xfer *cancelled = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
        struct script_frame late = script_take(0);
        expect_ok(kvf_xfer_destroy(cancelled));
        stage_advance_to(MESSAGE_FENCE);
        if (is_dead)
            free(script_take(0).data);
        memset(stage.ours, 7 + is_dead, SMALL);
        kvf_xfer *later = stage_post(KVF_WRITE, 0, SMALL, SMALL, NULL);
        stage_until(kvf_xfer_test(later) != KVF_IN_PROGRESS);
        expect_ok(stage_finish(later));
        script_deliver(late);
        stage_deliver_all();
        assert_int_equal(count_bytes(stage.theirs, SMALL, 7 + is_dead), SMALL);
    }
}

static void connect_without_rma(void)
{
    script.traits.direct_threshold = 0;
    script_cut();
    stage_step();
    introduce(stage.initiator, stage.target);
    expect_ok(kvf_peer_connect(stage.initiator, "target", NULL));
    stage_deliver_all();
}

static void a_revoked_write_is_fenced_by_the_targets_word(void **state)
{
    (void)state;
    connect_without_rma();
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    expect_ok(kvf_peer_revoke(stage.target, "initiator", 0));
    stage_deliver_all();
    assert_true(describe_xfer(xfer).fenced);
    expect_error(stage_finish(xfer), KVF_ERR_DISCONNECTED, "revoked");
    expect_nothing_moved(&stage);
}

static void a_removed_peers_frames_land_only_if_it_sends_them_again(void **state)
{
    (void)state;
    connect_without_rma();
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, 3 * FRAME, SMALL, "done");
    size_t in_flight = script.frame_count;
    expect_ok(kvf_peer_remove(stage.target, "initiator"));
    while (in_flight--)
        script_deliver(script_take(0));
    expect_nothing_moved(&stage);
    assert_int_equal(stage_count_notifications(), 0);

    stage_deliver_all();
    expect_ok(stage_finish(xfer));
    assert_int_equal(count_bytes(stage.theirs, NEIGHBOUR_BYTES, OURS), 3 * FRAME);
    assert_int_equal(stage_count_notifications(), 1);
}

static void a_restarted_peers_predecessor_is_fenced_too(void **state)
{
    (void)state;
    connect_without_rma();
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    struct script_frame late = script_take(0);
    kvf_agent *successor = stage_agent("initiator", "SCRIPT");
    introduce(successor, stage.target); /* no frame moves, so the predecessor does not answer */
    script_deliver(late);
    expect_nothing_moved(&stage);
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_agent_destroy(successor);
}

static void a_removed_peer_that_can_put_and_does_not_answer_loses_its_connection(void **state)
{
    (void)state;
    introduce(stage.initiator, stage.target);
    size_t channels = script.channels;
    expect_ok(kvf_peer_remove(stage.target, "initiator"));
    assert_int_equal(script.channels, channels - 1);
    stage_deliver_all();
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, LARGE, LARGE, NULL);
    stage_settle();
    expect_ok(stage_finish(xfer));
}

int test_fencing(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(fenced_covers_the_earlier_posts_too),
        STAGE_TEST(a_broken_connections_write_is_fenced_with_no_further_request),
        STAGE_TEST(nothing_reconnects_for_a_request_that_was_released),
        STAGE_TEST(a_reconnection_that_is_called_off_fails_no_request),
        STAGE_TEST(a_dead_connections_fence_holds_up_no_notification_on_the_next),
        STAGE_TEST(a_revoked_write_is_fenced_by_the_targets_word),
        STAGE_TEST(a_write_on_another_connection_does_not_overtake_a_cancelled_one),
        STAGE_TEST(a_removed_peers_frames_land_only_if_it_sends_them_again),
        STAGE_TEST(a_restarted_peers_predecessor_is_fenced_too),
        STAGE_TEST(a_removed_peer_that_can_put_and_does_not_answer_loses_its_connection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
