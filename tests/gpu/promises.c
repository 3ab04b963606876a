/* The library's promises, where a GPU is slow to finish or a peer that holds a mapping is frozen.
 */
#include "groups.h"

#include <pthread.h>
#include <stdatomic.h>

static void freeze_a_holder(struct scene *scene, enum memory memory)
{
    scene_open(scene, "cuda_ipc", memory, PLAIN, CHUNK);
    party_introduce(&scene->us, &scene->them);
    expect_round_trip(scene->theirs, scene->ours, KVF_ROUTE_CUDA_IPC);
    party_freeze(&scene->them);
}

TEST(deregistering_waits_for_a_frozen_holder_to_thaw)
{
    struct scene scene;
    freeze_a_holder(&scene, PLAIN);
    expect_refusal(&scene.us, withdraw(scene.ours), KVF_ERR_BUSY, "mapped");
    expect_round_trip(offer(&scene.us, PAGEABLE, CHUNK, OURS), scene.ours, KVF_ROUTE_SELF);
    party_thaw(&scene.them);
    expect_round_trip(scene.theirs, scene.ours, KVF_ROUTE_CUDA_IPC);

    withdraw_in_the_end(scene.ours);
    paint(scene.ours, 7);
    assert_int_equal(transfer(KVF_WRITE, scene.theirs, scene.ours, NULL), KVF_ERR_NOT_FOUND);
    assert_true(shows(scene.ours, 7));
    scene_close(&scene);
}

TEST(deregistering_waits_for_a_frozen_holder_to_die)
{
    struct scene scene;
    freeze_a_holder(&scene, VIRTUAL);
    expect_refusal(&scene.us, withdraw(scene.ours), KVF_ERR_BUSY, "mapped");
    party_kill(&scene.them);
    withdraw_in_the_end(scene.ours);
    release(scene.ours);
    if (standin_is_loaded())
        assert_int_equal(standin_count("device_bytes"), 0);
    scene_close(&scene);
}

TEST(a_frozen_holder_blocks_only_what_it_has_mapped)
{
    struct scene scene;
    freeze_a_holder(&scene, PLAIN);
    struct buffer inner = slice(scene.ours, KIB, MIB);
    expect_done(&scene.us, enrol(inner));
    expect_done(&scene.us, withdraw(inner));
    expect_done(&scene.us, enrol(scene.ours)); /* a repeat */
    expect_done(&scene.us, withdraw(scene.ours));
    party_end(&scene.us); /* nor does closing hang */
    party_thaw(&scene.them);
    if (standin_is_loaded())
        eventually(party_count(&scene.them, "ipc_mappings") == 0);
    scene_close(&scene);
}

struct attempt {
    kvf_agent *agent;
    struct kvf_desc region;
    atomic_int status;
};

static void *attempt_to_deregister(void *argument)
{
    struct attempt *attempt = argument;
    attempt->status = kvf_memory_deregister(attempt->agent, KVF_MEM_VRAM, &attempt->region, 1);
    return NULL;
}

TEST(a_refused_deregistration_harms_no_other_peer)
{
    bool staged = is_variant(state, "staged");
    struct scene scene;
    freeze_a_holder(&scene, PLAIN);
    struct party other = party_spawn("other", NULL);
    struct buffer others = offer(&other, staged ? PAGEABLE : PLAIN, CHUNK, THEIRS);
    party_introduce(&scene.us, &other);

    struct attempt attempt = {scene.us.agent, scene.ours.desc, KVF_IN_PROGRESS};
    pthread_t thread;
    require(pthread_create(&thread, NULL, attempt_to_deregister, &attempt) == 0);
    for (sleep_ms(GLANCE_MS); attempt.status == KVF_IN_PROGRESS; sleep_ms(GLANCE_MS))
        expect_done(&other, transfer(KVF_READ, others, scene.ours, NULL));
    pthread_join(thread, NULL);
    assert_int_equal(attempt.status, KVF_ERR_BUSY);
    expect_round_trip(others, scene.ours, staged ? KVF_ROUTE_SHARED_MEMORY : KVF_ROUTE_CUDA_IPC);
    party_kill(&scene.them);
    party_end(&other);
    scene_close(&scene);
}

