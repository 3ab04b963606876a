/* What the library takes of the GPU, of pinned memory and of the processor. */
#include "device/device.h"
#include "groups.h"

#include <sys/resource.h>

/* Its frames and their table, rounded up. */
#define BATCH_PINNED_BYTES (BATCH_AREA_BYTES + 256 * KIB)

static void write_in_blocks(struct fixture *fixture, size_t block)
{
    kvf_xfer *xfer = request(KVF_WRITE, fixture->ours, fixture->theirs, block);
    expect_ok(run_xfer(xfer));
    assert_true(has_pattern(fixture->theirs, OURS));
    expect_ok(kvf_xfer_destroy(xfer));
}

TEST(thousands_of_small_blocks_take_a_few_launches)
{
    struct fixture fixture;
    fixture_open(&fixture, *state, PLAIN, PLAIN, 4 * MIB);
    kvf_xfer *xfer = request(KVF_WRITE, fixture.ours, fixture.theirs, 513);
    expect_ok(run_xfer(xfer));
    assert_true(has_pattern(fixture.theirs, OURS));
    assert_int_equal(describe_xfer(xfer).descriptors, 8177);
    assert_int_equal(describe_xfer(xfer).operations, 3);
    assert_int_equal(fake_cuda_count("launches"), 3);
    assert_int_equal(fake_cuda_count("engine_copies"), 0);
    expect_ok(kvf_xfer_destroy(xfer));
    fixture_close(&fixture);
}

TEST(more_blocks_than_a_table_holds)
{
    struct fixture fixture;
    fixture_open(&fixture, *state, is_variant(state, "self") ? PAGEABLE : PLAIN, PLAIN, 256 * KIB);
    write_in_blocks(&fixture, 7);
    fill_pattern(fixture.theirs, THEIRS);
    kvf_xfer *xfer = request(KVF_READ, fixture.ours, fixture.theirs, 7);
    expect_ok(run_xfer(xfer));
    assert_true(has_pattern(fixture.ours, THEIRS));
    expect_ok(kvf_xfer_destroy(xfer));
    fixture_close(&fixture);
}

TEST(large_blocks_take_the_copy_engines)
{
    if (!is_variant(state, "13000"))
        need_fake_cuda();
    setenv("FAKE_CUDA_DRIVER_VERSION", *state, 1);
    struct fixture fixture;
    fixture_open(&fixture, "cuda_ipc", PLAIN, PLAIN, 8 * MIB);
    write_in_blocks(&fixture, 2 * MIB);
    assert_int_equal(fake_cuda_count("launches"), 0);
    assert_int_equal(fake_cuda_count("engine_copies"), 4);
    assert_int_equal(fake_cuda_count("batch_calls"), !is_variant(state, "12000"));
    fixture_close(&fixture);
}

static long grid_with(const char *sms)
{
    struct fixture fixture;
    if (sms)
        setenv("KVFERRY_GPU_SMS", sms, 1);
    fixture_open(&fixture, "self", PLAIN, PLAIN, 8 * MIB);
    write_in_blocks(&fixture, 4 * KIB);
    fixture_close(&fixture);
    return fake_cuda_count("last_grid");
}

TEST(a_setting_bounds_the_grid)
{
    int sms;
    expect_cuda(app.init(0));
    expect_cuda(app.device_attribute(&sms, DEVICE_SM_COUNT, 0));
    assert_int_equal(grid_with(NULL), 16);
    assert_int_equal(grid_with("1"), 1);
    assert_int_equal(grid_with("3"), 3);
    assert_int_equal(grid_with("60000"), sms);
}

static void await_quiet(struct process *process, const char *counter)
{
    for (long before = -1, now; (now = process_count(process, counter)) != before; before = now)
        sleep_ms(2L * QUIET_MS);
}

