/* Frames that overtake each other, come late, or have to be sent again. */
#include "conn/frame.h"
#include "scripted/stage.h"

#define FRAME KVF_MIN_PAYLOAD

/* Any frame but an ordered one behind another. */
static void deliver_any(uint64_t *seed)
{
    size_t index = random_below(seed, script.frame_count);
    for (size_t i = 0; i < index && script.frames[index].ordered; i++) {
        if (script.frames[i].ordered && script.frames[i].to == script.frames[index].to)
            index = i;
    }
    script_deliver(script_take(index));
    stage_step();
}

static size_t count_frames(enum message_kind kind)
{
    size_t count = 0;
    for (size_t i = 0; i < script.frame_count; i++)
        count += header_load(script.frames[i].data).kind == kind;
    return count;
}

static void in_any_order_the_data_is_there_before_the_end_and_the_notification(void **state)
{
    (void)state;
    for (uint64_t round = 0, seed = 1; round < 40; round++) {
        size_t length = (1 + random_below(&seed, 300)) * SMALL;
        fill_random(round % 2 ? stage.ours : stage.theirs, length, round);
        kvf_xfer *xfer = stage_post(round % 2 ? KVF_WRITE : KVF_READ, 0, length, SMALL, "done");
        size_t notifications = 0;
        while (script.frame_count) {
            deliver_any(&seed);
            notifications += stage_count_notifications();
            bool has_ended = kvf_xfer_test(xfer) != KVF_IN_PROGRESS;
            if (notifications || has_ended)
                assert_true(memcmp(stage.ours, stage.theirs, length) == 0);
            if (has_ended && round % 2)
                assert_int_equal(notifications, 1);
        }
        assert_int_equal(notifications, 1);
        expect_ok(stage_finish(xfer));
    }
}

static void a_writes_notification_costs_no_round_trip(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, 3 * FRAME, SMALL, "done");
    assert_int_equal(script.frame_count, 4);
    script_deliver(script_take(3));
    for (int left = 3; left; left--) {
        assert_int_equal(stage_count_notifications(), 0);
        script_deliver(script_take(0));
    }
    assert_int_equal(stage_count_notifications(), 1);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    while (script.frame_count)
        script_deliver(script_take(0));
    expect_ok(stage_finish(xfer));
}

static void a_writes_notification_waits_for_no_other_requests_frames(void **state)
{
    (void)state;
    kvf_xfer *bulk = stage_post(KVF_WRITE, FRAME, FRAME, SMALL, NULL);
    struct script_frame late = script_take(0);
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, "done");
    stage_deliver_all();
    assert_int_equal(stage_count_notifications(), 1);
    expect_ok(stage_finish(xfer));
    script_deliver(late);
    stage_deliver_all();
    expect_ok(stage_finish(bulk));
}

static void more_writes_with_notifications_than_a_window_all_end(void **state)
{
    (void)state;
    kvf_xfer *xfers[3 * KVF_MAX_WINDOW];
    for (size_t i = 0; i < COUNT_OF(xfers); i++)
        xfers[i] = stage_post(KVF_WRITE, i * SMALL, SMALL, SMALL, "done");
    for (uint64_t seed = 4; script.frame_count;)
        deliver_any(&seed);
    for (size_t i = 0; i < COUNT_OF(xfers); i++)
        expect_ok(stage_finish(xfers[i]));
    assert_int_equal(stage_count_notifications(), COUNT_OF(xfers));
}

/* And costs a bystander nothing: none of its frames is sent again. */
static void in_any_order_a_cancelled_write_never_lands_on_a_later_one(void **state)
{
    (void)state;
    const size_t length = 6 * FRAME;
    for (uint64_t round = 0, seed = 2; round < 200; round++) {
        fill_random(stage.ours, 2 * length, 2 * round);
        kvf_xfer *bystander = stage_post(KVF_WRITE, length, length, SMALL, NULL);
        kvf_xfer *cancelled = stage_post(KVF_WRITE, 0, length, SMALL, NULL);
        for (uint64_t early = random_below(&seed, 6); early; early--)
            deliver_any(&seed);
        expect_ok(kvf_xfer_cancel(cancelled));
        assert_false(describe_xfer(cancelled).fenced);

        fill_random(stage.ours, length, 2 * round + 1);
        kvf_xfer *later = stage_post(KVF_WRITE, 0, length, SMALL, NULL);
        while (script.frame_count)
            deliver_any(&seed);
        assert_true(memcmp(stage.ours, stage.theirs, 2 * length) == 0);
        assert_true(describe_xfer(cancelled).fenced);
        assert_int_equal(describe_xfer(bystander).operations, length / FRAME);
        assert_int_equal(describe_xfer(later).operations, length / FRAME);
        expect_ok(stage_finish(later));
        expect_ok(stage_finish(bystander));
        expect_error(stage_finish(cancelled), KVF_ERR_CANCELED, "cancelled");
    }
}

static void once_fenced_a_cancelled_write_changes_nothing(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, "never");
    struct script_frame late = script_take(0);
    expect_ok(kvf_xfer_cancel(xfer));
    stage_deliver_all();
    assert_true(describe_xfer(xfer).fenced);
    script_deliver(late);
    stage_deliver_all();
    expect_nothing_moved(&stage);
    assert_int_equal(stage_count_notifications(), 0);
    expect_error(stage_finish(xfer), KVF_ERR_CANCELED, "");
}

static void a_frame_from_before_the_peer_was_added_again_is_dropped(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    struct script_frame late = script_take(0);
    expect_ok(kvf_peer_remove(stage.initiator, "target"));
    expect_error(stage_finish(xfer), KVF_ERR_NOT_FOUND, "was removed");
    introduce(stage.target, stage.initiator);

    memset(stage.ours, 7, FRAME);
    xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);
    stage_deliver_all();
    expect_ok(stage_finish(xfer));
    script_deliver(late);
    assert_int_equal(count_bytes(stage.theirs, FRAME, 7), FRAME);
}

