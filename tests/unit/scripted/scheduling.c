/* Which of a connection's requests moves next, and how many frames may be in flight. */
#include "scripted/stage.h"
#include "support/fake_clock.h"
#include "sys/clock.h"

/* Moves the same block over and over, so that a request can be larger than the pools. */
static kvf_status create(const char *peer, kvf_op op, size_t bytes, size_t block, int priority,
                         kvf_xfer **xfer_out)
{
    size_t count = bytes / block;
    unsigned char *theirs = strcmp(peer, "target") ? stage.ours + block : stage.theirs;
    struct kvf_desc *descs = calloc(2 * count, sizeof *descs);
    require(descs);
    for (size_t i = 0; i < count; i++) {
        descs[i] = block_at(stage.ours, block);
        descs[count + i] = block_at(theirs, block);
    }
    struct kvf_xfer_opts opts = {.size = sizeof opts, .priority = priority};
    kvf_status status = kvf_xfer_create(stage.initiator, op, KVF_MEM_DRAM, descs, peer,
                                        KVF_MEM_DRAM, descs + count, count, &opts, xfer_out);
    free(descs);
    return status;
}

struct route {
    const char *peer;
    kvf_op op;
    size_t block;
    size_t unit; /* many times what the route has in flight */
};

static const struct route routes[] = {
    {"target", KVF_READ, LARGE / 2, 4 * MIB},     {"target", KVF_WRITE, LARGE / 2, 4 * MIB},
    {"target", KVF_READ, LARGE, 16 * MIB},        {"target", KVF_WRITE, LARGE, 16 * MIB},
    {"initiator", KVF_WRITE, 64 * KIB, 16 * MIB},
};

static kvf_xfer *post(const struct route *route, size_t units, kvf_priority priority)
{
    kvf_xfer *xfer = NULL;
    expect_ok(create(route->peer, route->op, units * route->unit, route->block, priority, &xfer));
    post_xfer(xfer);
    return xfer;
}

/* Lets one frame arrive, and one batch end. */
static void advance(void)
{
    kvf_agent_progress(stage.initiator);
    kvf_agent_progress(stage.target);
    if (script.frame_count)
        script_deliver(script_take(0));
    if (script.batch_count)
        script_complete(KVF_OK);
}

/* Returns how many rounds the request takes from here on, and destroys it. */
static size_t count_rounds(kvf_xfer *xfer)
{
    size_t rounds = 0;
    for (; !describe_xfer(xfer).transfer_ns; rounds++)
        advance();
    expect_ok(stage_finish(xfer));
    return rounds;
}

/* Returns the time of one unit behind others, in percent of its time alone. */
static size_t slowdown(const struct route *route, kvf_priority ours, kvf_priority theirs,
                       size_t other_count)
{
    kvf_xfer *others[4];
    size_t alone = count_rounds(post(route, 1, ours));
    for (size_t i = 0; i < other_count; i++)
        others[i] = post(route, theirs > ours ? 20 : 3, theirs);
    for (int i = 0; i < 20; i++)
        advance();
    size_t shared = count_rounds(post(route, 1, ours));
    for (size_t i = 0; i < other_count; i++)
        assert_int_equal(describe_xfer(others[i]).transfer_ns, 0);
    for (size_t i = 0; i < other_count; i++)
        count_rounds(others[i]);
    return 100 * shared / alone;
}

static void a_request_shares_equally_with_a_larger_one_that_came_first(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        assert_in_range(slowdown(&routes[i], KVF_PRIORITY_NORMAL, KVF_PRIORITY_NORMAL, 1), 160,
                        240);
}

static void a_higher_priority_hardly_waits(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        assert_in_range(slowdown(&routes[i], KVF_PRIORITY_HIGH, KVF_PRIORITY_NORMAL, 4), 90, 135);
        assert_in_range(slowdown(&routes[i], KVF_PRIORITY_NORMAL, KVF_PRIORITY_LOW, 1), 90, 135);
    }
}

static void a_low_priority_does_not_starve(void **state)
{
    (void)state;
    for (size_t i = 1; i < COUNT_OF(routes); i++)
        assert_in_range(slowdown(&routes[i], KVF_PRIORITY_LOW, KVF_PRIORITY_HIGH, 2), 1000, 2200);
}

static void an_unknown_priority_is_refused(void **state)
{
    (void)state;
    kvf_xfer *xfer = NULL;
    expect_error(create("target", KVF_READ, SMALL, SMALL, 2, &xfer), KVF_ERR_INVALID,
                 "2 is not a kvf_priority");
    expect_error(create("target", KVF_READ, SMALL, SMALL, -2, &xfer), KVF_ERR_INVALID,
                 "kvf_priority");
}