TEST(staging_is_bounded_with_many_peers_and_held_streams)
{
    enum {
        PEERS = 12,
        LENGTH = 8 * MIB
    };
    setenv("KVFERRY_SAME_HOST", "0", 1);
    struct process them = process_spawn("them", NULL);
    struct buffer theirs = make_buffer(&them, PLAIN, LENGTH, THEIRS);
    process_set(&them, "hold", 1);

    struct process peers[PEERS];
    char names[PEERS][16];
    kvf_xfer *xfers[PEERS];
    struct buffer source;
    for (int i = 0; i < PEERS; i++) {
        snprintf(names[i], sizeof names[i], "peer %d", i);
        peers[i] = process_here(names[i]);
        if (i == 0)
            source = make_buffer(&peers[i], PAGEABLE, LENGTH, OURS);
        source.process = &peers[i];
        expect_done(&peers[i], register_buffer(source));
        process_introduce(&them, &peers[i]);
        xfers[i] = request(KVF_WRITE, source, theirs, 64 * KIB);
        post_xfer(xfers[i]);
    }
    eventually(process_count(&them, "events") >= MAX_DEVICE_BATCHES); /* one for each batch */
    await_quiet(&them, "pinned_bytes");
    assert_in_range(process_count(&them, "pinned_bytes"), 1,
                    (MAX_DEVICE_BATCHES + PEERS) * BATCH_PINNED_BYTES);

    process_set(&them, "hold", 0);
    for (int i = 0; i < PEERS; i++) {
        expect_ok(kvf_xfer_wait(xfers[i], TEST_TIMEOUT_MS));
        expect_ok(kvf_xfer_destroy(xfers[i]));
        process_end(&peers[i]);
    }
    assert_true(has_pattern(theirs, OURS));
    process_end(&them);
}

TEST(a_read_into_a_held_gpu_stops_fetching)
{
    struct fixture fixture;
    fixture_open(&fixture, "relay", PLAIN, PLAIN, 96 * MIB); /* more than all batches hold */
    kvf_xfer *xfer = request(KVF_READ, fixture.ours, fixture.theirs, MIB);
    fake_cuda_set("hold", 1);
    post_xfer(xfer);
    eventually(fake_cuda_count("engine_copies") > 0);
    for (long before = -1, now; (now = process_count(&fixture.them, "engine_copies")) != before;
         before = now) {
        assert_in_range(now, 0, 48 * MIB / (64 * KIB));
        sleep_ms(2L * QUIET_MS);
    }
    assert_in_range(fake_cuda_count("pinned_bytes"), 1, MAX_DEVICE_BATCHES * BATCH_PINNED_BYTES);
    fake_cuda_set("hold", 0);
    expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    assert_true(has_pattern(fixture.ours, THEIRS));
    expect_ok(kvf_xfer_destroy(xfer));
    fixture_close(&fixture);
}

TEST(a_frozen_peer_does_not_starve_another)
{
    struct fixture fixture;
    fixture_open(&fixture, *state, PLAIN, PLAIN, 16 * MIB);
    struct process other = process_spawn("other", NULL);
    struct buffer others = make_buffer(&other, PLAIN, MIB, THEIRS);
    struct buffer small = make_buffer(&fixture.us, PLAIN, MIB, OURS);
    process_introduce(&other, &fixture.us);
    expect_round_trip(small, slice(fixture.theirs, 0, MIB), fixture.route);

    process_freeze(&fixture.them);
    kvf_xfer *xfers[4];
    for (size_t i = 0; i < COUNT_OF(xfers); i++)
        post_xfer(xfers[i] = request(KVF_WRITE, fixture.ours, fixture.theirs, 64 * KIB));
    sleep_ms(QUIET_MS);
    expect_round_trip(small, others, fixture.route);
    assert_int_equal(kvf_xfer_test(xfers[0]), KVF_IN_PROGRESS);
    assert_in_range(fake_cuda_count("pinned_bytes"), 1,
                    MAX_DEVICE_BATCHES * BATCH_PINNED_BYTES / 2);
    process_thaw(&fixture.them);
    for (size_t i = 0; i < COUNT_OF(xfers); i++) {
        expect_ok(kvf_xfer_wait(xfers[i], TEST_TIMEOUT_MS));
        expect_ok(kvf_xfer_destroy(xfers[i]));
    }
    assert_true(has_pattern(fixture.theirs, OURS));
    process_end(&other);
    fixture_close(&fixture);
}

static kvf_status rest(kvf_agent *agent, void *usage_out)
{
    (void)agent;
    struct rusage *usage = usage_out;
    getrusage(RUSAGE_SELF, &usage[0]);
    sleep_ms(500);
    getrusage(RUSAGE_SELF, &usage[1]);
    return KVF_OK;
}

static long busy_ms(const struct rusage *usage)
{
    return (usage->ru_utime.tv_sec + usage->ru_stime.tv_sec) * 1000 +
           (usage->ru_utime.tv_usec + usage->ru_stime.tv_usec) / 1000;
}

