/* What the library takes of the GPU, of pinned memory and of the processor. */
#include "groups.h"
#include "memory/cuda/batch.h"

#include <sys/resource.h>

/* One frame and its table, rounded up. */
#define BATCH_PINNED_BYTES (320 * KIB)

static void write_in_blocks(struct scene *scene, size_t block)
{
    kvf_xfer *xfer = request(KVF_WRITE, scene->ours, scene->theirs, block);
    expect_ok(run_xfer(xfer));
    assert_true(shows(scene->theirs, OURS));
    expect_ok(kvf_xfer_destroy(xfer));
}

TEST(thousands_of_small_blocks_take_one_launch)
{
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, 4 * MIB);
    kvf_xfer *xfer = request(KVF_WRITE, scene.ours, scene.theirs, 513);
    expect_ok(run_xfer(xfer));
    assert_true(shows(scene.theirs, OURS));
    assert_int_equal(describe_xfer(xfer).descriptors, 8177);
    assert_int_equal(describe_xfer(xfer).operations, 1);
    if (standin_is_loaded()) {
        assert_int_equal(standin_count("launches"), 1);
        assert_int_equal(standin_count("engine_copies"), 0);
    }
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(more_blocks_than_a_table_holds)
{
    struct scene scene;
    scene_open(&scene, *state, is_variant(state, "self") ? PAGEABLE : PLAIN, PLAIN, 256 * KIB);
    write_in_blocks(&scene, 7);
    paint(scene.theirs, THEIRS);
    kvf_xfer *xfer = request(KVF_READ, scene.ours, scene.theirs, 7);
    expect_ok(run_xfer(xfer));
    assert_true(shows(scene.ours, THEIRS));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(large_blocks_take_the_copy_engines)
{
    need_standin();
    setenv("STANDIN_DRIVER_VERSION", *state, 1);
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, PLAIN, 8 * MIB);
    write_in_blocks(&scene, 2 * MIB);
    assert_int_equal(standin_count("launches"), 0);
    assert_int_equal(standin_count("engine_copies"), 4);
    assert_int_equal(standin_count("batch_calls"), !is_variant(state, "12000"));
    scene_close(&scene);
}

static long grid_with(const char *sms)
{
    struct scene scene;
    if (sms)
        setenv("KVFERRY_GPU_SMS", sms, 1);
    scene_open(&scene, "self", PLAIN, PLAIN, MIB);
    write_in_blocks(&scene, 256);
    scene_close(&scene);
    return standin_count("last_grid");
}

TEST(a_setting_bounds_the_grid)
{
    need_standin();
    int sms;
    expect_cuda(app.init(0));
    expect_cuda(app.device_attribute(&sms, DEVICE_SM_COUNT, 0));
    assert_int_equal(grid_with(NULL), (sms + 1) / 2);
    assert_int_equal(grid_with("1"), 1);
    assert_int_equal(grid_with("3"), 3);
    assert_int_equal(grid_with("60000"), sms);
}

static void await_quiet(struct party *party, const char *counter)
{
    for (long before = -1, now; (now = party_count(party, counter)) != before; before = now)
        sleep_ms(2L * GLANCE_MS);
}

TEST(staging_is_bounded_with_many_peers_and_held_streams)
{
    enum {
        PEERS = 12,
        LENGTH = 8 * MIB
    };
    need_standin();
    setenv("KVFERRY_SAME_HOST", "0", 1);
    struct party them = party_spawn("them", NULL);
    struct buffer theirs = offer(&them, PLAIN, LENGTH, THEIRS);
    party_set(&them, "hold", 1);

    struct party peers[PEERS];
    char names[PEERS][16];
    kvf_xfer *xfers[PEERS];
    struct buffer source;
    for (int i = 0; i < PEERS; i++) {
        snprintf(names[i], sizeof names[i], "peer %d", i);
        peers[i] = party_here(names[i]);
        if (i == 0)
            source = offer(&peers[i], PAGEABLE, LENGTH, OURS);
        source.party = &peers[i];
        expect_done(&peers[i], enrol(source));
        party_introduce(&them, &peers[i]);
        xfers[i] = request(KVF_WRITE, source, theirs, 64 * KIB);
        post_xfer(xfers[i]);
    }
    eventually(party_count(&them, "events") >= MOST_GPU_BATCHES); /* one for each batch */
    await_quiet(&them, "pinned_bytes");
    assert_in_range(party_count(&them, "pinned_bytes"), 1,
                    (MOST_GPU_BATCHES + PEERS) * BATCH_PINNED_BYTES);

    party_set(&them, "hold", 0);
    for (int i = 0; i < PEERS; i++) {
        expect_ok(kvf_xfer_wait(xfers[i], PATIENCE_MS));
        expect_ok(kvf_xfer_destroy(xfers[i]));
        party_end(&peers[i]);
    }
    assert_true(shows(theirs, OURS));
    party_end(&them);
}