/* As when one thread adds a peer while another is still removing it: the old connection's fence
 * then carries a later epoch than the new connection knows. */
static void a_write_catches_up_with_an_epoch_from_another_connection(void **state)
{
    (void)state;
    kvf_agent *other = stage_agent("other", "SCRIPT");
    introduce(other, stage.initiator); /* which takes the next epoch */
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, FRAME, SMALL, NULL);

    struct script_frame fence = {script.frames[0].to, true, HEADER_BYTES, malloc(HEADER_BYTES)};
    require(fence.data);
    uint64_t epoch = header_load(script.frames[0].data).epoch + 1;
    header_store(fence.data, &(struct header){.kind = MESSAGE_FENCE, .epoch = epoch});
    script_deliver(fence);
    assert_int_equal(count_frames(MESSAGE_FENCED), 1);
    free(script_take(1).data);

    stage_deliver_all();
    expect_ok(stage_finish(xfer));
    assert_int_equal(count_bytes(stage.theirs, NEIGHBOUR_BYTES, OURS), FRAME);
    kvf_agent_destroy(other);
}

static void a_frame_that_waited_finds_deregistered_memory_gone(void **state)
{
    (void)state;
    struct kvf_desc pool = block_at(stage.theirs, NEIGHBOUR_BYTES);
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        kvf_xfer *xfer = stage_post(op, 0, 3 * FRAME, SMALL, "never");
        expect_ok(kvf_memory_deregister(stage.target, KVF_MEM_DRAM, &pool, 1));
        register_block(stage.target, stage.theirs, NEIGHBOUR_BYTES);
        stage_deliver_all();
        expect_error(stage_finish(xfer), KVF_ERR_NOT_FOUND, "has been deregistered");
        expect_nothing_moved(&stage);
        introduce(stage.target, stage.initiator);
    }
    assert_int_equal(stage_count_notifications(), 0);
}

static void no_more_than_a_window_is_in_flight_and_a_short_request_overtakes(void **state)
{
    (void)state;
    kvf_xfer *bulk = NULL;
    const struct kvf_strided_desc runs[] = {{(uintptr_t)stage.ours, SMALL, 0, 0, 1},
                                            {(uintptr_t)stage.theirs, SMALL, 0, 0, 1}};
    static const int64_t zeros[4096];
    kvf_list *lists[2] = {NULL, NULL};
    expect_ok(kvf_list_prepare_strided(stage.initiator, NULL, KVF_MEM_DRAM, runs, 1, lists));
    expect_ok(
        kvf_list_prepare_strided(stage.initiator, "target", KVF_MEM_DRAM, runs + 1, 1, lists + 1));
    expect_ok(
        kvf_xfer_pick(KVF_WRITE, lists[0], zeros, lists[1], zeros, COUNT_OF(zeros), NULL, &bulk));
    post_xfer(bulk);
    stage_step();
    assert_int_equal(count_frames(MESSAGE_WRITE), script.traits.window - 1);
    kvf_xfer *small = stage_post(KVF_WRITE, FRAME, SMALL, SMALL, NULL);
    assert_int_equal(count_frames(MESSAGE_WRITE), script.traits.window);
    while (kvf_xfer_test(small) == KVF_IN_PROGRESS) {
        script_deliver(script_take(0));
        stage_step();
    }
    assert_int_equal(kvf_xfer_test(bulk), KVF_IN_PROGRESS);
    stage_deliver_all();
    expect_ok(stage_finish(small));
    expect_ok(stage_finish(bulk));
    kvf_list_destroy(lists[0]);
    kvf_list_destroy(lists[1]);
}

static void a_notification_that_was_cut_off_is_never_delivered(void **state)
{
    (void)state;
    kvf_xfer *xfer =
        make_xfer(stage.initiator, KVF_WRITE, block_at(NULL, 0), "target", block_at(NULL, 0));
    expect_ok(kvf_xfer_set_notification(xfer, stage.ours, 8 * FRAME));
    post_xfer(xfer);
    assert_in_range(count_frames(MESSAGE_NOTIF), 1, 7);
    assert_int_equal(kvf_xfer_destroy(xfer), KVF_OK);
    expect_ok(kvf_notification_send(stage.initiator, "target", "next", 4, NULL));
    stage_deliver_all();

    struct kvf_notification *notification = NULL;
    expect_ok(kvf_notification_receive(stage.target, 0, &notification));
    assert_int_equal(notification->length, 4);
    kvf_free(notification);
    assert_int_equal(stage_count_notifications(), 0);
}

int test_ordering(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(in_any_order_the_data_is_there_before_the_end_and_the_notification),
        STAGE_TEST(a_writes_notification_costs_no_round_trip),
        STAGE_TEST(a_writes_notification_waits_for_no_other_requests_frames),
        STAGE_TEST(more_writes_with_notifications_than_a_window_all_end),
        STAGE_TEST(in_any_order_a_cancelled_write_never_lands_on_a_later_one),
        STAGE_TEST(once_fenced_a_cancelled_write_changes_nothing),
        STAGE_TEST(a_frame_from_before_the_peer_was_added_again_is_dropped),
        STAGE_TEST(a_write_catches_up_with_an_epoch_from_another_connection),
        STAGE_TEST(a_frame_that_waited_finds_deregistered_memory_gone),
        STAGE_TEST(no_more_than_a_window_is_in_flight_and_a_short_request_overtakes),
        STAGE_TEST(a_notification_that_was_cut_off_is_never_delivered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
