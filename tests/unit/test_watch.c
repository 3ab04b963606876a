/* kvf_xfer_watch() and kvf_agent_take_ended(). The frozen peer has no threads, and is never called.
 */
#include "support/testing.h"

#include <poll.h>

#define REQUESTS ((size_t)300)

static kvf_agent *initiator, *target, *frozen;
static char ours[REQUESTS], theirs[REQUESTS];

static int open_agents(void **state)
{
    (void)state;
    initiator = make_agent("initiator", NULL, "TCP", NULL);
    target = make_agent("target", NULL, "TCP", NULL);
    frozen = make_threadless_tcp_agent("frozen");
    register_block(initiator, ours, sizeof ours);
    register_block(target, theirs, sizeof theirs);
    register_block(frozen, theirs, sizeof theirs);
    introduce(target, initiator);
    introduce(frozen, initiator);
    return 0;
}

static int close_agents(void **state)
{
    (void)state;
    kvf_agent_destroy(frozen);
    kvf_agent_destroy(initiator);
    kvf_agent_destroy(target);
    return 0;
}

static kvf_xfer *make_read(const char *peer, size_t index)
{
    return make_xfer(initiator, KVF_READ, block_at(ours + index, 1), peer,
                     block_at(theirs + index, 1));
}

static uint64_t await_tag(void)
{
    struct pollfd ready = {.events = POLLIN};
    expect_ok(kvf_agent_fd(initiator, &ready.fd));
    uint64_t tag;
    while (!kvf_agent_take_ended(initiator, &tag, 1)) {
        require(poll(&ready, 1, TEST_TIMEOUT_MS) == 1);
        kvf_agent_progress(initiator);
    }
    return tag;
}

static size_t count_tags(void)
{
    uint64_t tags[REQUESTS];
    return kvf_agent_take_ended(initiator, tags, COUNT_OF(tags));
}

static void each_post_is_reported_once_and_only_when_it_has_ended(void **state)
{
    (void)state;
    kvf_xfer *xfers[REQUESTS];
    for (size_t i = 0; i < REQUESTS; i++) {
        xfers[i] = make_read(i % 2 ? "frozen" : "target", i);
        post_xfer(xfers[i]);
        expect_ok(kvf_xfer_watch(xfers[i], i));
    }
    for (size_t turn = 0; turn < 10 * REQUESTS; turn++) {
        uint64_t tag = await_tag();
        require(tag < REQUESTS && tag % 2 == 0);
        expect_ok(kvf_xfer_test(xfers[tag]));
        if (turn < 10 * REQUESTS - REQUESTS / 2) {
            post_xfer(xfers[tag]);
            expect_ok(kvf_xfer_watch(xfers[tag], tag));
        }
    }
    assert_int_equal(count_tags(), 0);
    for (size_t i = 0; i < REQUESTS; i++)
        expect_ok(kvf_xfer_destroy(xfers[i]));
    for (size_t i = 1; i < REQUESTS; i += 2)
        assert_int_equal(await_tag(), i);
    assert_int_equal(count_tags(), 0);
}

static void a_request_that_is_not_running_is_reported_at_once(void **state)
{
    (void)state;
    kvf_xfer *xfer = make_read("target", 0);
    expect_ok(kvf_xfer_watch(xfer, 1));
    assert_int_equal(count_tags(), 1);
    expect_ok(run_xfer(xfer));
    assert_int_equal(count_tags(), 0);
    expect_ok(kvf_xfer_watch(xfer, 2));
    assert_int_equal(await_tag(), 2);
    expect_ok(kvf_xfer_destroy(xfer));
    expect_error(kvf_xfer_watch(NULL, 3), KVF_ERR_INVALID, "xfer");
}

static void a_watched_request_keeps_its_tag_and_can_be_waited_for(void **state)
{
    (void)state;
    kvf_xfer *xfer = make_read("frozen", 0);
    expect_ok(kvf_xfer_set_deadline(xfer, 1000));
    post_xfer(xfer);
    expect_ok(kvf_xfer_watch(xfer, 1));
    expect_ok(kvf_xfer_watch(xfer, 2));
    expect_error(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS), KVF_ERR_STALLED, "deadline");
    assert_int_equal(await_tag(), 1);
    assert_int_equal(count_tags(), 0);
    expect_ok(kvf_xfer_destroy(xfer));
}

#define WATCH_TEST(test) cmocka_unit_test_setup_teardown(test, open_agents, close_agents)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WATCH_TEST(each_post_is_reported_once_and_only_when_it_has_ended),
        WATCH_TEST(a_request_that_is_not_running_is_reported_at_once),
        WATCH_TEST(a_watched_request_keeps_its_tag_and_can_be_waited_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
