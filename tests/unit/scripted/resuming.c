/* Notifications across a connection that breaks. */
#include "conn/agent.h"
#include "scripted/stage.h"

#define MESSAGES 12
#define LONG_MESSAGE (300 * KIB)

static void notify(const char *message)
{
    expect_ok(kvf_notification_send(stage.initiator, "target", message, strlen(message), NULL));
    stage_step();
}

static void connect_now(void)
{
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, SMALL, SMALL, NULL);
    stage_settle();
    expect_ok(stage_finish(xfer));
}

static void cut_now(void)
{
    script_cut();
    stage_step();
}

/* A READ is DONE, and its notification is the one frame on its way. */
static void finish_with_notification_in_flight(const char *message)
{
    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, message);
    stage_advance_to(MESSAGE_NOTIF);
    expect_ok(stage_finish(xfer));
}

/* By their first letters, and no more than these. */
static void expect_notifications(const char *expected)
{
    for (stage_deliver_all(); *expected; expected++) {
        struct kvf_notification *got = stage_await_notification();
        assert_int_equal(*(const char *)got->message, *expected);
        kvf_free(got);
    }
    stage_deliver_all();
    assert_int_equal(stage_count_notifications(), 0);
}

static void a_done_requests_notification_survives_its_connection(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    cut_now();
    expect_notifications("a");
}

static void one_that_arrived_unconfirmed_is_not_repeated(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    script_deliver(script_take(0));
    notify("b");
    cut_now();
    expect_notifications("ab");
}

static void a_cut_after_any_frame_loses_and_repeats_none(void **state)
{
    (void)state;
    static char message[LONG_MESSAGE];
    for (size_t first_cut = 0; first_cut < 150; first_cut += 1 + first_cut / 20) {
        connect_now();
        for (int i = 0; i < MESSAGES; i++) {
            message[0] = (char)('a' + i);
            expect_ok(kvf_notification_send(stage.initiator, "target", message,
                                            i == MESSAGES / 2 ? sizeof message : 1, NULL));
        }
        /* The second cut falls in the handshake, the RESUME or the retransmission. */
        const size_t cuts[] = {first_cut, first_cut % 7};
        for (size_t i = 0; i < COUNT_OF(cuts); i++) {
            stage_step();
            for (size_t left = cuts[i]; left && script.frame_count; left--, stage_step())
                script_deliver(script_take(0));
            cut_now();
        }
        expect_notifications("abcdefghijkl");
    }
}

static void a_frame_that_comes_late_on_the_old_connection_is_not_heard_twice(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    struct script_frame late = script_take(0);
    script_cut_for_sender(&late);
    stage_advance_to(MESSAGE_RESUME);
    script_deliver(script_take(0));
    script_deliver(late);
    notify("b");
    expect_notifications("ab");
}

static void revoking_drops_them_even_if_the_peer_is_admitted_again(void **state)
{
    (void)state;
    for (int is_closed = 0; is_closed < 2; is_closed++) {
        finish_with_notification_in_flight("a");
        script_cut();
        if (is_closed)
            kvf_agent_progress(stage.target);
        kvf_status status = kvf_peer_revoke(stage.target, "initiator", 0);
        assert_true(status == KVF_OK || status == KVF_ERR_BUSY);
        expect_ok(kvf_peer_admit(stage.target, "initiator"));
        stage_step();
        notify("b");
        expect_notifications("b");
    }
}

static void a_target_that_has_forgotten_the_connection_gets_no_repeat(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    script_deliver(script_take(0));
    kvf_agent *other = stage_agent("other", "SCRIPT");
    introduce(stage.target, other);
    for (int i = 0; i <= MAX_CLOSED_SESSIONS; i++) {
        script_cut();
        kvf_agent_progress(stage.target);
        kvf_agent_progress(other);
        expect_ok(kvf_peer_connect(other, "target", NULL));
        kvf_agent_progress(other);
        script_deliver(script_take(script.frame_count - 1));
    }
    script_cut();
    kvf_agent_destroy(other);
    stage_step();
    notify("b");
    expect_notifications("ab");
}

static void they_outlast_any_number_of_failures_within_the_stall_timeout(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    cut_now();
    for (int cuts = 0; cuts < 5; cuts++) {
        for (int waited_ms = 0; !script.channels; waited_ms += 2, sleep_ms(2), stage_step())
            assert_true(waited_ms < TEST_TIMEOUT_MS);
        script_cut();
        kvf_agent_progress(stage.target);
        kvf_agent_progress(stage.initiator);
        assert_int_equal(script.channels, 0); /* it backs off */
    }
    notify("b");
    expect_notifications("ab");
    assert_int_equal(kvf_notification_losses(stage.initiator), 0);
}

static void a_removed_peers_are_tried_again_too_and_keep_their_place(void **state)
{
    (void)state;
    notify("a");
    expect_ok(kvf_peer_remove(stage.initiator, "target"));
    introduce(stage.target, stage.initiator);
    for (int cuts = 0; cuts < 2; cuts++)
        cut_now();
    notify("b");
    expect_notifications("ab");
}

