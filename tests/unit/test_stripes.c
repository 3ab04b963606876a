/* Workers that grow with the CPUs, and requests that are striped over them. */
#include "support/pair.h"

static void workers_grow_with_the_cpus_unless_their_number_is_given(void **state)
{
    (void)state;
    static const struct {
        const char *cpus, *given;
        unsigned workers;
    } cases[] = {{"1", NULL, 1},   {"7", NULL, 1}, {"8", NULL, 2}, {"16", NULL, 4},
                 {"192", NULL, 4}, {"16", "1", 1}, {"2", "3", 3}};
    kvf_agent *agents[COUNT_OF(cases)];
    kvf_agent *first = make_agent("a", NULL, "TCP", NULL); /* a sanitizer starts a thread with it */
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("KVFERRY_CPUS", cases[i].cpus, 1);
        size_t before = count_files("/proc/self/task");
        agents[i] = make_agent("a", NULL, "TCP",
                               cases[i].given ? PARAMS({"num_workers", cases[i].given}) : NULL);
        assert_int_equal(count_files("/proc/self/task") - before, cases[i].workers);
    }
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        kvf_agent_destroy(agents[i]);
    kvf_agent_destroy(first);
    setenv("KVFERRY_CPUS", "many", 1);
    expect_error(kvf_agent_create("a", NULL, agents), KVF_ERR_INVALID, "KVFERRY_CPUS");
}

static unsigned worker_for(struct pair *pair, const struct target *target)
{
    kvf_xfer *xfer = make_xfer(pair->agent, KVF_READ, pair_block(pair, HERE, 0, SMALL),
                               target->name, pool_block(&target->pool, 0, SMALL));
    expect_ok(run_xfer(xfer));
    unsigned worker = describe_xfer(xfer).worker;
    expect_ok(kvf_xfer_destroy(xfer));
    return worker;
}

static void numbered_peers_get_a_worker_each(void **state)
{
    const char *names[] = {"rank0", "rank1", "rank2", "rank3"};
    unsigned seen = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct target target = pair_add_target(*state, names[i]);
        seen |= 1U << worker_for(*state, &target);
        target_stop(&target);
    }
    assert_int_equal(seen, 0xF);
}

static void a_large_request_arrives_whole_from_several_workers(void **state)
{
    struct pair *pair = *state;
    static const struct {
        size_t length, block;
        const char *ending;
    } cases[] = {{POOL_BYTES, POOL_BYTES, "on 4 workers"},
                 {POOL_BYTES, 4 * KIB, "on 4 workers"},
                 {7 * (MIB + 1), MIB + 1, "on 3 workers"},
                 {4000 * (size_t)1152, 1152, "on 2 workers"}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        kvf_op op = i % 2 ? KVF_READ : KVF_WRITE;
        size_t length = cases[i / 2].length;
        kvf_xfer *xfer = pair_xfer(pair, op, 0, length, cases[i / 2].block);
        for (uint64_t post = 0; post < 2; post++) {
            pair_fill_random(pair, source_of(op), length, 2 * i + post);
            expect_ok(run_xfer(xfer));
            expect_same_start(pair, length);
        }
        struct kvf_xfer_info info = describe_xfer(xfer);
        expect_text(info.route_reason, cases[i / 2].ending);
        assert_int_equal(info.bytes, length);
        assert_int_equal(info.descriptors, length / cases[i / 2].block);
        expect_ok(kvf_xfer_destroy(xfer));
    }
}

