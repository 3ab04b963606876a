/* What only NICs and a router can show. It runs under rails.sh, where the initiator has rxe1 and
 * rxe2, and the target rxe3 and rxe4. Even paths go from the first to the first. */
#include "support/locking.h"
#include "support/pair.h"
#include "sys/clock.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

static void shell(const char *command)
{
    pid_t child;
    int status;
    char *const arguments[] = {"sh", "-ec", (char *)command, NULL};
    require(posix_spawnp(&child, "sh", NULL, NULL, arguments, environ) == 0);
    require(waitpid(child, &status, 0) == child && status == 0);
}

static uint64_t link_bytes(int nic, const char *direction)
{
    char text[128];
    snprintf(text, sizeof text, "/sys/class/net/v%d/statistics/%s_bytes", nic, direction);
    return read_number(text);
}

static uint64_t received_by(int nic)
{
    return link_bytes(nic, "rx");
}

static int first_nic_of(enum end end)
{
    return end == HERE ? 1 : 3;
}

static void the_nics_carry_the_payload_once_between_them(void **state)
{
    struct pair *pair = *state;
    for (int round = 0; round < 4; round++) {
        kvf_op op = round % 2 ? KVF_WRITE : KVF_READ;
        size_t block = round < 2 ? SMALL : LARGE;
        int nic = first_nic_of(destination_of(op));
        pair_fill_random(pair, source_of(op), POOL_BYTES, (uint64_t)round);
        uint64_t before[] = {received_by(nic), received_by(nic + 1)};
        kvf_xfer *xfer = pair_xfer(pair, op, 0, POOL_BYTES, block);
        expect_ok(run_xfer(xfer));
        uint64_t carried[] = {received_by(nic) - before[0], received_by(nic + 1) - before[1]};
        print_message("%zu B blocks: the two NICs took %zu and %zu bytes\n", block,
                      (size_t)carried[0], (size_t)carried[1]);
        assert_in_range(carried[0] + carried[1], POOL_BYTES, POOL_BYTES * 3 / 2);
        assert_true(carried[0] > POOL_BYTES / 50 && carried[1] > POOL_BYTES / 50);
        assert_int_equal(describe_xfer(xfer).direct_bytes, block == LARGE ? POOL_BYTES : 0);
        expect_route(pair, xfer, block);
        expect_same_start(pair, POOL_BYTES);
        expect_ok(kvf_xfer_destroy(xfer));
    }
}

static void await_bytes(int nic, uint64_t least)
{
    for (int waited = 0; received_by(nic) < least; waited += 2, sleep_ms(2))
        assert_true(waited < TEST_TIMEOUT_MS);
}

/* The router holds the second rail's packets for longer than the request takes without them. */
static void a_delayed_original_never_lands_after_done(void **state)
{
    struct pair *pair = *state;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        enum end end = destination_of(op);
        int slow_nic = first_nic_of(end) + 1;
        char command[128];
        expect_ok(pair_move(pair, op, 0, 2 * MIB, LARGE));
        snprintf(command, sizeof command,
                 "tc -netns router qdisc add dev r%d root netem delay 8s limit 100000", slow_nic);
        shell(command);
        uint64_t before = received_by(slow_nic);

        /* Path selection may keep a whole request on the first rail. */
        int sending_nic = first_nic_of(source_of(op)) + 1;
        uint64_t sent_before = link_bytes(sending_nic, "tx");
        for (uint64_t attempt = 1; link_bytes(sending_nic, "tx") < sent_before + LARGE; attempt++) {
            assert_true(attempt < 20);
            pair_fill_random(pair, source_of(op), 2 * MIB, attempt);
            expect_ok(pair_move(pair, op, 0, 2 * MIB, LARGE));
            expect_same_start(pair, 2 * MIB);
        }
        pair_fill(pair, end, 0, 2 * MIB, 7);
        await_bytes(slow_nic, before + LARGE);
        sleep_ms(1000);
        assert_int_equal(pair_count(pair, end, 0, 2 * MIB, 7), 2 * MIB);

        snprintf(command, sizeof command, "tc -netns router qdisc del dev r%d root", slow_nic);
        shell(command);
        expect_ok(kvf_peer_remove(pair->agent, "target"));
        target_introduce(&pair->target, pair->agent);
    }
}