/* Polling a GPU would wake a thread thousands of times. */
static bool is_at_rest(struct process *process)
{
    struct rusage usage[2] = {0};
    process_call(process, rest, usage, sizeof usage);
    return busy_ms(&usage[1]) - busy_ms(&usage[0]) < 20 &&
           usage[1].ru_nvcsw - usage[0].ru_nvcsw < 100;
}

TEST(an_idle_agent_does_not_spin)
{
    struct fixture fixture;
    fixture_open(&fixture, *state, PLAIN, PLAIN, MIB);
    expect_round_trip(fixture.ours, fixture.theirs, fixture.route);
    eventually(is_at_rest(&fixture.us));
    eventually(is_at_rest(fixture.theirs.process));
    fixture_close(&fixture);
}

TEST(waiting_for_the_lease_of_a_dead_peer_does_not_spin)
{
    struct fixture fixture;
    setenv("KVFERRY_SAME_HOST", "0", 1);
    fixture_open(&fixture, "cuda_ipc", PLAIN, PLAIN, MIB);
    process_introduce(&fixture.us, &fixture.them);
    expect_round_trip(fixture.theirs, fixture.ours, KVF_ROUTE_CUDA_IPC);
    process_kill(&fixture.them);
    for (int tries = 0; !is_at_rest(&fixture.us); tries++)
        assert_in_range(tries, 0, 8); /* which is less than the lease takes to expire */
    process_end(&fixture.us);
}

TEST(an_idle_connection_unpins_its_shared_buffers)
{
    struct fixture fixture;
    fixture_open(&fixture, "shared_memory", PLAIN, PLAIN, 4 * MIB);
    write_in_blocks(&fixture, 64 * KIB);
    long ours = fake_cuda_count("pinned_bytes");
    long theirs = process_count(&fixture.them, "pinned_bytes");
    eventually(fake_cuda_count("pinned_bytes") == ours - (long)(8 * MIB));
    eventually(process_count(&fixture.them, "pinned_bytes") == theirs - (long)(8 * MIB));
    fill_pattern(fixture.theirs, THEIRS);
    expect_round_trip(fixture.ours, fixture.theirs, fixture.route);
    assert_true(process_count(&fixture.them, "pinned_bytes") >= theirs);
    fixture_close(&fixture);
}

static void expect_nothing_left(struct process *process)
{
    process_close_agent(process);
    const char *counters[] = {"streams",      "events",       "modules",
                              "pinned_bytes", "ipc_mappings", "context_synchronizes"};
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        if (process_count(process, counters[i]))
            give_up(counters[i], __FILE__, __LINE__);
    }
    assert_int_equal(process_count(process, "primary_retains"), 1); /* the test's own */
}

TEST(closing_leaves_nothing)
{
    struct fixture fixture;
    fixture_open(&fixture, *state, VIRTUAL, VIRTUAL, 2 * CHUNK);
    expect_round_trip(fixture.ours, fixture.theirs, fixture.route);
    assert_true(fake_cuda_count("streams") && fake_cuda_count("modules") &&
                fake_cuda_count("events") && fake_cuda_count("pinned_bytes"));
    kvf_xfer *xfer = request(KVF_WRITE, fixture.ours, fixture.theirs, 4 * KIB);
    post_xfer(xfer);
    expect_nothing_left(&fixture.us);
    expect_nothing_left(fixture.theirs.process);
    expect_ok(kvf_xfer_destroy(xfer));
    fixture_close(&fixture);
}

const struct CMUnitTest resource_tests[] = {
    VARIANT(thousands_of_small_blocks_take_a_few_launches, "self"),
    VARIANT(thousands_of_small_blocks_take_a_few_launches, "cuda_ipc"),
    EVERY_ROUTE(more_blocks_than_a_table_holds),
    VARIANT(large_blocks_take_the_copy_engines, "12000"),
    VARIANT(large_blocks_take_the_copy_engines, "12080"),
    VARIANT(large_blocks_take_the_copy_engines, "13000"),
    cmocka_unit_test(a_setting_bounds_the_grid),
    cmocka_unit_test(staging_is_bounded_with_many_peers_and_held_streams),
    cmocka_unit_test(a_read_into_a_held_gpu_stops_fetching),
    STAGED_ROUTES(a_frozen_peer_does_not_starve_another),
    EVERY_ROUTE(an_idle_agent_does_not_spin),
    cmocka_unit_test(waiting_for_the_lease_of_a_dead_peer_does_not_spin),
    cmocka_unit_test(an_idle_connection_unpins_its_shared_buffers),
    EVERY_ROUTE(closing_leaves_nothing),
    {0},
};
