#include "fleet.h"

#define INBOX_MIB "2"
/* The inbox, and what the transports and the senders' short queues hold. */
#define MAX_GROWTH (24 * MIB)
#define FULL "KVFERRY_INBOX_MIB"

static char message[16 * KIB];

static struct neighbours open_with_small_inbox(void)
{
    struct neighbours both = neighbours_open(plain_agent("a"), agent_with("b", FULL, INBOX_MIB));
    neighbours_move(&both, NULL);
    return both;
}

static const char *numbered(size_t number)
{
    memcpy(message, &number, sizeof number);
    return message;
}

/* Sends different messages until one is refused. Returns how many were taken. */
static size_t flood(kvf_agent *sender, const char *peer)
{
    size_t ceiling = heap_bytes() + MAX_GROWTH;
    for (size_t sent = 0;; sent++) {
        kvf_status status =
            kvf_notification_send(sender, peer, numbered(sent), sizeof message, NULL);
        if (status) {
            expect_error(status, KVF_ERR_LIMIT, FULL);
            return sent;
        }
        assert_true(heap_bytes() < ceiling);
        /* The refusal takes a round trip, and the sender's own queue has a test of its own. */
        if (sent * sizeof message > 3 * MIB)
            sleep_ms(sent * sizeof message > 6 * MIB ? 100 : 1);
    }
}

static void identical_notifications_are_kept_as_a_count(void **state)
{
    (void)state;
    const size_t count = 2560; /* twenty times the inbox */
    struct neighbours both = open_with_small_inbox();
    struct neighbours other = neighbours_join(&both, plain_agent("c"));
    struct kvf_desc byte[] = {block_at(both.ours, 1), block_at(both.theirs, 1)};
    kvf_xfer *xfers[] = {
        make_xfer(both.initiator, KVF_READ, byte[0], "b", byte[1]),
        make_xfer(other.initiator, KVF_READ, block_at(both.ours + 1, 1), "b", byte[1])};
    size_t ceiling = heap_bytes() + MAX_GROWTH;
    for (size_t i = 0; i < count; i++) {
        expect_ok(kvf_xfer_set_notification(xfers[i % 2], numbered(i % 2), sizeof message));
        expect_ok(run_xfer(xfers[i % 2]));
    }
    assert_true(heap_bytes() < ceiling);

    size_t counts[2] = {0, 0};
    for (size_t i = 0; i < count; i++) {
        struct kvf_notification *got = NULL;
        expect_ok(kvf_notification_receive(both.target, TEST_TIMEOUT_MS, &got));
        size_t sender = strcmp(got->sender, "c") == 0;
        assert_int_equal(got->length, sizeof message);
        assert_true(memcmp(got->message, numbered(sender), sizeof message) == 0);
        counts[sender]++;
        kvf_free(got);
    }
    assert_int_equal(counts[0], counts[1]);
    expect_no_notification(both.target);
    expect_ok(kvf_xfer_destroy(xfers[0]));
    expect_ok(kvf_xfer_destroy(xfers[1]));
    kvf_agent_destroy(other.initiator);
    neighbours_close(&both);
}

static void counting_keeps_a_senders_order(void **state)
{
    (void)state;
    static const char letters[] = "aaabbabccca";
    struct neighbours both = open_with_small_inbox();
    for (const char *letter = letters; *letter; letter++)
        expect_ok(kvf_notification_send(both.initiator, "b", letter, 1, NULL));
    neighbours_move(&both, NULL);
    for (const char *letter = letters; *letter; letter++)
        expect_notification(both.target, "a", letter, 1);
    expect_no_notification(both.target);
    neighbours_close(&both);
}

static void a_full_inbox_refuses_its_flooder_and_loses_nothing(void **state)
{
    (void)state;
    struct neighbours both = open_with_small_inbox();
    size_t taken = flood(both.initiator, "b");
    assert_true(taken * sizeof message > 2 * MIB - 64 * KIB);

    neighbours_move(&both, NULL);
    expect_error(move_and_notify(&both, KVF_WRITE), KVF_ERR_LIMIT, FULL);
    assert_int_equal(count_bytes(both.theirs, NEIGHBOUR_BYTES, OURS), NEIGHBOUR_BYTES);

    for (size_t i = 0; i < taken; i++)
        expect_notification(both.target, "a", numbered(i), sizeof message);
    expect_no_notification(both.target);
    expect_ok(move_and_notify(&both, KVF_WRITE));
    expect_ok(kvf_notification_send(both.initiator, "b", "again", 5, NULL));
    expect_notification(both.target, "a", "moved", 5);
    expect_notification(both.target, "a", "again", 5);
    neighbours_close(&both);
}

