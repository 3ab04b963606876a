#include "fleet.h"
#include "support/target.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_DESCRIPTORS 512

/* Returns how many connections were cut. All are found first, so that their replacements are
 * spared. */
static size_t cut_all_connections(void)
{
    int found[MAX_DESCRIPTORS];
    size_t found_count = 0;
    for (int fd = STDERR_FILENO + 1; fd < MAX_DESCRIPTORS; fd++) {
        struct sockaddr_storage peer;
        if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0)
            found[found_count++] = fcntl(fd, F_DUPFD_CLOEXEC, MAX_DESCRIPTORS);
    }
    size_t cut_count = 0;
    for (size_t i = 0; i < found_count; i++) {
        if (found[i] < 0)
            continue;
        cut_count += shutdown(found[i], SHUT_RDWR) == 0;
        close(found[i]);
    }
    return cut_count;
}

static kvf_status check_target(const struct neighbours *both)
{
    return kvf_peer_check(both->initiator, "b", KVF_MEM_DRAM, NULL, 0);
}

static void the_next_request_reconnects_by_itself(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(plain_agent("a"), plain_agent("b"));
    kvf_xfer *prepared = make_pool_xfer(&both, KVF_WRITE);
    expect_ok(run_xfer(prepared));
    if (cut_all_connections())
        eventually(check_target(&both) == KVF_ERR_DISCONNECTED);
    expect_ok(run_xfer(prepared));
    assert_int_equal(describe_xfer(prepared).route, route->large_route);
    expect_ok(check_target(&both));
    expect_ok(kvf_xfer_destroy(prepared));
    neighbours_move(&both, NULL);
    neighbours_close(&both);
}

static void trying_a_dead_peer_again_and_again_leaks_nothing(void **state)
{
    (void)state;
    static const char *const transports[] = {NULL, "all", "^sysv", "tcp,sm", "cma,tcp"};
    static char ours;
    struct target dead = target_start(route, "dead");
    expect_ok(target_register(&dead, 0, 1));
    kvf_agent *agents[COUNT_OF(transports)];
    for (size_t i = 0; i < COUNT_OF(agents); i++) {
        agents[i] = agent_with("a", "UCX_TLS", transports[i]);
        register_block(agents[i], &ours, 1);
        target_introduce(&dead, agents[i]);
    }
    target_kill(&dead);
    for (size_t i = 0; i < COUNT_OF(agents); i++) {
        kvf_xfer *xfer = make_xfer(agents[i], KVF_READ, block_at(&ours, 1), "dead",
                                   pool_block(&dead.pool, 0, 1));
        size_t ceiling = count_files("/proc/self/fd") + 4;
        for (int attempt = 0; attempt < 10; attempt++)
            expect_error(run_xfer(xfer), KVF_ERR_DISCONNECTED, "peer 'dead'");
        eventually(count_files("/proc/self/fd") <= ceiling);
        expect_ok(kvf_xfer_destroy(xfer));
        kvf_agent_destroy(agents[i]);
    }
    target_stop(&dead);
}

static void notifications_keep_their_order_when_a_peer_is_removed_and_added(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(plain_agent("a"), plain_agent("b"));
    const size_t rounds = 4;
    for (size_t round = 0; round < rounds; round++) {
        expect_ok(kvf_notification_send(both.initiator, "b", both.ours,
                                        NEIGHBOUR_BYTES >> (4 * round), NULL));
        expect_ok(kvf_peer_remove(both.initiator, "b"));
        introduce(both.target, both.initiator);
    }
    for (size_t round = 0; round < rounds; round++)
        expect_notification(both.target, "a", both.ours, NEIGHBOUR_BYTES >> (4 * round));
    neighbours_close(&both);
}

static void notifications_on_a_broken_connection_arrive_once_and_in_order(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(plain_agent("a"), plain_agent("b"));
    const size_t count = 100;
    const size_t shortest = 16 * KIB;
    neighbours_move(&both, NULL);
    for (size_t i = 0; i < count; i++)
        expect_ok(kvf_notification_send(both.initiator, "b", both.ours, shortest + i, NULL));
    cut_all_connections();
    for (size_t i = 0; i < count; i++)
        expect_notification(both.target, "a", both.ours, shortest + i);
    expect_no_notification(both.target);
    neighbours_close(&both);
}

static void notifications_outlive_a_connection_that_breaks_before_its_handshake(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(threadless_agent("a"), threadless_agent("b"));
    const size_t count = 3;
    for (size_t i = 0; i < count; i++)
        expect_ok(kvf_notification_send(both.initiator, "b", both.ours, i, NULL));
    kvf_agent_progress(both.initiator);
    cut_all_connections();
    for (size_t i = 0; i < count; i++) {
        struct kvf_notification *notification = NULL;
        eventually((kvf_agent_progress(both.initiator),
                    kvf_notification_receive(both.target, 0, &notification), notification));
        assert_int_equal(notification->length, i);
        kvf_free(notification);
    }
    expect_no_notification(both.target);
    neighbours_close(&both);
}