TEST(a_read_into_a_held_gpu_stops_fetching)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, "relay", PLAIN, PLAIN, 48 * MIB); /* more than all batches hold */
    kvf_xfer *xfer = request(KVF_READ, scene.ours, scene.theirs, MIB);
    standin_set("hold", 1);
    post_xfer(xfer);
    eventually(standin_count("engine_copies") > 0);
    for (long before = -1, now; (now = party_count(&scene.them, "engine_copies")) != before;
         before = now) {
        assert_in_range(now, 0, 48 * MIB / (64 * KIB));
        sleep_ms(2L * GLANCE_MS);
    }
    assert_in_range(standin_count("pinned_bytes"), 1, MOST_GPU_BATCHES * BATCH_PINNED_BYTES);
    standin_set("hold", 0);
    expect_ok(kvf_xfer_wait(xfer, PATIENCE_MS));
    assert_true(shows(scene.ours, THEIRS));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(a_frozen_peer_does_not_starve_another)
{
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, 16 * MIB);
    struct party other = party_spawn("other", NULL);
    struct buffer others = offer(&other, PLAIN, MIB, THEIRS);
    struct buffer small = offer(&scene.us, PLAIN, MIB, OURS);
    party_introduce(&other, &scene.us);
    expect_round_trip(small, slice(scene.theirs, 0, MIB), scene.route);

    party_freeze(&scene.them);
    kvf_xfer *xfers[4];
    for (size_t i = 0; i < COUNT_OF(xfers); i++)
        post_xfer(xfers[i] = request(KVF_WRITE, scene.ours, scene.theirs, 64 * KIB));
    sleep_ms(GLANCE_MS);
    expect_round_trip(small, others, scene.route);
    assert_int_equal(kvf_xfer_test(xfers[0]), KVF_IN_PROGRESS);
    if (standin_is_loaded())
        assert_in_range(standin_count("pinned_bytes"), 1,
                        MOST_GPU_BATCHES * BATCH_PINNED_BYTES / 2);
    party_thaw(&scene.them);
    for (size_t i = 0; i < COUNT_OF(xfers); i++) {
        expect_ok(kvf_xfer_wait(xfers[i], PATIENCE_MS));
        expect_ok(kvf_xfer_destroy(xfers[i]));
    }
    assert_true(shows(scene.theirs, OURS));
    party_end(&other);
    scene_close(&scene);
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
static bool is_at_rest(struct party *party)
{
    struct rusage usage[2] = {0};
    party_call(party, rest, usage, sizeof usage);
    return busy_ms(&usage[1]) - busy_ms(&usage[0]) < 20 &&
           usage[1].ru_nvcsw - usage[0].ru_nvcsw < 100;
}

TEST(an_idle_agent_does_not_spin)
{
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, MIB);
    expect_round_trip(scene.ours, scene.theirs, scene.route);
    eventually(is_at_rest(&scene.us));
    eventually(is_at_rest(scene.theirs.party));
    scene_close(&scene);
}

static void expect_nothing_left(struct party *party)
{
    party_close_agent(party);
    const char *counters[] = {"streams",      "events",       "modules",
                              "pinned_bytes", "ipc_mappings", "context_synchronizes"};
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        if (party_count(party, counters[i]))
            give_up(counters[i], __FILE__, __LINE__);
    }
    assert_int_equal(party_count(party, "primary_retains"), 1); /* the test's own */
}

TEST(closing_leaves_nothing)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, *state, VIRTUAL, VIRTUAL, 2 * CHUNK);
    expect_round_trip(scene.ours, scene.theirs, scene.route);
    assert_true(standin_count("streams") && standin_count("modules") && standin_count("events") &&
                standin_count("pinned_bytes"));
    kvf_xfer *xfer = request(KVF_WRITE, scene.ours, scene.theirs, 4 * KIB);
    post_xfer(xfer);
    expect_nothing_left(&scene.us);
    expect_nothing_left(scene.theirs.party);
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

const struct CMUnitTest resource_tests[] = {
    VARIANT(thousands_of_small_blocks_take_one_launch, "self"),
    VARIANT(thousands_of_small_blocks_take_one_launch, "cuda_ipc"),
    EVERY_WAY(more_blocks_than_a_table_holds),
    VARIANT(large_blocks_take_the_copy_engines, "12000"),
    VARIANT(large_blocks_take_the_copy_engines, "12080"),
    VARIANT(large_blocks_take_the_copy_engines, "13000"),
    cmocka_unit_test(a_setting_bounds_the_grid),
    cmocka_unit_test(staging_is_bounded_with_many_peers_and_held_streams),
    cmocka_unit_test(a_read_into_a_held_gpu_stops_fetching),
    STAGED_WAYS(a_frozen_peer_does_not_starve_another),
    EVERY_WAY(an_idle_agent_does_not_spin),
    EVERY_WAY(closing_leaves_nothing),
    {0},
};