static void a_request_does_not_wait_for_the_backoff(void **state)
{
    (void)state;
    notify("a");
    for (int cuts = 0; cuts < 2; cuts++)
        cut_now();
    connect_now();
    expect_notifications("a");
}

static void after_the_stall_timeout_they_are_lost_and_flushing_says_so_once(void **state)
{
    (void)state;
    stage_use_stall_timeout(200);
    notify("a");
    notify("b");
    for (int waited_ms = 0; kvf_notification_losses(stage.initiator) < 2; waited_ms += 2) {
        assert_true(waited_ms < TEST_TIMEOUT_MS);
        cut_now();
        sleep_ms(2);
    }
    expect_ok(kvf_peer_remove(stage.initiator, "target"));
    introduce(stage.target, stage.initiator);
    expect_ok(kvf_notification_flush(stage.initiator, "initiator", 0));
    expect_error(kvf_notification_flush(stage.initiator, "target", 0), KVF_ERR_DISCONNECTED,
                 "2 notifications to peer 'target'");
    expect_ok(kvf_notification_flush(stage.initiator, NULL, 0));
    assert_int_equal(kvf_notification_losses(stage.initiator), 2);
}

static void flushing_waits_for_the_confirmation_of_that_peers(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    script_deliver(script_take(0));
    notify("b");
    assert_int_equal(kvf_notification_flush(stage.initiator, "target", 1), KVF_IN_PROGRESS);
    assert_int_equal(kvf_notification_flush(stage.initiator, NULL, 0), KVF_IN_PROGRESS);
    expect_ok(kvf_notification_flush(stage.initiator, "initiator", 0));
    expect_error(kvf_notification_flush(stage.initiator, "other", 0), KVF_ERR_NOT_FOUND, "other");
    stage_deliver_all();
    expect_ok(kvf_notification_flush(stage.initiator, "target", 0));
    assert_int_equal(stage_count_notifications(), 2);
}

static void those_that_closing_leaves_unconfirmed_are_counted(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    notify("b");
    kvf_agent_close(stage.initiator);
    assert_int_equal(kvf_notification_losses(stage.initiator), 2);
}

static void they_are_lost_at_once_when_the_target_closes(void **state)
{
    (void)state;
    notify("a");
    kvf_agent_close(stage.target);
    stage_deliver_all();
    expect_error(kvf_notification_flush(stage.initiator, NULL, 0), KVF_ERR_DISCONNECTED, "1 not");
}

static void they_outlast_a_target_that_ends_a_connection_with_rma(void **state)
{
    (void)state;
    notify("a");
    struct script_frame frame = script_take(0);
    script_cut_for_receiver(&frame, KVF_ERR_BACKEND);
    free(frame.data);
    expect_notifications("a");
}

static void one_that_the_target_cannot_take_breaks_no_second_connection(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    header_store(script.frames[0].data, &(struct header){.kind = MESSAGE_NOTIF, .count = 1});
    script_deliver(script_take(0));
    cut_now();
    notify("b");
    expect_notifications("b");
}

static void confirmed_ones_bring_no_new_connection(void **state)
{
    (void)state;
    finish_with_notification_in_flight("a");
    script_deliver(script_take(0));
    for (int waited_ms = 0; !script.frame_count; waited_ms += 5, sleep_ms(5)) {
        assert_true(waited_ms < TEST_TIMEOUT_MS);
        stage_step();
    }
    stage_deliver_all();
    cut_now();
    assert_int_equal(script.channels, 0);
    expect_notifications("a");
}

int test_resuming(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(a_done_requests_notification_survives_its_connection),
        STAGE_TEST(one_that_arrived_unconfirmed_is_not_repeated),
        STAGE_TEST(a_cut_after_any_frame_loses_and_repeats_none),
        STAGE_TEST(a_frame_that_comes_late_on_the_old_connection_is_not_heard_twice),
        STAGE_TEST(revoking_drops_them_even_if_the_peer_is_admitted_again),
        STAGE_TEST(a_target_that_has_forgotten_the_connection_gets_no_repeat),
        STAGE_TEST(they_outlast_any_number_of_failures_within_the_stall_timeout),
        STAGE_TEST(a_removed_peers_are_tried_again_too_and_keep_their_place),
        STAGE_TEST(a_request_does_not_wait_for_the_backoff),
        STAGE_TEST(after_the_stall_timeout_they_are_lost_and_flushing_says_so_once),
        STAGE_TEST(flushing_waits_for_the_confirmation_of_that_peers),
        STAGE_TEST(those_that_closing_leaves_unconfirmed_are_counted),
        STAGE_TEST(they_are_lost_at_once_when_the_target_closes),
        STAGE_TEST(they_outlast_a_target_that_ends_a_connection_with_rma),
        STAGE_TEST(one_that_the_target_cannot_take_breaks_no_second_connection),
        STAGE_TEST(confirmed_ones_bring_no_new_connection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