static void agents_may_close_at_once_with_data_unsent_both_ways(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(plain_agent("a"), plain_agent("b"));
    struct neighbours back = {both.target, both.initiator, both.theirs, both.ours};
    introduce(both.initiator, both.target);
    neighbours_move(&both, NULL);
    kvf_xfer *xfers[32];
    for (size_t i = 0; i < COUNT_OF(xfers); i++) {
        xfers[i] = make_pool_xfer(i % 2 ? &both : &back, KVF_WRITE);
        post_xfer(xfers[i]);
    }
    neighbours_close(&both);
    for (size_t i = 0; i < COUNT_OF(xfers); i++) {
        assert_int_not_equal(kvf_xfer_test(xfers[i]), KVF_IN_PROGRESS);
        expect_ok(kvf_xfer_destroy(xfers[i]));
    }
}

/* Drives an agent that has no threads, until another's request has ended. */
static kvf_status serve_until_ended(kvf_agent *threadless, kvf_xfer *xfer)
{
    kvf_status status;
    eventually((kvf_agent_progress(threadless), status = kvf_xfer_test(xfer)) != KVF_IN_PROGRESS);
    return status;
}

static void a_deadline_ends_its_own_request_and_no_other(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(plain_agent("a"), threadless_agent("b"));
    kvf_xfer *unhurried = make_pool_xfer(&both, KVF_READ);
    kvf_xfer *hurried = make_pool_xfer(&both, KVF_WRITE);
    expect_ok(kvf_xfer_set_deadline(hurried, 30));
    /* Too long to leave before the data has arrived. */
    expect_ok(kvf_xfer_set_notification(hurried, both.ours, NEIGHBOUR_BYTES / 2));
    for (int connected = 0; connected < 2; connected++) {
        post_xfer(unhurried);
        post_xfer(hurried);
        expect_error(kvf_xfer_set_deadline(unhurried, 1), KVF_ERR_ACTIVE, "still running");
        /* Describing, unlike testing, does none of the worker's work. */
        eventually(describe_xfer(hurried).transfer_ns);
        expect_error(kvf_xfer_test(hurried), KVF_ERR_STALLED, "'b' over");
        expect_text(kvf_last_error(), "deadline of 30 ms");
        assert_true(describe_xfer(hurried).transfer_ns >= 30000000);
        assert_int_equal(kvf_xfer_test(unhurried), KVF_IN_PROGRESS);
        expect_ok(serve_until_ended(both.target, unhurried));
        eventually((kvf_agent_progress(both.target), describe_xfer(hurried).fenced));
    }
    expect_no_notification(both.target);

    const int64_t endless[] = {-1, TEST_TIMEOUT_MS, INT64_MAX};
    for (size_t i = 0; i < COUNT_OF(endless); i++) {
        expect_ok(kvf_xfer_set_deadline(hurried, endless[i]));
        post_xfer(hurried);
        assert_int_equal(kvf_xfer_wait(hurried, 150), KVF_IN_PROGRESS);
        expect_ok(serve_until_ended(both.target, hurried));
    }
    expect_ok(kvf_xfer_destroy(hurried));
    expect_ok(kvf_xfer_destroy(unhurried));
    neighbours_close(&both);
}

/* Only where RMA does the writing must the initiator take part. */
static void revoke_initiator(const struct neighbours *both)
{
    if (route->large_route == KVF_ROUTE_DIRECT)
        eventually((kvf_agent_progress(both->initiator), kvf_peer_revoke(both->target, "a", 0)) !=
                   KVF_ERR_BUSY);
    expect_ok(kvf_peer_revoke(both->target, "a", 0));
}

