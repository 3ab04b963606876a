/* A transport gives up its path in the middle of requests, which go on over a new connection. */
#include "scripted/stage.h"

#define FRAME KVF_MIN_PAYLOAD
#define LENGTH (24 * FRAME)

static void connect_without_rma(int64_t stall_timeout_ms)
{
    script.traits.direct_threshold = 0;
    stage_use_stall_timeout(stall_timeout_ms);
    expect_ok(kvf_peer_connect(stage.initiator, "target", NULL));
    stage_deliver_all();
}

static void deliver_some(uint64_t count)
{
    for (; count && script.frame_count; count--, stage_step())
        script_deliver(script_take(0));
}

/* The frames that are on their way to the target stay so, and the caller gets them. */
static size_t reroute(struct script_frame late[MAX_PENDING])
{
    size_t count = 0;
    while (script.frame_count) {
        late[count] = script_take(0);
        if (header_load(late[count].data).kind < FIRST_TARGET_MESSAGE)
            count++;
        else
            free(late[count].data);
    }
    script_reroute();
    stage_step();
    return count;
}

static void reroute_and_lose_all(void)
{
    static struct script_frame late[MAX_PENDING];
    for (size_t count = reroute(late); count--;)
        free(late[count].data);
}

static void after_any_frame_each_request_ends_whole_and_notifies_once(void **state)
{
    (void)state;
    connect_without_rma(-1);
    for (uint64_t round = 0, seed = 1; round < 150; round++) {
        fill_random(stage.ours, 3 * LENGTH, 2 * round);
        fill_random(stage.theirs, 3 * LENGTH, 2 * round + 1);
        kvf_xfer *xfers[] = {stage_post(KVF_WRITE, 0, LENGTH, SMALL, "first"),
                             stage_post(KVF_READ, LENGTH, LENGTH, SMALL, "second"),
                             stage_post(KVF_WRITE, 2 * LENGTH, LENGTH, SMALL, "third")};
        expect_ok(kvf_notification_send(stage.initiator, "target", "alone", 5, NULL));
        for (uint64_t times = 1 + round % 3; times; times--) {
            deliver_some(random_below(&seed, times == 1 ? 120 : 8));
            reroute_and_lose_all();
        }
        stage_until(kvf_notification_flush(stage.initiator, NULL, 0) == KVF_OK &&
                    kvf_xfer_test(xfers[0]) != KVF_IN_PROGRESS &&
                    kvf_xfer_test(xfers[1]) != KVF_IN_PROGRESS &&
                    kvf_xfer_test(xfers[2]) != KVF_IN_PROGRESS);
        assert_true(memcmp(stage.ours, stage.theirs, 3 * LENGTH) == 0);
        assert_int_equal(stage_count_notifications(), COUNT_OF(xfers) + 1);
        for (size_t i = 0; i < COUNT_OF(xfers); i++) {
            assert_true(describe_xfer(xfers[i]).fenced);
            expect_ok(stage_finish(xfers[i]));
        }
    }
}

static void a_write_whose_notification_arrived_is_not_sent_again(void **state)
{
    (void)state;
    connect_without_rma(-1);
    for (int round = 0; round < 3; round++) {
        kvf_xfer *xfer = stage_post(KVF_WRITE, 0, 3 * FRAME, SMALL, "done");
        for (; !stage_count_notifications(); deliver_some(1))
            require(script.frame_count);
        memset(stage.theirs, THEIRS, 3 * FRAME);
        if (round)
            reroute_and_lose_all();
        stage_deliver_all();
        expect_ok(stage_finish(xfer));
        expect_nothing_moved(&stage);
        assert_int_equal(stage_count_notifications(), 0);
    }
}

