/* Mappings whose leases go over a network, where a dead peer looks like one that is cut off. */
#include "groups.h"

#include <pthread.h>

static void open_over_tcp(struct fixture *fixture)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    fixture_open(fixture, "cuda_ipc", PLAIN, PLAIN, CHUNK);
    process_introduce(&fixture->us, &fixture->them);
}

static void take_lease(struct buffer holders, struct buffer owners)
{
    expect_text(expect_round_trip(holders, owners, KVF_ROUTE_CUDA_IPC).route_reason, "TCP to");
}

TEST(closing_names_a_holder_that_has_not_let_go)
{
    struct fixture fixture;
    open_over_tcp(&fixture);
    take_lease(fixture.theirs, fixture.ours);
    process_freeze(&fixture.them);
    capture_log();
    process_close_agent(&fixture.us);
    expect_text(captured_log(), "'them' does not answer, and may still have our memory mapped");
    process_thaw(&fixture.them);
    fixture_close(&fixture);
}

/* Our GPU stands still with a WRITE queued. */
static kvf_xfer *hold_a_write(struct fixture *fixture)
{
    take_lease(fixture->ours, fixture->theirs);
    fill_pattern(fixture->ours, 7);
    kvf_xfer *xfer = request(KVF_WRITE, fixture->ours, fixture->theirs, 8 * KIB);
    long before = fake_cuda_count("launches");
    fake_cuda_set("hold", 1);
    post_xfer(xfer);
    eventually(fake_cuda_count("launches") > before);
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
    need_fake_cuda();
    bool by_revoking = is_variant(state, "revoking");
    struct fixture fixture;
    open_over_tcp(&fixture);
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
    open_over_tcp(&fixture);
    struct process other = process_spawn("other", "KVFERRY_STALL_TIMEOUT_MS=0");
    struct buffer others = make_buffer(&other, PLAIN, CHUNK, THEIRS);
    process_introduce(&fixture.us, &other);
    take_lease(fixture.theirs, fixture.ours);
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

const struct CMUnitTest network_ipc_tests[] = {
    cmocka_unit_test(closing_names_a_holder_that_has_not_let_go),
    VARIANT(the_target_waits_for_a_copy_that_is_queued, "deregistering"),
    VARIANT(the_target_waits_for_a_copy_that_is_queued, "revoking"),
    cmocka_unit_test(a_frozen_holder_fails_no_other_peer_and_is_let_off_once_dead),
    {0},
};