static void a_revoked_peers_writes_never_land_and_others_go_on(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(threadless_agent("a"), threadless_agent("b"));
    struct neighbours other = neighbours_join(&both, plain_agent("c"));
    kvf_xfer *xfer = make_pool_xfer(&both, KVF_WRITE);
    post_xfer(xfer);
    expect_ok(serve_until_ended(both.target, xfer));

    /* The initiator's frames or puts are on their way, and it does not answer. */
    post_xfer(xfer);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    if (route->large_route == KVF_ROUTE_DIRECT) {
        expect_error(kvf_peer_revoke(both.target, "a", 0), KVF_ERR_BUSY, "hardware");
    }
    revoke_initiator(&both);
    memset(both.theirs, THEIRS, NEIGHBOUR_BYTES);
    /* The NIC may have finished it before the initiator heard. */
    if (serve_until_ended(both.target, xfer) != KVF_OK || route->large_route != KVF_ROUTE_DIRECT)
        expect_error(kvf_xfer_test(xfer), KVF_ERR_DISCONNECTED, "revoked");
    expect_ok(kvf_notification_send(both.initiator, "b", "psst", 4, NULL));
    post_xfer(xfer);
    expect_error(serve_until_ended(both.target, xfer), KVF_ERR_DISCONNECTED,
                 "the access of 'a' has been revoked");
    expect_ok(kvf_peer_admit(both.target, "a"));
    expect_no_notification(both.target);
    expect_nothing_moved(&both);

    post_xfer(xfer);
    expect_ok(serve_until_ended(both.target, xfer));
    assert_int_equal(describe_xfer(xfer).route, route->large_route);
    expect_ok(kvf_xfer_destroy(xfer));

    revoke_initiator(&both);
    xfer = make_pool_xfer(&other, KVF_WRITE);
    post_xfer(xfer);
    expect_ok(serve_until_ended(both.target, xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_agent_destroy(other.initiator);
    neighbours_close(&both);
}

/* Removing it ends its connection, so revoking has nothing to wait for. */
static void a_revoked_peer_that_was_removed_while_frozen_writes_nothing_more(void **state)
{
    (void)state;
    struct neighbours both = neighbours_open(threadless_agent("a"), plain_agent("b"));
    struct neighbours other = neighbours_join(&both, plain_agent("c"));
    introduce(both.initiator, both.target);
    kvf_xfer *frozen = make_pool_xfer(&both, KVF_WRITE);
    kvf_xfer *bystander = make_pool_xfer(&other, KVF_WRITE);
    expect_ok(run_xfer(frozen));
    expect_ok(run_xfer(bystander));

    post_xfer(frozen);
    (void)kvf_xfer_test(frozen); /* posts its puts */
    expect_ok(kvf_peer_remove(both.target, "a"));
    expect_ok(kvf_peer_revoke(both.target, "a", 0));
    memset(both.theirs, THEIRS, NEIGHBOUR_BYTES);
    assert_int_not_equal(kvf_xfer_wait(frozen, TEST_TIMEOUT_MS), KVF_IN_PROGRESS);
    assert_int_equal(run_xfer(frozen), KVF_ERR_DISCONNECTED);
    expect_nothing_moved(&both);

    expect_ok(run_xfer(bystander));
    assert_int_equal(describe_xfer(bystander).route, route->large_route);
    assert_int_equal(count_bytes(both.theirs, NEIGHBOUR_BYTES, OURS), NEIGHBOUR_BYTES);
    expect_ok(kvf_xfer_destroy(bystander));
    expect_ok(kvf_xfer_destroy(frozen));
    kvf_agent_destroy(other.initiator);
    neighbours_close(&both);
}

static void revoking_takes_any_name_but_a_bad_one(void **state)
{
    (void)state;
    char endless[KVF_MAX_NAME_BYTES + 2] = "";
    memset(endless, 'x', sizeof endless - 1);
    kvf_agent *agent = plain_agent("a");
    expect_ok(kvf_peer_admit(agent, "unknown"));
    expect_ok(kvf_peer_revoke(agent, "unknown", -1));
    expect_ok(kvf_peer_revoke(agent, "unknown", -1));
    expect_error(kvf_peer_revoke(agent, "a", 0), KVF_ERR_INVALID, "own");
    expect_error(kvf_peer_revoke(agent, "", 0), KVF_ERR_INVALID, "empty");
    expect_error(kvf_peer_revoke(agent, endless, 0), KVF_ERR_LIMIT, "255");
    expect_error(kvf_peer_admit(agent, NULL), KVF_ERR_INVALID, "NULL");
    expect_error(kvf_peer_revoke(NULL, "b", 0), KVF_ERR_INVALID, "NULL");
    expect_error(kvf_xfer_set_deadline(NULL, 1), KVF_ERR_INVALID, "NULL");
    kvf_agent_close(agent);
    expect_error(kvf_peer_revoke(agent, "b", 0), KVF_ERR_CLOSED, "closed");
    kvf_agent_destroy(agent);
}

int test_recovery(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_next_request_reconnects_by_itself),
        cmocka_unit_test(trying_a_dead_peer_again_and_again_leaks_nothing),
        cmocka_unit_test(notifications_keep_their_order_when_a_peer_is_removed_and_added),
        cmocka_unit_test(notifications_on_a_broken_connection_arrive_once_and_in_order),
        cmocka_unit_test(notifications_outlive_a_connection_that_breaks_before_its_handshake),
        cmocka_unit_test(agents_may_close_at_once_with_data_unsent_both_ways),
        cmocka_unit_test(a_deadline_ends_its_own_request_and_no_other),
        cmocka_unit_test(a_revoked_peers_writes_never_land_and_others_go_on),
        cmocka_unit_test(a_revoked_peer_that_was_removed_while_frozen_writes_nothing_more),
        cmocka_unit_test(revoking_takes_any_name_but_a_bad_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