/* Returns false if the request ended before the link did, which a busy machine allows. */
static bool cut_a_link_under_a_request(struct pair *pair, kvf_op op, int nic, uint64_t seed)
{
    pair_fill_random(pair, source_of(op), POOL_BYTES, seed);
    kvf_xfer *xfer = pair_xfer(pair, op, 0, POOL_BYTES, LARGE);
    uint64_t before = received_by(nic);
    post_xfer(xfer);
    while (received_by(nic) < before + LARGE && !describe_xfer(xfer).transfer_ns)
        sleep_ms(2);
    target_freeze(&pair->target); /* or the request would always end first */
    shell("ip -netns router link set r2 down");
    bool was_running = kvf_xfer_test(xfer) == KVF_IN_PROGRESS;
    target_thaw(&pair->target);
    expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    expect_same_start(pair, POOL_BYTES);
    expect_ok(kvf_xfer_destroy(xfer));
    return was_running;
}

static void mend_the_link_and_await_its_use(struct pair *pair, kvf_op op, int nic)
{
    shell("ip -netns router link set r2 up");
    uint64_t before = received_by(nic);
    for (uint64_t deadline = deadline_after_ms(TEST_TIMEOUT_MS); received_by(nic) < before + MIB;) {
        assert_true(clock_ns() < deadline);
        expect_ok(pair_move(pair, op, 0, MIB, LARGE));
    }
}

static void a_request_outlives_a_nic_which_is_used_again_once_it_is_back(void **state)
{
    struct pair *pair = *state;
    uint64_t attempts = 0;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        int nic = first_nic_of(destination_of(op)) + 1;
        for (bool was_cut = false; !was_cut;) {
            assert_true(++attempts < 20);
            was_cut = cut_a_link_under_a_request(pair, op, nic, attempts);
            mend_the_link_and_await_its_use(pair, op, nic);
        }
    }
}

/* On Soft-RoCE, a UC QP that misses a packet inside a write receives nothing more. */
static void a_request_outlives_a_burst_of_loss_on_every_path(void **state)
{
    struct pair *pair = *state;
    expect_ok(pair_move(pair, KVF_WRITE, 0, 2 * MIB, LARGE));
    pair_fill_random(pair, HERE, POOL_BYTES, 1);
    kvf_xfer *xfer = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, LARGE);
    shell("for n in 3 4; do tc -netns router qdisc add dev r$n root netem loss 25%; done");
    post_xfer(xfer);
    sleep_ms(2000);
    shell("for n in 3 4; do tc -netns router qdisc del dev r$n root; done");
    expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    expect_same_start(pair, POOL_BYTES);
    expect_ok(kvf_xfer_destroy(xfer));
}

/* On a busy machine, a short stall timeout may pass for no fault at all. */
static kvf_status finish_despite_stalls(kvf_xfer *xfer)
{
    uint64_t deadline = deadline_after_ms(TEST_TIMEOUT_MS);
    kvf_status status = kvf_xfer_wait(xfer, TEST_TIMEOUT_MS);
    while (status == KVF_ERR_STALLED && clock_ns() < deadline)
        status = run_xfer(xfer);
    return status;
}

/* Until the target has run, nothing has shut the queue pairs that the first WRITE took. */
static void other_workers_wait_until_a_broken_connection_is_shut(void **state)
{
    struct pair pair = *(struct pair *)*state;
    struct setup two_workers = *pair.setup;
    two_workers.params[1] = (struct kvf_param){"num_threads", "1"};
    two_workers.params[2] = (struct kvf_param){"split_batch_size", "4"};
    pair.agent = setup_agent(&two_workers, "initiator", 3000);
    pair_register(&pair, HERE, 0, MIB);
    target_introduce(&pair.target, pair.agent);
    kvf_xfer *first = pair_xfer(&pair, KVF_WRITE, 0, LARGE, LARGE);
    kvf_xfer *second = pair_xfer(&pair, KVF_WRITE, 0, 8 * LARGE, LARGE);
    post_xfer(first);
    expect_ok(finish_despite_stalls(first));
    post_xfer(second);
    expect_ok(finish_despite_stalls(second));
    assert_int_not_equal(describe_xfer(first).worker, describe_xfer(second).worker);

    target_freeze(&pair.target);
    expect_error(run_xfer(first), KVF_ERR_STALLED, "no progress");
    pair_fill(&pair, HERE, 0, 8 * LARGE, 7);
    post_xfer(second);
    sleep_ms(300);
    size_t early = pair_count(&pair, THERE, 0, 8 * LARGE, 7);
    target_thaw(&pair.target);
    assert_int_equal(early, 0);
    expect_ok(finish_despite_stalls(second));
    expect_same_start(&pair, 8 * LARGE);
    expect_ok(kvf_xfer_destroy(first));
    expect_ok(kvf_xfer_destroy(second));
    kvf_agent_destroy(pair.agent);
}

