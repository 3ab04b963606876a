#include "base/codec.h"
#include "fleet.h"

#define SECRET "0123456789abcdef0123456789abcdef"
#define HALF (NEIGHBOUR_BYTES / 2)

static struct neighbours open_with_secrets(const char *initiators, const char *targets)
{
    return neighbours_open(agent_with("a", "KVFERRY_SECRET", initiators),
                           agent_with("b", "KVFERRY_SECRET", targets));
}

static void expect_shut_out(struct neighbours *both, kvf_status status, const char *naming)
{
    expect_ok(kvf_notification_send(both->initiator, "b", "psst", 4, NULL));
    expect_error(move_and_notify(both, KVF_WRITE), status, naming);
    expect_error(move_and_notify(both, KVF_READ), status, naming);
    expect_nothing_moved(both);
    expect_no_notification(both->target);
}

static void agents_with_one_secret_work_together(void **state)
{
    (void)state;
    struct neighbours both = open_with_secrets(SECRET, SECRET);
    assert_int_equal(neighbours_move(&both, NULL).route, route->large_route);
    expect_ok(move_and_notify(&both, KVF_WRITE));
    expect_notification(both.target, "a", "moved", 5);
    neighbours_close(&both);
}

static void metadata_is_not_enough_without_the_secret(void **state)
{
    (void)state;
    const char *const cases[][3] = {
        {SECRET "!", SECRET, "different values of KVFERRY_SECRET"},
        {NULL, SECRET, "the peer has a KVFERRY_SECRET, and this agent has none"},
        {SECRET, NULL, "this agent has a KVFERRY_SECRET, and the peer has none"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct neighbours both = open_with_secrets(cases[i][0], cases[i][1]);
        expect_shut_out(&both, KVF_ERR_MISMATCH, cases[i][2]);
        neighbours_close(&both);
    }
}

/* Adds the blob with one word changed, as someone who had to guess that word would. */
static void add_with_guess(kvf_agent *agent, char *blob, size_t length, char *word, uint64_t guess)
{
    store_u64(word, guess);
    store_u64(blob + length - 8, checksum(blob, length - 8));
    expect_ok(kvf_peer_add(agent, blob, length, NULL));
}

static void knowing_the_address_is_not_enough_without_the_metadata(void **state)
{
    (void)state;
    struct neighbours both = open_with_secrets(NULL, NULL);
    char *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(both.target, NULL, (void **)&blob, &length));
    char *instance = blob + 16 + 4 + strlen("b");
    expect_ok(kvf_peer_remove(both.initiator, "b"));
    add_with_guess(both.initiator, blob, length, instance, load_u64(instance) + 1);
    expect_shut_out(&both, KVF_ERR_DISCONNECTED, "not the agent that the metadata names");
    kvf_free(blob);
    neighbours_close(&both);
}

static kvf_status move_half(const struct neighbours *both, kvf_op op, size_t offset)
{
    kvf_xfer *xfer = make_xfer(both->initiator, op, block_at(both->ours, HALF), "b",
                               block_at(both->theirs + offset, HALF));
    kvf_status status = run_xfer(xfer);
    assert_int_equal(kvf_xfer_destroy(xfer), KVF_OK);
    return status;
}

static void a_blob_opens_only_the_regions_that_it_lists(void **state)
{
    (void)state;
    struct neighbours both = open_with_secrets(NULL, NULL);
    struct kvf_desc listed = block_at(both.theirs, HALF);
    register_block(both.target, both.theirs, HALF);
    struct kvf_metadata_opts opts = {
        .size = sizeof opts, .flags = KVF_METADATA_PARTIAL, .regions = &listed, .region_count = 1};
    char *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(both.target, &opts, (void **)&blob, &length));
    char *start = memmem(blob, length, &listed.address, sizeof listed.address);
    require(start);

    /* The listed key with a longer range, and then the keys next to it. */
    expect_ok(kvf_peer_remove(both.initiator, "b"));
    add_with_guess(both.initiator, blob, length, start + 8, listed.address + 2 * HALF);
    expect_error(move_half(&both, KVF_WRITE, HALF), KVF_ERR_INVALID, "out of range");
    expect_error(move_half(&both, KVF_READ, HALF), KVF_ERR_INVALID, "out of range");
    const uint64_t key = load_u64(start + 16);
    const uint64_t guesses[] = {key - 1, key + 1, 1, 0};
    for (size_t i = 0; i < COUNT_OF(guesses); i++) {
        expect_ok(kvf_peer_remove(both.initiator, "b"));
        add_with_guess(both.initiator, blob, length, start + 16, guesses[i]);
        expect_error(move_half(&both, KVF_WRITE, HALF), KVF_ERR_NOT_FOUND, "peer 'b'");
    }
    expect_nothing_moved(&both);
    kvf_free(blob);
    neighbours_close(&both);
}

