/* UCX's own cuda_ipc lane, which maps the target's memory and checks no key. The two processes play
 * hosts of one NVLink cluster. */
#include "groups.h"

#include <pthread.h>

/* The target is in this process. */
static void open_lane(struct fixture *fixture)
{
    need_fake_cuda();
    setenv(PROCESS_BACKEND, "UCX", 1);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_UCX_DIRECT_THRESHOLD", "1", 1);
    setenv("KVFERRY_UCX_OWN_TCP", "yes", 1); /* the default, under which a fabric opens UCX's TCP */
    setenv("FAKE_CUDA_FABRIC", "1", 1);
    *fixture = (struct fixture){.them = process_spawn("them", NULL), .us = process_here("us")};
    fixture->ours = make_buffer(&fixture->us, FABRIC, CHUNK, OURS);
    fixture->theirs = make_buffer(&fixture->them, FABRIC, CHUNK, THEIRS);
    process_introduce(&fixture->us, &fixture->them);
}

static void use_lane(struct buffer local, struct buffer remote)
{
    long before = process_count(local.process, "bytes_between_devices");
    expect_round_trip(local, remote, KVF_ROUTE_DIRECT);
    assert_int_equal(process_count(local.process, "bytes_between_devices") - before, 2 * CHUNK);
}

TEST(deregistered_memory_is_out_of_reach)
{
    struct fixture fixture;
    open_lane(&fixture);
    struct buffer kept = make_buffer(&fixture.us, FABRIC, CHUNK, OURS);
    process_introduce(&fixture.us, &fixture.them);
    use_lane(fixture.theirs, is_variant(state, "used") ? fixture.ours : kept);
    deregister_with_retries(fixture.ours);
    fill_pattern(fixture.ours, OURS);
    fill_pattern(fixture.theirs, THEIRS);
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++)
        assert_int_equal(transfer(op, fixture.theirs, fixture.ours, NULL), KVF_ERR_NOT_FOUND);
    assert_true(has_pattern(fixture.ours, OURS) && has_pattern(fixture.theirs, THEIRS));
    use_lane(fixture.theirs, kept);

    expect_done(&fixture.us, register_buffer(fixture.ours));
    process_introduce(&fixture.us, &fixture.them);
    use_lane(fixture.theirs, fixture.ours);
    fixture_close(&fixture);
}

TEST(closing_names_a_holder_that_has_not_let_go)
{
    struct fixture fixture;
    open_lane(&fixture);
    use_lane(fixture.theirs, fixture.ours);
    process_freeze(&fixture.them);
    capture_log();
    process_close_agent(&fixture.us);
    expect_text(captured_log(), "'them' does not answer, and may still have our GPU memory mapped");
    process_thaw(&fixture.them);
    fixture_close(&fixture);
}

/* Here the initiator is in this process, and its GPU stands still with a WRITE queued. */
static kvf_xfer *hold_a_write(struct fixture *fixture)
{
    process_introduce(&fixture->them, &fixture->us);
    use_lane(fixture->ours, fixture->theirs);
    fill_pattern(fixture->ours, 7);
    kvf_xfer *xfer = request(KVF_WRITE, fixture->ours, fixture->theirs, CHUNK);
    long before = fake_cuda_count("engine_copies");
    fake_cuda_set("hold", 1);
    post_xfer(xfer);
    eventually(fake_cuda_count("engine_copies") > before);
    return xfer;
}

static kvf_status revoke_us(kvf_agent *agent, void *timeout_ms)
{
    return kvf_peer_revoke(agent, "us", *(int64_t *)timeout_ms);
}

static kvf_status shut_out(struct fixture *fixture, bool by_revoking)
{
    return by_revoking
               ? process_call(&fixture->them, revoke_us, &(int64_t){QUIET_MS}, sizeof(int64_t))
               : deregister_buffer(fixture->theirs);
}

TEST(the_target_waits_for_a_copy_that_is_queued)
{
    bool by_revoking = is_variant(state, "revoking");
    struct fixture fixture;
    open_lane(&fixture);
    kvf_xfer *xfer = hold_a_write(&fixture);
    assert_int_equal(shut_out(&fixture, by_revoking), KVF_ERR_BUSY);
    assert_false(has_pattern(fixture.theirs, 7));
    fake_cuda_set("hold", 0);
    eventually(shut_out(&fixture, by_revoking) == KVF_OK);
    assert_true(has_pattern(fixture.theirs, 7));
    eventually(kvf_xfer_destroy(xfer) == KVF_OK);
    fixture_close(&fixture);
}

static void *try_to_deregister(void *buffer)
{
    return (void *)(intptr_t)deregister_buffer(*(struct buffer *)buffer);
}

TEST(a_frozen_holder_fails_no_other_peer_and_is_let_off_once_dead)
{
    setenv("KVFERRY_STALL_TIMEOUT_MS", "4000", 1); /* which shortens the leases */
    struct fixture fixture;
    open_lane(&fixture);
    struct process other = process_spawn("other", "KVFERRY_STALL_TIMEOUT_MS=0");
    struct buffer others = make_buffer(&other, FABRIC, CHUNK, THEIRS);
    process_introduce(&fixture.us, &other);
    use_lane(fixture.theirs, fixture.ours);
    process_freeze(&fixture.them);

    pthread_t thread;
    void *status;
    require(pthread_create(&thread, NULL, try_to_deregister, &fixture.ours) == 0);
    sleep_ms(QUIET_MS);
    expect_done(&other, transfer(KVF_READ, others, fixture.ours, NULL));
    pthread_join(thread, &status);
    assert_int_equal((intptr_t)status, KVF_ERR_BUSY);

    process_kill(&fixture.them);
    process_end(&other);
    deregister_with_retries(fixture.ours);
    fixture_close(&fixture);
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