static void one_senders_flood_shuts_out_no_other(void **state)
{
    (void)state;
    struct neighbours both = open_with_small_inbox();
    flood(both.initiator, "b");
    struct neighbours other = neighbours_join(&both, plain_agent("c"));
    expect_ok(move_and_notify(&other, KVF_READ));
    kvf_agent_destroy(other.initiator);
    neighbours_close(&both);
}

static void an_agents_own_notifications_have_the_same_limit(void **state)
{
    (void)state;
    kvf_agent *agent = agent_with("a", FULL, INBOX_MIB);
    size_t taken = flood(agent, "a");
    for (size_t i = 0; i < taken; i++)
        expect_notification(agent, "a", numbered(i), sizeof message);
    expect_ok(kvf_notification_send(agent, "a", "again", 5, NULL));
    expect_notification(agent, "a", "again", 5);
    kvf_agent_destroy(agent);
}

static void a_notification_may_be_larger_than_the_inbox(void **state)
{
    (void)state;
    struct neighbours both = open_with_small_inbox();
    char *large = malloc(3 * MIB);
    require(large);
    for (uint64_t round = 0; round < 3; round++) {
        fill_random(large, 3 * MIB, round);
        expect_ok(kvf_notification_send(both.initiator, "b", large, 3 * MIB, NULL));
        expect_notification(both.target, "a", large, 3 * MIB);
    }
    free(large);
    neighbours_close(&both);
}

static void a_connection_past_the_limit_is_refused_until_another_ends(void **state)
{
    (void)state;
    struct neighbours both =
        neighbours_open(plain_agent("a"), agent_with("b", "KVFERRY_MAX_CONNECTIONS", "1"));
    struct neighbours late = {plain_agent("c"), both.target, both.ours, both.theirs};
    register_block(late.initiator, both.ours, NEIGHBOUR_BYTES);
    introduce(both.target, late.initiator);
    neighbours_move(&both, NULL);
    expect_error(move_and_notify(&late, KVF_WRITE), KVF_ERR_LIMIT, "KVFERRY_MAX_CONNECTIONS");
    expect_nothing_moved(&both);
    neighbours_move(&both, NULL);

    expect_ok(kvf_peer_remove(both.initiator, "b"));
    eventually(move_and_notify(&late, KVF_WRITE) == KVF_OK);
    kvf_agent_destroy(late.initiator);
    neighbours_close(&both);
}

static void a_limit_that_makes_no_sense_is_named(void **state)
{
    (void)state;
    const char *const variables[] = {FULL, "KVFERRY_MAX_CONNECTIONS"};
    const char *const values[] = {"0", "many", "-1"};
    for (size_t i = 0; i < COUNT_OF(variables) * COUNT_OF(values); i++) {
        kvf_agent *agent = NULL;
        setenv(variables[i % 2], values[i / 2], 1);
        kvf_status status = kvf_agent_create("a", NULL, &agent);
        unsetenv(variables[i % 2]);
        expect_error(status, KVF_ERR_INVALID, variables[i % 2]);
    }
}

int test_limits(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(identical_notifications_are_kept_as_a_count),
        cmocka_unit_test(counting_keeps_a_senders_order),
        cmocka_unit_test(a_full_inbox_refuses_its_flooder_and_loses_nothing),
        cmocka_unit_test(one_senders_flood_shuts_out_no_other),
        cmocka_unit_test(an_agents_own_notifications_have_the_same_limit),
        cmocka_unit_test(a_notification_may_be_larger_than_the_inbox),
        cmocka_unit_test(a_connection_past_the_limit_is_refused_until_another_ends),
        cmocka_unit_test(a_limit_that_makes_no_sense_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
