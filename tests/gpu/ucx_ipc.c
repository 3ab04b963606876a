/* UCX's own cuda_ipc lane, which maps the target's memory and checks no key. The two processes play
 * hosts of one NVLink cluster. */
#include "groups.h"

#include <pthread.h>

/* The target is in this process. */
static void open_lane(struct scene *scene)
{
    need_standin();
    setenv(PARTY_BACKEND, "UCX", 1);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_UCX_DIRECT_THRESHOLD", "1", 1);
    setenv("KVFERRY_UCX_OWN_TCP", "yes", 1); /* the default, under which a fabric opens UCX's TCP */
    setenv("STANDIN_FABRIC", "1", 1);
    *scene = (struct scene){.them = party_spawn("them", NULL), .us = party_here("us")};
    scene->ours = offer(&scene->us, FABRIC, CHUNK, OURS);
    scene->theirs = offer(&scene->them, FABRIC, CHUNK, THEIRS);
    party_introduce(&scene->us, &scene->them);
}

static void use_lane(struct buffer local, struct buffer remote)
{
    long before = party_count(local.party, "bytes_between_devices");
    expect_round_trip(local, remote, KVF_ROUTE_DIRECT);
    assert_int_equal(party_count(local.party, "bytes_between_devices") - before, 2 * CHUNK);
}

TEST(deregistered_memory_is_out_of_reach)
{
    struct scene scene;
    open_lane(&scene);
    struct buffer kept = offer(&scene.us, FABRIC, CHUNK, OURS);
    party_introduce(&scene.us, &scene.them);
    use_lane(scene.theirs, is_variant(state, "used") ? scene.ours : kept);
    withdraw_in_the_end(scene.ours);
    paint(scene.ours, OURS);
    paint(scene.theirs, THEIRS);
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++)
        assert_int_equal(transfer(op, scene.theirs, scene.ours, NULL), KVF_ERR_NOT_FOUND);
    assert_true(shows(scene.ours, OURS) && shows(scene.theirs, THEIRS));
    use_lane(scene.theirs, kept);

    expect_done(&scene.us, enrol(scene.ours));
    party_introduce(&scene.us, &scene.them);
    use_lane(scene.theirs, scene.ours);
    scene_close(&scene);
}

TEST(closing_names_a_holder_that_has_not_let_go)
{
    struct scene scene;
    open_lane(&scene);
    use_lane(scene.theirs, scene.ours);
    party_freeze(&scene.them);
    capture_log();
    party_close_agent(&scene.us);
    expect_text(captured_log(), "'them' does not answer, and may still have our GPU memory mapped");
    party_thaw(&scene.them);
    scene_close(&scene);
}

/* Here the initiator is in this process, and its GPU stands still with a WRITE queued. */
static kvf_xfer *hold_a_write(struct scene *scene)
{
    party_introduce(&scene->them, &scene->us);
    use_lane(scene->ours, scene->theirs);
    paint(scene->ours, 7);
    kvf_xfer *xfer = request(KVF_WRITE, scene->ours, scene->theirs, CHUNK);
    long before = standin_count("engine_copies");
    standin_set("hold", 1);
    post_xfer(xfer);
    eventually(standin_count("engine_copies") > before);
    return xfer;
}

static kvf_status revoke_us(kvf_agent *agent, void *timeout_ms)
{
    return kvf_peer_revoke(agent, "us", *(int64_t *)timeout_ms);
}

static kvf_status shut_out(struct scene *scene, bool by_revoking)
{
    return by_revoking ? party_call(&scene->them, revoke_us, &(int64_t){GLANCE_MS}, sizeof(int64_t))
                       : withdraw(scene->theirs);
}

TEST(the_target_waits_for_a_copy_that_is_queued)
{
    bool by_revoking = is_variant(state, "revoking");
    struct scene scene;
    open_lane(&scene);
    kvf_xfer *xfer = hold_a_write(&scene);
    assert_int_equal(shut_out(&scene, by_revoking), KVF_ERR_BUSY);
    assert_false(shows(scene.theirs, 7));
    standin_set("hold", 0);
    eventually(shut_out(&scene, by_revoking) == KVF_OK);
    assert_true(shows(scene.theirs, 7));
    eventually(kvf_xfer_destroy(xfer) == KVF_OK);
    scene_close(&scene);
}

static void *attempt_to_withdraw(void *buffer)
{
    return (void *)(intptr_t)withdraw(*(struct buffer *)buffer);
}

TEST(a_frozen_holder_fails_no_other_peer_and_is_let_off_once_dead)
{
    setenv("KVFERRY_STALL_TIMEOUT_MS", "4000", 1); /* which shortens the leases */
    struct scene scene;
    open_lane(&scene);
    struct party other = party_spawn("other", "KVFERRY_STALL_TIMEOUT_MS=0");
    struct buffer others = offer(&other, FABRIC, CHUNK, THEIRS);
    party_introduce(&scene.us, &other);
    use_lane(scene.theirs, scene.ours);
    party_freeze(&scene.them);

    pthread_t thread;
    void *status;
    require(pthread_create(&thread, NULL, attempt_to_withdraw, &scene.ours) == 0);
    sleep_ms(GLANCE_MS);
    expect_done(&other, transfer(KVF_READ, others, scene.ours, NULL));
    pthread_join(thread, &status);
    assert_int_equal((intptr_t)status, KVF_ERR_BUSY);

    party_kill(&scene.them);
    party_end(&other);
    withdraw_in_the_end(scene.ours);
    scene_close(&scene);
}

const struct CMUnitTest ucx_ipc_tests[] = {
    VARIANT(deregistered_memory_is_out_of_reach, "used"),
    VARIANT(deregistered_memory_is_out_of_reach, "unused"),
    cmocka_unit_test(closing_names_a_holder_that_has_not_let_go),
    VARIANT(the_target_waits_for_a_copy_that_is_queued, "deregistering"),
    VARIANT(the_target_waits_for_a_copy_that_is_queued, "revoking"),
    cmocka_unit_test(a_frozen_holder_fails_no_other_peer_and_is_let_off_once_dead),
    {0},
};
