/* What a handshake shows on the wire, and what may be done with a recording of it. */
#include "scripted/stage.h"

#include <sys/resource.h>

#define SECRET "0123456789abcdef0123456789abcdef"

static void reopen_with_secrets(const char *initiators, const char *targets)
{
    stage_close(NULL);
    const char *const secrets[] = {initiators, targets};
    kvf_agent *agents[2];
    for (size_t i = 0; i < 2; i++) {
        if (secrets[i])
            setenv("KVFERRY_SECRET", secrets[i], 1);
        agents[i] = stage_agent(i ? "target" : "initiator", "SCRIPT");
        unsetenv("KVFERRY_SECRET");
    }
    stage = neighbours_open(agents[0], agents[1]);
}

static kvf_xfer *reconnect_and_write(void)
{
    script_cut();
    stage_step();
    return stage_post(KVF_WRITE, 0, SMALL, SMALL, "done");
}

static uint64_t instance_of(kvf_agent *agent)
{
    char *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(agent, NULL, (void **)&blob, &length));
    uint64_t instance = load_u64(blob + 16 + 4 + strlen(kvf_agent_name(agent)));
    kvf_free(blob);
    return instance;
}

static void no_frame_holds_the_secret_or_the_way_into_the_initiator(void **state)
{
    (void)state;
    reopen_with_secrets(SECRET, SECRET);
    uint64_t instance = instance_of(stage.initiator);
    kvf_xfer *xfer = reconnect_and_write();
    assert_int_equal(header_load(script.frames[0].data).value, instance_of(stage.target));
    for (; script.frame_count; stage_step()) {
        struct script_frame frame = script_take(0);
        assert_null(memmem(frame.data, frame.length, SECRET, 8));
        assert_null(memmem(frame.data, frame.length, &instance, sizeof instance));
        script_deliver(frame);
    }
    expect_ok(stage_finish(xfer));
}

static void a_recorded_proof_or_welcome_is_of_no_use(void **state)
{
    (void)state;
    const enum message_kind kinds[] = {MESSAGE_PROOF, MESSAGE_WELCOME};
    reopen_with_secrets(SECRET, SECRET);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        char recording[3 * HEADER_BYTES];
        kvf_xfer *xfer = reconnect_and_write();
        struct script_frame *frame = stage_advance_to(kinds[i]);
        require(frame->length <= sizeof recording);
        memcpy(recording, frame->data, frame->length);
        expect_ok(kvf_xfer_destroy(xfer));

        xfer = reconnect_and_write();
        frame = stage_advance_to(kinds[i]);
        memcpy(frame->data, recording, frame->length);
        stage_deliver_all();
        expect_error(stage_finish(xfer), KVF_ERR_MISMATCH, "KVFERRY_SECRET");
    }
    expect_nothing_moved(&stage);
}

static void nothing_is_served_in_place_of_a_proof(void **state)
{
    (void)state;
    reopen_with_secrets(SECRET, SECRET);
    kvf_xfer *xfer = reconnect_and_write();
    struct script_frame *frame = stage_advance_to(MESSAGE_PROOF);
    header_store(frame->data,
                 &(struct header){.kind = MESSAGE_NOTIF, .value = frame->length - HEADER_BYTES});
    stage_deliver_all();
    expect_error(stage_finish(xfer), KVF_ERR_MISMATCH, "no proof");
    assert_int_equal(stage_count_notifications(), 0);
}

static void notifications_beyond_the_credit_end_the_connection(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, "done");
    struct script_frame *frame = stage_advance_to(MESSAGE_NOTIF);
    header_store(frame->data, &(struct header){.kind = MESSAGE_NOTIF, .value = NOTIF_CREDIT});
    expect_ok(stage_finish(xfer));
    xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
    stage_deliver_all();
    expect_error(stage_finish(xfer), KVF_ERR_MISMATCH, "than were allowed");
}

/* Only the initiator learns that the first connection broke, and its last message comes late. */
static void a_new_connection_does_not_overtake_a_broken_ones_notifications(void **state)
{
    (void)state;
    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
    struct script_frame answer = *stage_advance_to(MESSAGE_DATA);
    script_take(0);
    expect_ok(kvf_notification_send(stage.initiator, "target", "1", 1, NULL));
    stage_step();
    struct script_frame late = script_take(0);
    answer.length = 1;
    script_deliver(answer);
    stage_step();
    expect_error(stage_finish(xfer), KVF_ERR_MISMATCH, "cut short");

    expect_ok(kvf_notification_send(stage.initiator, "target", "2", 1, NULL));
    stage_advance_to(MESSAGE_CREDIT_REQUEST);
    script_deliver(script_take(0));
    assert_int_equal(script.frame_count, 0);
    script_deliver(late);
    for (const char *expected = "12"; *expected; expected++) {
        struct kvf_notification *got = stage_await_notification();
        assert_int_equal(*(const char *)got->message, *expected);
        kvf_free(got);
    }
}

static void a_fleet_may_connect_at_once_under_a_low_limit_on_files(void **state)
{
    (void)state;
    kvf_agent *fleet[40]; /* more than an eighth of the limit */
    struct rlimit files;
    require(getrlimit(RLIMIT_NOFILE, &files) == 0);
    require(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, files.rlim_max}) == 0);
    for (size_t i = 0; i < COUNT_OF(fleet); i++) {
        fleet[i] = stage_agent("one of many", "SCRIPT");
        introduce(stage.target, fleet[i]);
        expect_ok(kvf_notification_send(fleet[i], "target", &i, sizeof i, NULL));
    }
    for (int round = 0; round < 4; round++) {
        for (size_t i = 0; i < COUNT_OF(fleet); i++)
            kvf_agent_progress(fleet[i]);
        while (script.frame_count)
            script_deliver(script_take(0));
    }
    size_t count = stage_count_notifications();
    script_cut();
    for (size_t i = 0; i < COUNT_OF(fleet); i++)
        kvf_agent_destroy(fleet[i]);
    require(setrlimit(RLIMIT_NOFILE, &files) == 0);
    assert_int_equal(count, COUNT_OF(fleet));
}

static void unfinished_handshakes_are_limited_and_keep_no_peer_out(void **state)
{
    (void)state;
    const size_t limit = 4096;
    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, SMALL, SMALL, NULL);
    stage_settle();
    expect_ok(stage_finish(xfer));
    size_t before = script.channels;
    for (size_t added = 1; added <= limit + 100; added++) {
        script_add_pending_conn();
        if (added < limit)
            continue;
        stage_step();
        assert_int_equal(script.channels, before + limit);
    }
    expect_ok(kvf_peer_remove(stage.initiator, "target"));
    introduce(stage.target, stage.initiator);
    xfer = stage_post(KVF_WRITE, 0, SMALL, SMALL, NULL);
    stage_settle();
    expect_ok(stage_finish(xfer));
}

int test_handshake(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(no_frame_holds_the_secret_or_the_way_into_the_initiator),
        STAGE_TEST(unfinished_handshakes_are_limited_and_keep_no_peer_out),
        STAGE_TEST(a_recorded_proof_or_welcome_is_of_no_use),
        STAGE_TEST(nothing_is_served_in_place_of_a_proof),
        STAGE_TEST(notifications_beyond_the_credit_end_the_connection),
        STAGE_TEST(a_new_connection_does_not_overtake_a_broken_ones_notifications),
        STAGE_TEST(a_fleet_may_connect_at_once_under_a_low_limit_on_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
