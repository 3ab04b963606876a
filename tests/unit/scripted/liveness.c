/* One thing goes unanswered, while the caller gives up early and other traffic gets through. */
#include "scripted/stage.h"

#define STALL_MS 300

static void connect_with_stall_timeout(void)
{
    stage_use_stall_timeout(STALL_MS);
    expect_ok(kvf_peer_connect(stage.initiator, "target", NULL));
    stage_deliver_all();
}

static void lose_next(enum message_kind kind)
{
    stage_advance_to(kind);
    free(script_take(0).data);
}

static void read_until_the_connection_breaks(void)
{
    for (int waited_ms = 0;; waited_ms += 2, sleep_ms(2)) {
        assert_true(waited_ms < TEST_TIMEOUT_MS);
        size_t channels = script.channels;
        size_t opened = script.channels_opened;
        kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
        stage_deliver_all();
        if (stage_finish(xfer) != KVF_OK || script.channels != channels ||
            script.channels_opened != opened)
            return;
    }
}

static void other_traffic_hides_no_lost_frame(void **state)
{
    (void)state;
    connect_with_stall_timeout();
    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
    lose_next(MESSAGE_DATA);
    read_until_the_connection_breaks();
    expect_error(stage_finish(xfer), KVF_ERR_STALLED, "on the oldest frame");
}

static void a_released_requests_frame_counts_too(void **state)
{
    (void)state;
    connect_with_stall_timeout();
    expect_ok(kvf_xfer_destroy(stage_post(KVF_READ, 0, SMALL, SMALL, NULL)));
    lose_next(MESSAGE_READ);
    stage_until(kvf_peer_check(stage.initiator, "target", KVF_MEM_DRAM, NULL, 0) != KVF_OK);
}

static void other_traffic_hides_no_stuck_get(void **state)
{
    (void)state;
    connect_with_stall_timeout();
    kvf_xfer *xfer = stage_post(KVF_READ, 0, LARGE, LARGE, NULL);
    read_until_the_connection_breaks();
    stage_settle();
    expect_error(stage_finish(xfer), KVF_ERR_STALLED, "on a put, a get");
}

static void other_traffic_hides_no_lost_fence(void **state)
{
    (void)state;
    connect_with_stall_timeout();
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, SMALL, SMALL, NULL);
    expect_ok(kvf_xfer_cancel(xfer));
    lose_next(MESSAGE_FENCED);
    read_until_the_connection_breaks();
    stage_until(describe_xfer(xfer).fenced);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_lost_notification_gets_a_new_connection(void **state)
{
    (void)state;
    connect_with_stall_timeout();
    expect_ok(kvf_notification_send(stage.initiator, "target", "a", 1, NULL));
    lose_next(MESSAGE_NOTIF);
    read_until_the_connection_breaks();
    kvf_free(stage_await_notification());
}

static void deadlines_hide_no_lost_handshake(void **state)
{
    (void)state;
    stage_use_stall_timeout(STALL_MS);
    expect_ok(kvf_notification_send(stage.initiator, "target", "a", 1, NULL));
    stage_step();
    script_cut(); /* so that the next connection is one that opened by itself */
    lose_next(MESSAGE_HELLO);
    kvf_status status = KVF_IN_PROGRESS;
    for (int waited_ms = 0; status != KVF_OK; waited_ms += 2, sleep_ms(2)) {
        assert_true(waited_ms < TEST_TIMEOUT_MS);
        kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
        stage_deliver_all();
        status = stage_finish(xfer);
    }
}

int test_liveness(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(other_traffic_hides_no_lost_frame),
        STAGE_TEST(a_released_requests_frame_counts_too),
        STAGE_TEST(other_traffic_hides_no_stuck_get),
        STAGE_TEST(other_traffic_hides_no_lost_fence),
        STAGE_TEST(a_lost_notification_gets_a_new_connection),
        STAGE_TEST(deadlines_hide_no_lost_handshake),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