static void nics_that_cannot_reach_each_other_give_way_to_udp(void **state)
{
    struct pair *pair = *state;
    shell("for n in 3 4; do tc -netns router qdisc add dev r$n root netem loss 100%; done");
    kvf_xfer *xfer = pair_xfer(pair, KVF_WRITE, 0, MIB, LARGE);
    capture_log();
    kvf_status status = run_xfer(xfer);
    const char *log = captured_log();
    shell("for n in 3 4; do tc -netns router qdisc del dev r$n root; done");
    expect_ok(status);
    expect_text(log, "over UDP, though both hosts have RDMA NICs");
    expect_text(describe_xfer(xfer).route_reason, "which the RDMA NICs cannot reach");
    expect_same_start(pair, MIB);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_low_limit_on_locked_memory_is_named(void **state)
{
    (void)state;
    static char memory[24 * MIB];
    unsetenv("KVFERRY_SPRAY_DEVICES");
    limit_locked_memory(20 * MIB);
    capture_log();
    kvf_agent *agent = make_agent("all NICs", NULL, "SPRAY", PARAMS({"wire", "auto"}));
    const char *log = captured_log();
    expect_text(log, "SPRAY uses UDP");
    expect_text(log, "ulimit -l");
    register_block(agent, memory, sizeof memory);
    kvf_agent_destroy(agent);

    setenv("KVFERRY_CPUS", "8", 1); /* for two workers, whose queues do not fit */
    const struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
    expect_ok(kvf_agent_create("many cores", &opts, &agent));
    expect_error(kvf_agent_add_backend(agent, "SPRAY", &(struct kvf_param){"devices", "rxe1"}, 1),
                 KVF_ERR_BACKEND, "need 32 MiB of locked memory");
    kvf_agent_destroy(agent);
    unsetenv("KVFERRY_CPUS");

    agent = make_agent("one NIC", NULL, "SPRAY", PARAMS({"devices", "rxe1"}));
    const struct kvf_desc region = block_at(memory, sizeof memory);
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, &region, 1, NULL), KVF_ERR_BACKEND,
                 "ulimit -l");
    register_block(agent, memory, MIB);
    kvf_agent_destroy(agent);
    limit_locked_memory(RLIM_INFINITY);
}

static void a_peer_without_nics_is_reached_by_udp_unless_that_is_forbidden(void **state)
{
    (void)state;
    static char memory[2][LARGE];
    setenv("KVFERRY_SAME_HOST", "0", 1);
    kvf_agent *plain = make_agent("plain", NULL, "SPRAY", PARAMS({"wire", "udp"}));
    register_block(plain, memory[0], LARGE);
    for (int forbidden = 0; forbidden < 2; forbidden++) {
        kvf_agent *agent =
            make_agent("with NICs", NULL, "SPRAY", PARAMS({"wire", forbidden ? "uc" : "auto"}));
        register_block(agent, memory[1], LARGE);
        introduce(plain, agent);
        kvf_xfer *xfer = make_xfer(agent, KVF_READ, block_at(memory[1], LARGE), "plain",
                                   block_at(memory[0], LARGE));
        if (forbidden) {
            expect_error(run_xfer(xfer), KVF_ERR_MISMATCH, "the peer uses no RDMA NIC");
        } else {
            expect_ok(run_xfer(xfer));
            expect_text(describe_xfer(xfer).route_reason, "which has no RDMA NIC");
        }
        expect_ok(kvf_xfer_destroy(xfer));
        kvf_agent_destroy(agent);
    }
    kvf_agent_destroy(plain);
}

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    const struct CMUnitTest on_each_wire[] = {
        PAIR_TEST(the_nics_carry_the_payload_once_between_them),
        PAIR_TEST(a_delayed_original_never_lands_after_done),
        PAIR_TEST(a_request_outlives_a_nic_which_is_used_again_once_it_is_back),
    };
    const struct CMUnitTest once[] = {
        PAIR_TEST(a_request_outlives_a_burst_of_loss_on_every_path),
        PAIR_TEST(other_workers_wait_until_a_broken_connection_is_shut),
        PAIR_TEST(nics_that_cannot_reach_each_other_give_way_to_udp),
        cmocka_unit_test(a_low_limit_on_locked_memory_is_named),
        cmocka_unit_test(a_peer_without_nics_is_reached_by_udp_unless_that_is_forbidden),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    pair_setup = setup_named("spray_uc");
    int failed = cmocka_run_group_tests_name("UC", on_each_wire, NULL, NULL);
    pair_setup = setup_named("spray_rc");
    failed += cmocka_run_group_tests_name("RC", on_each_wire, NULL, NULL);
    pair_setup = setup_named("spray_uc");
    return failed + cmocka_run_group_tests(once, NULL, NULL);
}
