/* A window that grows with the bandwidth-delay product, until frames share its slots. */
#include "scripted/stage.h"
#include "support/fake_clock.h"
#include "sys/clock.h"

#define FRAME KVF_MIN_PAYLOAD
#define SHARE (8 * MIB)
#define FIRST_WINDOW 16

static unsigned char *ours, *theirs; /* two shares each */
static uint64_t seed;

/* Half a round trip. All frames that have left then arrive, the unordered ones in any order. */
static size_t cross(uint64_t delay_ns)
{
    stage_step();
    size_t count = script.frame_count;
    fake_clock_advance(delay_ns);
    kvf_agent_progress(stage.initiator); /* so that it knows the time */
    for (size_t left = count; left; left--) {
        size_t index = random_below(&seed, left);
        for (size_t i = index; i-- && script.frames[index].ordered;)
            index = script.frames[i].ordered ? i : index;
        script_deliver(script_take(index));
    }
    return count;
}

static void connect_over(uint64_t delay_ns, bool grows)
{
    script.traits.direct_threshold = 0;
    script.traits.window_grows = grows;
    stage_use_stall_timeout(-1);
    register_block(stage.initiator, ours, 2 * SHARE);
    register_block(stage.target, theirs, 2 * SHARE);
    introduce(stage.target, stage.initiator);
    expect_ok(kvf_peer_connect(stage.initiator, "target", NULL));
    while (cross(delay_ns)) {
    }
}

static kvf_xfer *post(kvf_op op, size_t share, const char *message)
{
    fill_random((op == KVF_READ ? theirs : ours) + share * SHARE, SHARE, seed);
    kvf_xfer *xfer = make_xfer(stage.initiator, op, block_at(ours + share * SHARE, SHARE), "target",
                               block_at(theirs + share * SHARE, SHARE));
    if (message)
        expect_ok(kvf_xfer_set_notification(xfer, message, strlen(message)));
    post_xfer(xfer);
    return xfer;
}

/* Returns the most frames that were on their way at once. */
static size_t move(kvf_op op, uint64_t delay_ns)
{
    kvf_xfer *xfer = post(op, 0, "done");
    size_t most = 0;
    size_t notifications = 0;
    for (size_t count = 1; count || !notifications;) {
        count = cross(delay_ns);
        most = max_u64(most, count);
        notifications += stage_count_notifications();
        assert_true(!notifications || memcmp(ours, theirs, SHARE) == 0);
    }
    assert_int_equal(notifications, 1);
    expect_ok(stage_finish(xfer));
    return most;
}

static void it_grows_on_a_long_path_if_the_transport_allows_it(void **state)
{
    (void)state;
    connect_over(10 * MILLISECOND, true);
    assert_in_range(move(KVF_READ, 10 * MILLISECOND), 4 * KVF_MAX_WINDOW, MAX_WINDOW_FRAMES);
    assert_in_range(move(KVF_WRITE, 10 * MILLISECOND), 4 * KVF_MAX_WINDOW, MAX_WINDOW_FRAMES);
    connect_over(10 * MILLISECOND, false);
    assert_in_range(move(KVF_WRITE, 10 * MILLISECOND), 1, FIRST_WINDOW + 1);
}

/* The link takes a frame's time for each, so a larger window would only queue. */
static void it_stays_small_on_a_short_path(void **state)
{
    (void)state;
    connect_over(0, true);
    kvf_xfer *xfer = post(KVF_WRITE, 0, NULL);
    for (stage_step(); script.frame_count; stage_step()) {
        assert_in_range(script.frame_count, 1, FIRST_WINDOW);
        script_deliver(script_take(0));
    }
    expect_ok(stage_finish(xfer));
}

static void a_cancel_among_shared_slots_costs_a_bystander_nothing(void **state)
{
    (void)state;
    connect_over(10 * MILLISECOND, true);
    move(KVF_WRITE, 10 * MILLISECOND);
    kvf_xfer *bystander = post(KVF_WRITE, 1, NULL);
    kvf_xfer *cancelled = post(KVF_WRITE, 0, NULL);
    stage_step();
    assert_true(script.frame_count > (size_t)4 * KVF_MAX_WINDOW);
    expect_ok(kvf_xfer_cancel(cancelled));
    assert_false(describe_xfer(cancelled).fenced);
    seed++;
    kvf_xfer *later = post(KVF_WRITE, 0, NULL);
    while (cross(10 * MILLISECOND)) {
    }
    assert_true(memcmp(ours, theirs, 2 * SHARE) == 0);
    assert_true(describe_xfer(cancelled).fenced);
    assert_int_equal(describe_xfer(bystander).operations, SHARE / FRAME);
    expect_ok(stage_finish(later));
    expect_ok(stage_finish(bystander));
    expect_error(stage_finish(cancelled), KVF_ERR_CANCELED, "cancelled");
}

int test_long_path(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(it_grows_on_a_long_path_if_the_transport_allows_it),
        STAGE_TEST(it_stays_small_on_a_short_path),
        STAGE_TEST(a_cancel_among_shared_slots_costs_a_bystander_nothing),
    };
    seed = 1;
    ours = calloc(2, SHARE);
    theirs = calloc(2, SHARE);
    require(ours && theirs);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    free(ours);
    free(theirs);
    return failed;
}
