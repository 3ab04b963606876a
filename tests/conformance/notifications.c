#include "conformance/suites.h"
#include "support/pair.h"

static void send_message(struct pair *pair, const void *message, size_t length)
{
    expect_ok(kvf_notification_send(pair->agent, pair->target.name, message, length, NULL));
}

static void an_attached_message_comes_once_after_the_data_without_polling(void **state)
{
    struct pair *pair = *state;
    for (int round = 0; round < 4; round++) {
        kvf_op op = round % 2 ? KVF_WRITE : KVF_READ;
        size_t block = round < 2 ? SMALL : LARGE;
        int value = op == KVF_READ ? THEIRS : OURS;
        pair_refill(pair);
        kvf_xfer *xfer = pair_xfer(pair, op, 0, POOL_BYTES, block);
        expect_ok(kvf_xfer_set_notification(xfer, "a\0b", 3));
        post_xfer(xfer);
        expect_message(pair, "a\0b", 3);
        assert_int_equal(*pair_look(pair, destination_of(op), POOL_BYTES - 1, 1), value);
        assert_int_equal(pair_count(pair, destination_of(op), 0, POOL_BYTES, value), POOL_BYTES);
        expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
        expect_route(pair, xfer, block);
        expect_ok(kvf_xfer_destroy(xfer));
    }
    expect_no_message(pair);
}

static void a_message_repeats_with_each_post_until_it_is_changed(void **state)
{
    struct pair *pair = *state;
    const struct kvf_desc nothing = block_at(NULL, 0);
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(pair->agent, KVF_WRITE, setup_type(pair->setup, HERE), &nothing,
                              pair->target.name, setup_type(pair->setup, THERE), &nothing, 1, NULL,
                              &xfer));
    expect_ok(kvf_xfer_set_notification(xfer, "first", 5));
    expect_ok(run_xfer(xfer));
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_set_notification(xfer, pair->pool.view, 300 * KIB));
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_set_notification(xfer, NULL, 0));
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    expect_message(pair, "first", 5);
    expect_message(pair, "first", 5);
    expect_message(pair, pair->pool.view, 300 * KIB);
    expect_no_message(pair);
}

static size_t length_of_message(size_t number)
{
    if (number == 250)
        return POOL_BYTES - 500;
    return number % 100 == 7 ? 70 * KIB + number : number % 5;
}

static void standalone_messages_of_any_size_keep_their_order(void **state)
{
    struct pair *pair = *state;
    fill_random(pair->pool.view, POOL_BYTES, 1);
    for (size_t i = 0; i < 500; i++)
        send_message(pair, pair->pool.view + i, length_of_message(i));
    for (size_t i = 0; i < 500; i++)
        expect_message(pair, pair->pool.view + i, length_of_message(i));
    expect_no_message(pair);
}

static void a_message_still_leaves_when_the_peer_is_removed(void **state)
{
    struct pair *pair = pair_of_processes(state);
    send_message(pair, pair->pool.view, MIB);
    expect_ok(kvf_peer_remove(pair->agent, "target"));
    expect_error(kvf_notification_send(pair->agent, "target", "", 0, NULL), KVF_ERR_NOT_FOUND,
                 "'target'");
    expect_message(pair, pair->pool.view, MIB);
}

static void a_message_still_leaves_when_the_agent_closes(void **state)
{
    struct pair *pair = pair_of_processes(state);
    expect_ok(pair_move(pair, KVF_READ, 0, SMALL, SMALL));
    send_message(pair, "bye", 3);
    kvf_agent_destroy(pair->agent);
    pair->agent = NULL;
    expect_message(pair, "bye", 3);
}

int test_notifications(void)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(an_attached_message_comes_once_after_the_data_without_polling),
        PAIR_TEST(a_message_repeats_with_each_post_until_it_is_changed),
        PAIR_TEST(standalone_messages_of_any_size_keep_their_order),
        PAIR_TEST(a_message_still_leaves_when_the_peer_is_removed),
        PAIR_TEST(a_message_still_leaves_when_the_agent_closes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
