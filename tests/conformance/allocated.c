/* What only requests with allocated memory can show. */
#include "conformance/suites.h"
#include "support/pair.h"

#include <sys/prctl.h>
#include <unistd.h>

static bool is_allocated(const struct pair *pair, enum end end)
{
    return pair->setup->memory[end] == POOL_ALLOCATED;
}

/* A process that maps a pool of another's leaves it out of its core dumps, and so can be told. */
static bool maps_a_peers_pool(pid_t pid)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/smaps", pid);
    FILE *smaps = fopen(line, "r");
    require(smaps);
    bool is_ours = false;
    bool found = false;
    while (fgets(line, sizeof line, smaps)) {
        is_ours |= strstr(line, "memfd:kvferry") != NULL;
        if (strncmp(line, "VmFlags", strlen("VmFlags")) == 0) {
            found |= is_ours && strstr(line, " dd");
            is_ours = false;
        }
    }
    fclose(smaps);
    return found;
}

static bool is_mapped(const struct pair *pair, enum end owner)
{
    return maps_a_peers_pool(owner == HERE ? pair->target.pid : getpid());
}

/* Repeats the request until each allocated pool is mapped. */
static kvf_xfer *make_warm_xfer(struct pair *pair, kvf_op op)
{
    kvf_xfer *xfer = pair_xfer(pair, op, 0, POOL_BYTES, LARGE);
    for (int runs = 0; runs < 3 || describe_xfer(xfer).direct_bytes < POOL_BYTES; runs++) {
        assert_true(runs < 1000);
        expect_ok(run_xfer(xfer));
        pair_idle(pair, 5);
    }
    assert_int_equal(describe_xfer(xfer).route, KVF_ROUTE_MAPPED);
    for (enum end end = HERE; end <= THERE; end++)
        assert_int_equal(is_mapped(pair, end), is_allocated(pair, end));
    pair_refill(pair);
    return xfer;
}

static void a_frozen_target_holds_up_only_what_it_alone_can_copy(void **state)
{
    struct pair *pair = pair_of_processes(state);
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        kvf_xfer *xfer = make_warm_xfer(pair, op);
        target_freeze(&pair->target);
        post_xfer(xfer);
        if (is_allocated(pair, THERE))
            expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
        else
            assert_int_equal(kvf_xfer_wait(xfer, 200), KVF_IN_PROGRESS);
        target_thaw(&pair->target);
        expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
        assert_int_equal(
            pair_count(pair, destination_of(op), 0, POOL_BYTES, op == KVF_READ ? THEIRS : OURS),
            POOL_BYTES);
        expect_ok(kvf_xfer_destroy(xfer));
    }
}

/* The last byte of a block is not its first to land, so the target is likely to be copying. */
static void freeze_once_started(struct pair *pair, kvf_xfer *xfer, kvf_op op)
{
    const volatile unsigned char *byte = pair_pool(pair, destination_of(op))->view + LARGE - 1;
    post_xfer(xfer);
    while (*byte != (op == KVF_READ ? THEIRS : OURS))
        assert_true(kvf_xfer_test(xfer) >= KVF_OK);
    target_freeze(&pair->target);
}

static void a_target_that_froze_while_copying_leaves_a_released_buffer_alone(void **state)
{
    struct pair *pair = pair_of_processes(state);
    for (int round = 0; round < 6; round++) {
        kvf_op op = round % 2 ? KVF_WRITE : KVF_READ;
        kvf_xfer *xfer = make_warm_xfer(pair, op);
        freeze_once_started(pair, xfer, op);
        expect_ok(kvf_xfer_destroy(xfer));
        pair_fill(pair, HERE, 0, POOL_BYTES, 7);
        target_thaw(&pair->target);
        expect_ok(kvf_notification_send(pair->agent, "target", "after", 5, NULL));
        expect_message(pair, "after", 5);
        assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, 7), POOL_BYTES);
        assert_int_equal(pair_count(pair, THERE, 0, POOL_BYTES, 7), 0);
    }
}

static void deregistering_waits_until_the_peer_has_unmapped(void **state)
{
    struct pair *pair = pair_of_processes(state);
    expect_ok(kvf_xfer_destroy(make_warm_xfer(pair, KVF_READ)));
    if (is_allocated(pair, HERE)) {
        target_freeze(&pair->target);
        expect_error(pair_deregister(pair, HERE, 0, POOL_BYTES), KVF_ERR_BUSY, "has it mapped");
        target_thaw(&pair->target);
    }
    for (enum end end = HERE; end <= THERE; end++) {
        expect_ok(pair_deregister(pair, end, 0, POOL_BYTES));
        assert_false(is_mapped(pair, end));
    }
}