static void the_old_paths_frames_are_fenced_even_if_their_request_is_cancelled(void **state)
{
    (void)state;
    static struct script_frame late[MAX_PENDING];
    connect_without_rma(-1);
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, 3 * FRAME, SMALL, "never");
    size_t count = reroute(late);
    assert_int_equal(count, 4);
    expect_ok(kvf_xfer_cancel(xfer));
    assert_false(describe_xfer(xfer).fenced);
    stage_advance_to(MESSAGE_RESUME);
    assert_true(describe_xfer(xfer).fenced);
    for (size_t i = 0; i < count; i++)
        script_deliver(late[i]);
    stage_deliver_all();
    expect_nothing_moved(&stage);
    assert_int_equal(stage_count_notifications(), 0);
    expect_error(stage_finish(xfer), KVF_ERR_CANCELED, "cancelled");
}

static size_t read_one_byte(void *context, const struct iovec *parts, size_t count)
{
    require(count);
    memcpy(parts->iov_base, context, 1);
    return 1;
}

static void a_read_goes_on_if_more_of_its_frame_arrives_on_the_path_that_was_given_up(void **state)
{
    (void)state;
    connect_without_rma(-1);
    kvf_xfer *xfer = stage_post(KVF_READ, 0, FRAME, FRAME, NULL);
    const struct script_frame *data = stage_advance_to(MESSAGE_DATA);
    struct kvf_partial_frame part = {.size = sizeof part,
                                     .start = {data->data, payload_offset(0)},
                                     .received = payload_offset(0),
                                     .length = data->length,
                                     .read = read_one_byte,
                                     .context = data->data + payload_offset(0)};
    assert_int_equal(kvf_link_receive_in_place(script_receiver(data), &part), KVF_IN_PROGRESS);
    script_reroute();
    part.received++;
    assert_int_equal(kvf_link_receive_in_place(script_receiver(data), &part), KVF_ERR_CANCELED);
    stage_step();
    stage_deliver_all();
    expect_ok(stage_finish(xfer));
    assert_int_equal(count_bytes(stage.ours, FRAME, THEIRS), FRAME);
}

static void revoking_fails_it_even_if_the_peer_is_admitted_again(void **state)
{
    (void)state;
    connect_without_rma(-1);
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, 3 * FRAME, SMALL, NULL);
    reroute_and_lose_all();
    expect_ok(kvf_peer_revoke(stage.target, "initiator", 0));
    expect_ok(kvf_peer_admit(stage.target, "initiator"));
    stage_deliver_all();
    expect_error(kvf_xfer_test(xfer), KVF_ERR_DISCONNECTED, "revoked");
    stage_finish(xfer);
    expect_nothing_moved(&stage);
}

static void paths_that_let_only_handshakes_through_end_in_the_stall_timeout(void **state)
{
    (void)state;
    connect_without_rma(500);
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    for (int attempts = 0; kvf_xfer_test(xfer) == KVF_IN_PROGRESS; attempts++) {
        assert_true(attempts < 10);
        stage_advance_to(MESSAGE_WRITE);
        sleep_ms(100);
        reroute_and_lose_all();
    }
    expect_error(kvf_xfer_test(xfer), KVF_ERR_STALLED, "on any path");
    stage_finish(xfer);
}

static void with_rma_its_requests_fail(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    reroute_and_lose_all();
    expect_error(kvf_xfer_test(xfer), KVF_ERR_DISCONNECTED, "the path has died");
    stage_finish(xfer);
}

int test_rerouting(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(after_any_frame_each_request_ends_whole_and_notifies_once),
        STAGE_TEST(a_write_whose_notification_arrived_is_not_sent_again),
        STAGE_TEST(the_old_paths_frames_are_fenced_even_if_their_request_is_cancelled),
        STAGE_TEST(a_read_goes_on_if_more_of_its_frame_arrives_on_the_path_that_was_given_up),
        STAGE_TEST(revoking_fails_it_even_if_the_peer_is_admitted_again),
        STAGE_TEST(paths_that_let_only_handshakes_through_end_in_the_stall_timeout),
        STAGE_TEST(with_rma_its_requests_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