/* Posts a request, and returns once it has work on the held streams of that party. */
static void post_and_hold(kvf_xfer *xfer, struct party *party)
{
    party_set(party, "hold", 1);
    long before = party_count(party, "launches");
    post_xfer(xfer);
    eventually(party_count(party, "launches") > before);
}

static void cancel_on_held_streams(const char *way, kvf_op op)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, way, PLAIN, PLAIN, MIB);
    kvf_xfer *xfer = request(op, scene.ours, scene.theirs, 4 * KIB);
    expect_ok(kvf_xfer_set_notification(xfer, "done", 4));
    post_and_hold(xfer, &scene.us);
    expect_error(kvf_xfer_cancel(xfer), KVF_ERR_BUSY, "not finished");
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    standin_set("delay_us", 50000);
    standin_set("hold", 0);
    expect_error(kvf_xfer_wait(xfer, PATIENCE_MS), KVF_ERR_CANCELED, "cancelled");
    expect_ok(kvf_xfer_destroy(xfer));

    paint(scene.ours, 7);
    assert_false(party_is_notified(scene.theirs.party, GLANCE_MS));
    assert_true(shows(scene.ours, 7));
    assert_false(shows(slice(scene.theirs, 0, 8), 7));
    scene_close(&scene);
}

TEST(cancelling_a_read_waits_for_the_gpu)
{
    cancel_on_held_streams(*state, KVF_READ);
}

TEST(cancelling_a_write_waits_for_the_gpu)
{
    cancel_on_held_streams(*state, KVF_WRITE);
}

TEST(deregistering_waits_for_our_gpu)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, *state, is_variant(state, "self") ? PINNED : PLAIN, PLAIN, MIB);
    kvf_xfer *xfer = request(KVF_READ, scene.ours, scene.theirs, 4 * KIB);
    post_and_hold(xfer, &scene.us);
    assert_int_equal(withdraw(scene.ours), KVF_ERR_BUSY);
    standin_set("hold", 0);
    withdraw_in_the_end(scene.ours);
    paint(scene.ours, 7);
    require(kvf_xfer_wait(xfer, PATIENCE_MS) != KVF_IN_PROGRESS);
    assert_true(shows(scene.ours, 7));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(a_request_outlasts_a_refused_deregistration)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, MIB);
    kvf_xfer *xfer = request(KVF_READ, scene.ours, scene.theirs, 4 * KIB);
    post_and_hold(xfer, &scene.us);
    assert_int_equal(withdraw(scene.ours), KVF_ERR_BUSY);
    standin_set("hold", 0);
    require(kvf_xfer_wait(xfer, PATIENCE_MS) != KVF_IN_PROGRESS);
    paint(scene.ours, 7);
    expect_ok(run_xfer(xfer));
    assert_true(shows(scene.ours, THEIRS));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(deregistering_waits_for_a_peers_write)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, MIB);
    struct party *copier = scene.route == KVF_ROUTE_CUDA_IPC ? &scene.us : &scene.them;
    kvf_xfer *xfer = request(KVF_WRITE, scene.ours, scene.theirs, 4 * KIB);
    post_and_hold(xfer, copier);
    assert_int_equal(withdraw(scene.theirs), KVF_ERR_BUSY);
    party_set(copier, "hold", 0);
    withdraw_in_the_end(scene.theirs);
    paint(scene.theirs, 7);
    require(kvf_xfer_wait(xfer, PATIENCE_MS) != KVF_IN_PROGRESS);
    assert_true(shows(scene.theirs, 7));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(a_failed_request_outlasts_its_gpu_work)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, 4 * MIB);
    kvf_xfer *xfer = request(KVF_READ, scene.ours, scene.theirs, 4 * KIB);
    post_and_hold(xfer, &scene.us);
    party_kill(&scene.them);
    eventually(kvf_peer_check(scene.us.agent, "them", KVF_MEM_VRAM, NULL, 0) != KVF_OK);
    assert_int_equal(kvf_xfer_wait(xfer, GLANCE_MS), KVF_IN_PROGRESS);
    standin_set("hold", 0);
    expect_error(kvf_xfer_wait(xfer, PATIENCE_MS), KVF_ERR_DISCONNECTED, "them");
    expect_ok(kvf_xfer_destroy(xfer));
    expect_done(&scene.us, withdraw(scene.ours)); /* the context is sound */
    expect_done(&scene.us, enrol(scene.ours));
    scene_close(&scene);
}