/* Plays a link that takes `frame_ns` for each WRITE. Returns how many are in flight in the end. */
static size_t frames_in_flight_at(uint64_t frame_ns)
{
    for (int i = 0; i < 200; i++) {
        stage_step();
        struct script_frame frame = script_take(0);
        fake_clock_advance(frame_ns);
        script_deliver(frame);
        stage_step();
        for (size_t j = script.frame_count; j--;) {
            if (header_load(script.frames[j].data).kind == MESSAGE_ACK)
                script_deliver(script_take(j));
        }
    }
    stage_step();
    return script.frame_count;
}

static void the_window_shrinks_while_frames_queue_and_opens_again(void **state)
{
    (void)state;
    kvf_xfer *bulk = post(&routes[1], 1, KVF_PRIORITY_NORMAL);
    assert_in_range(frames_in_flight_at(20 * MILLISECOND), 4, 6);
    assert_int_equal(frames_in_flight_at(0), script.traits.window - 1);
    count_rounds(bulk);
}

static void the_window_opens_again_on_a_path_whose_rtt_has_grown(void **state)
{
    (void)state;
    kvf_xfer *bulk = post(&routes[1], 1, KVF_PRIORITY_NORMAL);
    for (int round_trip = 0; round_trip < 10; round_trip++) {
        stage_step();
        fake_clock_advance(40 * MILLISECOND);
        while (script.frame_count)
            script_deliver(script_take(0));
        kvf_agent_progress(stage.target);
    }
    stage_step();
    assert_in_range(script.frame_count, script.traits.window - 4, script.traits.window);
    count_rounds(bulk);
}

static void a_read_passes_any_number_of_writes_that_wait_for_a_fence(void **state)
{
    (void)state;
    kvf_xfer *writes[300];
    expect_ok(kvf_xfer_destroy(stage_post(KVF_WRITE, 0, SMALL, SMALL, NULL)));
    for (size_t i = 0; i < COUNT_OF(writes); i++)
        writes[i] = stage_post(KVF_WRITE, 0, LARGE, LARGE, NULL);
    assert_int_equal(script.posts, 0);
    kvf_xfer *read = stage_post(KVF_READ, 0, LARGE, LARGE, NULL);
    assert_int_equal(script.posts, 1);
    count_rounds(read);
    for (size_t i = 0; i < COUNT_OF(writes); i++)
        count_rounds(writes[i]);
}

static void a_failed_put_stops_the_frames_of_its_request_too(void **state)
{
    (void)state;
    static struct kvf_desc descs[2][1000];
    for (size_t i = 0; i < COUNT_OF(descs[0]); i++) {
        descs[0][i] = block_at(stage.ours, i % 2 ? LARGE : LARGE / 2);
        descs[1][i] = block_at(stage.theirs, descs[0][i].length);
    }
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(stage.initiator, KVF_WRITE, KVF_MEM_DRAM, descs[0], "target",
                              KVF_MEM_DRAM, descs[1], COUNT_OF(descs[0]), NULL, &xfer));
    script.failing_post = 2;
    post_xfer(xfer);
    stage_deliver_all();
    stage_settle();
    assert_in_range(describe_xfer(xfer).operations, 1, 2 * KVF_MAX_DIRECT_BLOCKS + 4);
    expect_error(stage_finish(xfer), KVF_ERR_BACKEND,
                 "WRITE to peer 'target' over SCRIPT: the send queue");
}

static void bulk_requests_leave_the_last_batch_to_a_short_one(void **state)
{
    (void)state;
    kvf_xfer *bulk = post(&routes[2], 1, KVF_PRIORITY_NORMAL);
    stage_step();
    size_t batches = script.batch_count;
    kvf_xfer *small = stage_post(KVF_READ, 0, LARGE, LARGE, NULL);
    assert_int_equal(script.batch_count, batches + 1);
    count_rounds(small);
    count_rounds(bulk);
}

int test_scheduling(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(a_request_shares_equally_with_a_larger_one_that_came_first),
        STAGE_TEST(a_higher_priority_hardly_waits),
        STAGE_TEST(a_low_priority_does_not_starve),
        STAGE_TEST(an_unknown_priority_is_refused),
        STAGE_TEST(the_window_shrinks_while_frames_queue_and_opens_again),
        STAGE_TEST(the_window_opens_again_on_a_path_whose_rtt_has_grown),
        STAGE_TEST(a_read_passes_any_number_of_writes_that_wait_for_a_fence),
        STAGE_TEST(a_failed_put_stops_the_frames_of_its_request_too),
        STAGE_TEST(bulk_requests_leave_the_last_batch_to_a_short_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