static void a_dead_or_removed_target_holds_up_no_deregistration(void **state)
{
    struct pair *pair = pair_of_processes(state);
    expect_ok(kvf_xfer_destroy(make_warm_xfer(pair, KVF_WRITE)));
    target_freeze(&pair->target);
    expect_ok(kvf_peer_remove(pair->agent, "target"));
    expect_ok(pair_deregister(pair, HERE, 0, POOL_BYTES));

    target_thaw(&pair->target);
    pair_register(pair, HERE, 0, POOL_BYTES);
    target_introduce(&pair->target, pair->agent);
    expect_ok(kvf_xfer_destroy(make_warm_xfer(pair, KVF_WRITE)));
    target_kill(&pair->target);
    expect_ok(pair_deregister(pair, HERE, 0, POOL_BYTES));
}

/* Each of these ends in its post, so that nothing ever polls. */
static void a_stream_of_short_requests_notices_the_targets_death(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = pair_xfer(pair, KVF_WRITE, 0, SMALL, SMALL);
    expect_ok(run_xfer(xfer));
    target_kill(&pair->target);
    kvf_status status = KVF_OK;
    for (int runs = 0; !status && runs < 1000000; runs++)
        status = run_xfer(xfer);
    assert_int_equal(status, KVF_ERR_DISCONNECTED);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_part_of_an_allocation_is_never_mapped(void **state)
{
    struct pair *pair = pair_of_processes(state);
    for (enum end end = HERE; end <= THERE; end++) {
        expect_ok(pair_deregister(pair, end, 0, POOL_BYTES));
        pair_register(pair, end, 0, POOL_BYTES - 1);
    }
    target_introduce(&pair->target, pair->agent);
    kvf_xfer *xfer = pair_xfer(pair, KVF_READ, 0, POOL_BYTES / 2, LARGE);
    expect_ok(run_xfer(xfer));
    assert_int_equal(describe_xfer(xfer).route, KVF_ROUTE_SHARED_MEMORY);
    assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, THEIRS), POOL_BYTES / 2);
    assert_false(is_mapped(pair, HERE) || is_mapped(pair, THERE));
    expect_ok(kvf_xfer_destroy(xfer));
}

static void read_only_memory_is_never_mapped(void **state)
{
    struct pair *pair = pair_of_processes(state);
    struct kvf_desc all = pair_block(pair, HERE, 0, POOL_BYTES);
    struct kvf_register_opts opts = {.size = sizeof opts, .flags = KVF_REGISTER_READ_ONLY};
    expect_ok(pair_deregister(pair, HERE, 0, POOL_BYTES));
    expect_ok(kvf_memory_register(pair->agent, KVF_MEM_DRAM, &all, 1, &opts));
    expect_ok(pair_move(pair, KVF_WRITE, 0, POOL_BYTES, LARGE));
    pair_fill(pair, THERE, 0, POOL_BYTES, THEIRS);
    expect_ok(target_pull(&pair->target, pair->agent, "initiator", all));
    assert_int_equal(pair_count(pair, THERE, 0, POOL_BYTES, OURS), POOL_BYTES);
    assert_false(is_mapped(pair, HERE));
}

static void a_revoked_peer_gives_our_memory_back_and_gets_it_no_more(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = make_warm_xfer(pair, KVF_READ);
    expect_ok(kvf_peer_revoke(pair->agent, "target", TEST_TIMEOUT_MS));
    assert_false(is_mapped(pair, HERE));
    expect_ok(run_xfer(xfer));
    assert_false(is_mapped(pair, HERE));
    assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, THEIRS), POOL_BYTES);
    expect_ok(kvf_xfer_destroy(xfer));
}

static int open_without_huge_pages(void **state)
{
    require(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
    return pair_open(state);
}

static int close_with_huge_pages(void **state)
{
    require(prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0) == 0);
    return pair_close(state);
}

static void no_request_waits_for_small_pages_to_be_mapped(void **state)
{
    struct pair *pair = pair_of_processes(state);
    kvf_xfer *xfer = pair_xfer(pair, KVF_READ, 0, POOL_BYTES, LARGE);
    expect_ok(run_xfer(xfer));
    expect_text(describe_xfer(xfer).route_reason, "still being mapped");
    assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, THEIRS), POOL_BYTES);
    expect_ok(kvf_xfer_destroy(xfer));
    expect_ok(kvf_xfer_destroy(make_warm_xfer(pair, KVF_READ)));
}

int test_allocated(void)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(a_frozen_target_holds_up_only_what_it_alone_can_copy),
        PAIR_TEST(a_target_that_froze_while_copying_leaves_a_released_buffer_alone),
        PAIR_TEST(deregistering_waits_until_the_peer_has_unmapped),
        PAIR_TEST(a_dead_or_removed_target_holds_up_no_deregistration),
        PAIR_TEST(a_stream_of_short_requests_notices_the_targets_death),
        PAIR_TEST(a_part_of_an_allocation_is_never_mapped),
        PAIR_TEST(read_only_memory_is_never_mapped),
        PAIR_TEST(a_revoked_peer_gives_our_memory_back_and_gets_it_no_more),
        cmocka_unit_test_setup_teardown(no_request_waits_for_small_pages_to_be_mapped,
                                        open_without_huge_pages, close_with_huge_pages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