TEST(closing_waits_for_the_gpu)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, MIB);
    kvf_xfer *xfer = request(KVF_READ, scene.ours, scene.theirs, 4 * KIB);
    standin_set("delay_us", 1500000); /* longer than closing waits for peers */
    post_xfer(xfer);
    eventually(standin_count("launches") > 0);
    standin_set("delay_us", 0);
    kvf_agent_close(scene.us.agent);
    assert_int_not_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    assert_true(shows(slice(scene.ours, 0, 8), THEIRS));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

/* The later one goes by CUDA IPC where it can, and so on another process's stream. */
TEST(a_cancelled_staged_write_never_lands_on_a_later_one)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, *state, PAGEABLE, PLAIN, MIB);
    struct buffer fresh = offer(&scene.us, PLAIN, MIB, 7);
    expect_done(&scene.us, transfer(KVF_WRITE, fresh, scene.theirs, NULL));
    kvf_xfer *cancelled = request(KVF_WRITE, scene.ours, scene.theirs, 4 * KIB);
    kvf_xfer *later = request(KVF_WRITE, fresh, scene.theirs, 4 * KIB);
    post_and_hold(cancelled, &scene.them);
    expect_ok(kvf_xfer_cancel(cancelled));
    post_xfer(later);
    assert_int_equal(kvf_xfer_wait(later, GLANCE_MS), KVF_IN_PROGRESS);
    assert_false(describe_xfer(cancelled).fenced);

    party_set(&scene.them, "hold", 0);
    expect_ok(kvf_xfer_wait(later, PATIENCE_MS));
    assert_int_equal(describe_xfer(later).route, scene.route);
    eventually(describe_xfer(cancelled).fenced);
    expect_done(&scene.them, withdraw(scene.theirs)); /* drains their streams */
    assert_true(shows(scene.theirs, 7));
    expect_ok(kvf_xfer_destroy(cancelled));
    expect_ok(kvf_xfer_destroy(later));
    scene_close(&scene);
}