static const struct kvf_register_opts read_only = {.size = sizeof read_only,
                                                   .flags = KVF_REGISTER_READ_ONLY};

static void a_read_only_region_cannot_be_written_even_by_a_peer_that_lies(void **state)
{
    (void)state;
    struct neighbours both = open_with_secrets(NULL, NULL);
    struct kvf_desc pool = block_at(both.theirs, NEIGHBOUR_BYTES);
    expect_ok(kvf_memory_deregister(both.target, KVF_MEM_DRAM, &pool, 1));
    expect_ok(kvf_memory_register(both.target, KVF_MEM_DRAM, &pool, 1, &read_only));
    introduce(both.target, both.initiator);
    struct kvf_desc ours = block_at(both.ours, NEIGHBOUR_BYTES);
    kvf_xfer *xfer = NULL;
    expect_error(kvf_xfer_create(both.initiator, KVF_WRITE, KVF_MEM_DRAM, &ours, "b", KVF_MEM_DRAM,
                                 &pool, 1, NULL, &xfer),
                 KVF_ERR_INVALID, "read-only");

    char *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(both.target, NULL, (void **)&blob, &length));
    char *start = memmem(blob, length, &pool.address, sizeof pool.address);
    require(start);
    expect_ok(kvf_peer_remove(both.initiator, "b"));
    add_with_guess(both.initiator, blob, length, start - 16, KVF_MEM_DRAM); /* and no flags */
    kvf_free(blob);
    expect_error(move_and_notify(&both, KVF_WRITE), KVF_ERR_INVALID,
                 "refused a block that is read-only");
    expect_nothing_moved(&both);
    expect_ok(move_and_notify(&both, KVF_READ));
    assert_int_equal(count_bytes(both.ours, NEIGHBOUR_BYTES, THEIRS), NEIGHBOUR_BYTES);
    neighbours_close(&both);
}

static void a_repeated_registration_must_agree_on_being_read_only(void **state)
{
    (void)state;
    static char memory[2];
    struct kvf_desc regions[] = {block_at(memory, 1), block_at(memory + 1, 1)};
    kvf_agent *agent = plain_agent("a");
    expect_ok(kvf_memory_register(agent, KVF_MEM_DRAM, &regions[1], 1, NULL));
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, regions, 2, &read_only), KVF_ERR_INVALID,
                 "already registered as writable");
    expect_error(kvf_memory_deregister(agent, KVF_MEM_DRAM, regions, 1), KVF_ERR_NOT_FOUND,
                 "range");
    for (int repeat = 0; repeat < 2; repeat++)
        expect_ok(kvf_memory_register(agent, KVF_MEM_DRAM, regions, 1, &read_only));
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, regions, 1, NULL), KVF_ERR_INVALID,
                 "already registered as read-only");
    expect_error(kvf_memory_register(agent, KVF_MEM_FILE, regions, 1, &read_only), KVF_ERR_INVALID,
                 "is for memory");
    struct kvf_register_opts newer = {.size = sizeof newer, .flags = UINT64_C(1) << 40};
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, regions, 1, &newer), KVF_ERR_UNSUPPORTED,
                 "unknown flags");
    kvf_agent_destroy(agent);
}

int test_access(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(agents_with_one_secret_work_together),
        cmocka_unit_test(metadata_is_not_enough_without_the_secret),
        cmocka_unit_test(knowing_the_address_is_not_enough_without_the_metadata),
        cmocka_unit_test(a_blob_opens_only_the_regions_that_it_lists),
        cmocka_unit_test(a_read_only_region_cannot_be_written_even_by_a_peer_that_lies),
        cmocka_unit_test(a_repeated_registration_must_agree_on_being_read_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