static void its_notification_follows_all_stripes_and_precedes_later_ones(void **state)
{
    struct pair *pair = *state;
    kvf_xfer *xfer = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, LARGE);
    expect_ok(kvf_xfer_set_notification(xfer, "moved", 5));
    for (int round = 10; round < 30; round++) {
        pair_fill(pair, HERE, 0, POOL_BYTES, round);
        if (round % 2) {
            expect_ok(run_xfer(xfer));
            expect_ok(kvf_notification_send(pair->agent, "target", "later", 5, NULL));
        } else {
            post_xfer(xfer);
        }
        expect_message(pair, "moved", 5);
        assert_int_equal(pair_count(pair, THERE, 0, POOL_BYTES, round), POOL_BYTES);
        if (round % 2)
            expect_message(pair, "later", 5);
        expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    }
    expect_no_message(pair);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_frozen_peer_ends_all_stripes_by_deadline_cancelling_or_death(void **state)
{
    struct pair *pair = *state;
    kvf_xfer *xfer = pair_xfer(pair, KVF_READ, 0, POOL_BYTES, LARGE);
    expect_ok(run_xfer(xfer));
    pair_refill(pair);
    expect_ok(kvf_xfer_set_notification(xfer, "moved", 5));
    target_freeze(&pair->target);
    post_xfer(xfer);
    expect_ok(kvf_xfer_cancel(xfer));
    expect_error(kvf_xfer_test(xfer), KVF_ERR_CANCELED, "cancelled");
    expect_ok(kvf_xfer_set_deadline(xfer, 20));
    expect_error(run_xfer(xfer), KVF_ERR_STALLED, "deadline of 20 ms");
    target_thaw(&pair->target);
    expect_no_message(pair);
    assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, OURS), POOL_BYTES);

    expect_ok(kvf_xfer_set_deadline(xfer, -1));
    target_freeze(&pair->target);
    post_xfer(xfer);
    target_kill(&pair->target);
    expect_error(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS), KVF_ERR_DISCONNECTED, "target");
    expect_ok(kvf_xfer_destroy(xfer));
}

static void one_failed_stripe_fails_the_request_and_withholds_its_notification(void **state)
{
    struct pair *pair = *state;
    expect_ok(pair_deregister(pair, THERE, 0, POOL_BYTES));
    pair_register(pair, THERE, 0, POOL_BYTES - LARGE);
    pair_register(pair, THERE, POOL_BYTES - LARGE, LARGE);
    target_introduce(&pair->target, pair->agent);
    kvf_xfer *xfer = pair_xfer(pair, KVF_WRITE, 0, POOL_BYTES, LARGE);
    expect_ok(kvf_xfer_set_notification(xfer, "moved", 5));
    expect_ok(pair_deregister(pair, THERE, POOL_BYTES - LARGE, LARGE));
    expect_error(run_xfer(xfer), KVF_ERR_NOT_FOUND, "target");
    expect_no_message(pair);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_copy_within_the_agent_keeps_its_order(void **state)
{
    struct pair *pair = *state;
    const size_t length = POOL_BYTES / 4;
    const struct kvf_desc to[] = {pair_block(pair, HERE, 0, length),
                                  pair_block(pair, HERE, 0, length)};
    const struct kvf_desc from[] = {pair_block(pair, HERE, 2 * length, length),
                                    pair_block(pair, HERE, length, length)};
    pair_fill_random(pair, HERE, POOL_BYTES, 1);
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(pair->agent, KVF_READ, KVF_MEM_DRAM, to, "initiator", KVF_MEM_DRAM,
                              from, COUNT_OF(to), NULL, &xfer));
    expect_ok(run_xfer(xfer));
    assert_string_equal(describe_xfer(xfer).route_reason, "the peer is this agent");
    assert_true(memcmp(pair->pool.view, pair->pool.view + length, length) == 0);
    expect_ok(kvf_xfer_destroy(xfer));
}

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    /* One worker there, or ThreadSanitizer would miss the order that our process gives them. */
    pair_setup = setup_named("tcp_many_cpus_here");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_grow_with_the_cpus_unless_their_number_is_given),
        PAIR_TEST(numbered_peers_get_a_worker_each),
        PAIR_TEST(a_large_request_arrives_whole_from_several_workers),
        PAIR_TEST(its_notification_follows_all_stripes_and_precedes_later_ones),
        PAIR_TEST(a_frozen_peer_ends_all_stripes_by_deadline_cancelling_or_death),
        PAIR_TEST(one_failed_stripe_fails_the_request_and_withholds_its_notification),
        PAIR_TEST(a_copy_within_the_agent_keeps_its_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