static void notify_after_data(const char *way, kvf_op op)
{
    need_standin();
    struct scene scene;
    scene_open(&scene, way, PLAIN, PLAIN, MIB);
    struct buffer destination = op == KVF_READ ? scene.ours : scene.theirs;
    struct party *copier = scene.route == KVF_ROUTE_CUDA_IPC ? &scene.us : destination.party;
    kvf_xfer *xfer = request(op, scene.ours, scene.theirs, 4 * KIB);
    expect_ok(kvf_xfer_set_notification(xfer, "done", 4));
    post_and_hold(xfer, copier);
    assert_false(party_is_notified(scene.theirs.party, GLANCE_MS));
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    party_set(copier, "hold", 0);
    assert_true(party_is_notified(scene.theirs.party, PATIENCE_MS));
    assert_true(shows(destination, op == KVF_READ ? THEIRS : OURS));
    expect_ok(kvf_xfer_wait(xfer, PATIENCE_MS));
    assert_false(party_is_notified(scene.theirs.party, 0));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(a_write_notifies_once_the_data_is_in_vram)
{
    notify_after_data(*state, KVF_WRITE);
}

TEST(a_read_notifies_once_the_data_is_in_vram)
{
    notify_after_data(*state, KVF_READ);
}

TEST(a_stuck_gpu_at_the_target_is_a_stall)
{
    need_standin();
    setenv("KVFERRY_STALL_TIMEOUT_MS", "2000", 1);
    struct scene scene;
    scene_open(&scene, "relay", PAGEABLE, PLAIN, MIB);
    party_set(&scene.them, "hold", 1);
    expect_refusal(&scene.us, transfer(KVF_WRITE, scene.ours, scene.theirs, NULL), KVF_ERR_STALLED,
                   "no progress");
    party_set(&scene.them, "hold", 0);
    scene_close(&scene);
}

struct pest {
    kvf_xfer *xfer;
    uint64_t seed;
    atomic_bool stop;
    atomic_int surprise;
    atomic_uint done;
};

static void *post_and_cancel(void *argument)
{
    struct pest *pest = argument;
    while (!pest->stop) {
        kvf_xfer_post(pest->xfer);
        if (random_below(&pest->seed, 2)) {
            sleep_ms((long)random_below(&pest->seed, 3));
            kvf_xfer_cancel(pest->xfer);
        }
        kvf_status status = kvf_xfer_wait(pest->xfer, PATIENCE_MS);
        if (status == KVF_OK)
            pest->done++;
        else if (status == KVF_ERR_NOT_FOUND)
            sleep_ms(1);
        else if (status != KVF_ERR_CANCELED)
            pest->surprise = status;
    }
    return NULL;
}

/* One thread writes and one reads, and both cancel, while the memory on either side comes and goes.
 */
TEST(deregistered_memory_is_left_alone_under_load)
{
    struct scene scene;
    scene_open(&scene, *state, PLAIN, VIRTUAL, CHUNK);
    struct party *owner = scene.theirs.party;
    for (uint64_t round = 10; round < 22; round++) {
        struct pest pests[2] = {{.seed = 2 * round}, {.seed = 2 * round + 1}};
        pthread_t threads[2];
        for (size_t i = 0; i < 2; i++) {
            pests[i].xfer = request(i ? KVF_READ : KVF_WRITE, slice(scene.ours, i * MIB, MIB),
                                    slice(scene.theirs, i * MIB, MIB), 3001);
            require(pthread_create(&threads[i], NULL, post_and_cancel, &pests[i]) == 0);
        }
        eventually(pests[0].done && pests[1].done);
        struct buffer buffer = round % 2 ? scene.ours : scene.theirs;
        withdraw_in_the_end(buffer);
        paint(buffer, round);
        sleep_ms(20);
        assert_true(shows(buffer, round));
        expect_done(buffer.party, enrol(buffer));
        if (owner != &scene.us)
            party_introduce(owner, &scene.us);
        for (size_t i = 0; i < 2; i++) {
            pests[i].stop = true;
            pthread_join(threads[i], NULL);
            assert_int_equal(pests[i].surprise, KVF_OK);
            expect_ok(kvf_xfer_destroy(pests[i].xfer));
        }
    }
    expect_round_trip(scene.ours, scene.theirs, scene.route);
    scene_close(&scene);
}

const struct CMUnitTest promise_tests[] = {
    cmocka_unit_test(deregistering_waits_for_a_frozen_holder_to_thaw),
    cmocka_unit_test(deregistering_waits_for_a_frozen_holder_to_die),
    cmocka_unit_test(a_frozen_holder_blocks_only_what_it_has_mapped),
    VARIANT(a_refused_deregistration_harms_no_other_peer, "staged"),
    VARIANT(a_refused_deregistration_harms_no_other_peer, "mapped"),
    EVERY_WAY(cancelling_a_read_waits_for_the_gpu),
    EVERY_WAY(cancelling_a_write_waits_for_the_gpu),
    EVERY_WAY(deregistering_waits_for_our_gpu),
    VARIANT(a_request_outlasts_a_refused_deregistration, "relay"),
    PEER_WAYS(deregistering_waits_for_a_peers_write),
    PEER_WAYS(a_failed_request_outlasts_its_gpu_work),
    EVERY_WAY(closing_waits_for_the_gpu),
    PEER_WAYS(a_cancelled_staged_write_never_lands_on_a_later_one),
    EVERY_WAY(a_write_notifies_once_the_data_is_in_vram),
    EVERY_WAY(a_read_notifies_once_the_data_is_in_vram),
    cmocka_unit_test(a_stuck_gpu_at_the_target_is_a_stall),
    EVERY_WAY(deregistered_memory_is_left_alone_under_load),
    {0},
};
