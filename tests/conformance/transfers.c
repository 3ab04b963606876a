#include "conformance/suites.h"
#include "support/pair.h"

#include <poll.h>
#include <pthread.h>

#define MAX_BLOCKS 2048
#define THREADS 4

struct lists {
    kvf_list *local, *remote;
};

static struct lists prepare_pools(struct pair *pair, size_t block, size_t stride)
{
    struct lists lists = {NULL, NULL};
    struct kvf_strided_desc run = {pair->pool.address, block, 0, stride, POOL_BYTES / stride};
    expect_ok(kvf_list_prepare_strided(pair->agent, NULL, setup_type(pair->setup, HERE), &run, 1,
                                       &lists.local));
    run.address = pair->target.pool.address;
    expect_ok(kvf_list_prepare_strided(pair->agent, pair->target.name,
                                       setup_type(pair->setup, THERE), &run, 1, &lists.remote));
    return lists;
}

static void destroy_lists(struct lists lists)
{
    kvf_list_destroy(lists.local);
    kvf_list_destroy(lists.remote);
}

/* The indices are distinct, since the step is a prime that divides no total. */
static void pick_scattered(int64_t *indices, size_t count, size_t total, uint64_t *seed)
{
    size_t start = random_below(seed, total);
    for (size_t i = 0; i < count; i++)
        indices[i] = (int64_t)((start + i * 1000003) % total);
}

/* Runs the request, and compares both pools with what plain copies would have left. */
static void expect_same_as_copying(struct pair *pair, kvf_xfer *xfer, kvf_op op,
                                   const size_t (*blocks)[3], size_t count)
{
    unsigned char *source = pair_pool(pair, source_of(op))->view;
    unsigned char *expected = view_map(-1);
    pair_fill(pair, destination_of(op), 0, POOL_BYTES, 0);
    size_t longest = 0;
    for (size_t i = 0; i < count; i++) {
        size_t from = blocks[i][op == KVF_READ];
        fill_random(source + from, blocks[i][2], i);
        memcpy(expected + blocks[i][op != KVF_READ], source + from, blocks[i][2]);
        longest = max_u64(longest, blocks[i][2]);
    }
    pair_store(pair, source_of(op), 0, POOL_BYTES);
    expect_ok(run_xfer(xfer));
    assert_true(memcmp(pair_look(pair, destination_of(op), 0, POOL_BYTES), expected, POOL_BYTES) ==
                0);
    expect_route(pair, xfer, longest);
    expect_ok(kvf_xfer_destroy(xfer));
    view_unmap(expected);
}

static void scattered_blocks_arrive_and_nothing_else_changes(void **state)
{
    struct pair *pair = *state;
    static const size_t sizes[] = {1, 63, SMALL, 1152, 4 * KIB, 18 * KIB + 1, 300 * KIB};
    static int64_t indices[2][MAX_BLOCKS];
    static size_t blocks[MAX_BLOCKS][3];
    uint64_t seed = 1;
    for (size_t round = 0; round < 2 * COUNT_OF(sizes); round++) {
        size_t size = sizes[round / 2];
        size_t stride = size + 3;
        size_t count = min_u64(MAX_BLOCKS, POOL_BYTES / stride / 3);
        pick_scattered(indices[0], count, POOL_BYTES / stride, &seed);
        pick_scattered(indices[1], count, POOL_BYTES / stride, &seed);
        for (size_t i = 0; i < count; i++) {
            blocks[i][0] = (size_t)indices[0][i] * stride;
            blocks[i][1] = (size_t)indices[1][i] * stride;
            blocks[i][2] = size;
        }
        kvf_op op = round % 2 ? KVF_WRITE : KVF_READ;
        if (!pair_can(pair, op))
            continue;
        struct lists lists = prepare_pools(pair, size, stride);
        kvf_xfer *xfer = NULL;
        expect_ok(kvf_xfer_pick(op, lists.local, indices[0], lists.remote, indices[1], count, NULL,
                                &xfer));
        destroy_lists(lists);
        expect_same_as_copying(pair, xfer, op, (const size_t (*)[3])blocks, count);
    }
}

static void mixed_sizes_arrive_in_one_request(void **state)
{
    struct pair *pair = *state;
    static size_t blocks[MAX_BLOCKS][3];
    static struct kvf_desc descs[2][MAX_BLOCKS];
    for (uint64_t round = 0, seed = 2; round < 4; round++) {
        size_t count = 0;
        for (size_t at = 0; at < POOL_BYTES / 2 && count < MAX_BLOCKS; count++) {
            size_t size = count ? random_below(&seed, 1U << random_below(&seed, 19)) : 2 * MIB + 1;
            blocks[count][0] = at;
            blocks[count][1] = POOL_BYTES - at - size;
            blocks[count][2] = size;
            descs[0][count] = size ? pair_block(pair, HERE, at, size) : block_at(NULL, 0);
            descs[1][count] = pair_block(pair, THERE, blocks[count][1], size);
            at += size + 1;
        }
        kvf_op op = round % 2 ? KVF_WRITE : KVF_READ;
        if (!pair_can(pair, op))
            continue;
        kvf_xfer *xfer = NULL;
        expect_ok(kvf_xfer_create(pair->agent, op, setup_type(pair->setup, HERE), descs[0],
                                  pair->target.name, setup_type(pair->setup, THERE), descs[1],
                                  count, NULL, &xfer));
        expect_same_as_copying(pair, xfer, op, (const size_t (*)[3])blocks, count);
    }
}

static void neighbours_merge_unless_told_not_to(void **state)
{
    struct pair *pair = pair_that_writes_anywhere(state);
    struct lists lists = prepare_pools(pair, SMALL, SMALL);
    const int64_t here[] = {0, 1, 2, 3, 9, 10};
    const int64_t there[] = {4, 5, 6, 8, 9, 10};
    for (uint32_t flags = 0; flags <= KVF_XFER_NO_MERGE; flags++) {
        kvf_xfer *xfer = NULL;
        struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = flags};
        pair_refill(pair);
        expect_ok(
            kvf_xfer_pick(KVF_WRITE, lists.local, here, lists.remote, there, 6, &opts, &xfer));
        assert_int_equal(describe_xfer(xfer).descriptors, flags ? 6 : 3);
        expect_ok(run_xfer(xfer));
        expect_route(pair, xfer, SMALL);
        assert_int_equal(pair_count(pair, THERE, 0, 16 * SMALL, OURS), 6 * SMALL);
        assert_int_equal(*pair_look(pair, THERE, 7 * SMALL, 1), THEIRS);
        expect_ok(kvf_xfer_destroy(xfer));
    }
    destroy_lists(lists);
}

static void a_request_can_be_posted_again_and_tells_its_timing(void **state)
{
    struct pair *pair = *state;
    kvf_xfer *xfer = pair_xfer(pair, KVF_READ, 0, 4 * LARGE, LARGE);
    expect_error(kvf_xfer_test(xfer), KVF_ERR_NOT_POSTED, "not been posted");
    uint64_t ended_ns = 0;
    for (int value = 10; value < 14; value++) {
        pair_fill(pair, THERE, 0, 4 * LARGE, value);
        post_xfer(xfer);
        while (kvf_xfer_test(xfer) == KVF_IN_PROGRESS)
            sleep_ms(value % 2);
        expect_ok(kvf_xfer_test(xfer));
        assert_int_equal(pair_count(pair, HERE, 0, 4 * LARGE, value), 4 * LARGE);
        expect_route(pair, xfer, LARGE);

        struct kvf_xfer_info info = describe_xfer(xfer);
        assert_int_equal(info.bytes, 4 * LARGE);
        assert_true(info.start_ns > ended_ns && info.post_ns > 0 && info.operations > 0);
        assert_true(info.transfer_ns >= info.post_ns && info.fenced);
        ended_ns = info.start_ns + info.transfer_ns;
    }
    expect_ok(kvf_xfer_destroy(xfer));
}

static void the_descriptor_announces_the_end_of_many_requests(void **state)
{
    struct pair *pair = *state;
    struct pollfd readable = {.events = POLLIN};
    expect_ok(kvf_agent_fd(pair->agent, &readable.fd));
    kvf_xfer *xfers[200];
    size_t each = 32 * KIB;
    bool writes = pair_can(pair, KVF_WRITE);
    for (size_t i = 0; i < COUNT_OF(xfers); i++) {
        xfers[i] = pair_xfer(pair, i % 2 || !writes ? KVF_READ : KVF_WRITE, i * each, each,
                             i % 3 ? SMALL : each);
        post_xfer(xfers[i]);
    }
    /* Describing does no work, so nothing but the descriptor keeps this going. */
    for (size_t ended = 0; ended < COUNT_OF(xfers);) {
        assert_int_equal(poll(&readable, 1, TEST_TIMEOUT_MS), 1);
        kvf_agent_progress(pair->agent);
        while (ended < COUNT_OF(xfers) && describe_xfer(xfers[ended]).transfer_ns)
            ended++;
    }
    for (size_t i = 0; i < COUNT_OF(xfers); i++) {
        expect_ok(kvf_xfer_test(xfers[i]));
        expect_route(pair, xfers[i], i % 3 ? SMALL : each);
        assert_int_equal(pair_count(pair, THERE, i * each, each, i % 2 || !writes ? THEIRS : OURS),
                         each);
        expect_ok(kvf_xfer_destroy(xfers[i]));
    }
    expect_same_start(pair, COUNT_OF(xfers) * each);

    int rounds = 0;
    for (; rounds < 1000 && poll(&readable, 1, 1); rounds++)
        kvf_agent_progress(pair->agent);
    assert_true(rounds < 1000);
}

struct caller {
    pthread_t thread;
    struct pair *pair;
    size_t offset;
    kvf_xfer *xfers[2];
    int good;
};

static void *write_and_read_back(void *argument)
{
    struct caller *caller = argument;
    const struct pair *pair = caller->pair;
    for (int value = 10; value < 30; value++) {
        pair_fill(pair, HERE, caller->offset, LARGE, value);
        bool written = run_xfer(caller->xfers[0]) == KVF_OK;
        pair_fill(pair, HERE, caller->offset, LARGE, 0);
        kvf_status status = kvf_xfer_post(caller->xfers[1]);
        while (status == KVF_IN_PROGRESS)
            status = kvf_xfer_test(caller->xfers[1]);
        caller->good += written && status == KVF_OK &&
                        pair_count(pair, HERE, caller->offset, LARGE, value) == LARGE;
    }
    return NULL;
}

static void threads_share_an_agent(void **state)
{
    struct pair *pair = pair_that_writes_anywhere(state);
    struct caller callers[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        callers[i] = (struct caller){.pair = pair, .offset = i * MIB};
        callers[i].xfers[0] = pair_xfer(pair, KVF_WRITE, i * MIB, LARGE, i % 2 ? LARGE : 32);
        callers[i].xfers[1] = pair_xfer(pair, KVF_READ, i * MIB, LARGE, i % 2 ? 32 : LARGE);
        require(pthread_create(&callers[i].thread, NULL, write_and_read_back, &callers[i]) == 0);
    }
    for (int i = 0; i < 10; i++) {
        target_introduce(&pair->target, pair->agent);
        pair_register(pair, HERE, 6 * MIB, SMALL);
        expect_ok(pair_deregister(pair, HERE, 6 * MIB, SMALL));
    }
    for (size_t i = 0; i < THREADS; i++) {
        pthread_join(callers[i].thread, NULL);
        assert_int_equal(callers[i].good, 20);
        expect_route(pair, callers[i].xfers[0], i % 2 ? LARGE : 32);
        expect_route(pair, callers[i].xfers[1], i % 2 ? 32 : LARGE);
        expect_ok(kvf_xfer_destroy(callers[i].xfers[0]));
        expect_ok(kvf_xfer_destroy(callers[i].xfers[1]));
    }
}

static void both_agents_can_initiate_and_removal_is_one_sided(void **state)
{
    struct pair *pair = pair_of_processes(state);
    struct kvf_desc ours = pair_block(pair, HERE, 0, LARGE);
    kvf_xfer *xfer = pair_xfer(pair, KVF_READ, MIB, MIB, LARGE);
    post_xfer(xfer);
    expect_ok(target_pull(&pair->target, pair->agent, "initiator", ours));
    expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    expect_route(pair, xfer, LARGE);
    expect_ok(kvf_xfer_destroy(xfer));
    assert_int_equal(pair_count(pair, THERE, 0, 2 * LARGE, OURS), LARGE);

    expect_ok(kvf_peer_remove(pair->agent, "target"));
    pair_fill(pair, HERE, 0, LARGE, 7);
    expect_ok(target_pull(&pair->target, pair->agent, "initiator", ours));
    assert_int_equal(pair_count(pair, THERE, 0, 2 * LARGE, 7), LARGE);
}

/* Within our own pool, from block from[i] to block to[i]; their positions count in halves. */
static kvf_status copy_within(struct pair *pair, kvf_op op, const size_t *from, const size_t *to,
                              size_t count)
{
    const size_t block = 8 * LARGE;
    struct kvf_desc blocks[2][3];
    for (size_t i = 0; i < count; i++) {
        blocks[source_of(op)][i] = pair_block(pair, HERE, from[i] * block / 2, block);
        blocks[destination_of(op)][i] = pair_block(pair, HERE, to[i] * block / 2, block);
    }
    kvf_mem_type type = setup_type(pair->setup, HERE);
    kvf_xfer *xfer = NULL;
    kvf_status status = kvf_xfer_create(pair->agent, op, type, blocks[HERE], "initiator", type,
                                        blocks[THERE], count, NULL, &xfer);
    if (!status)
        expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    return status;
}

#define AT(...) ((const size_t[]){__VA_ARGS__})

static void a_copy_within_the_agent_may_not_write_what_it_reads(void **state)
{
    struct pair *pair = *state;
    if (!pair->target.agent || setup_is_storage(pair->setup))
        skip();
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        expect_error(copy_within(pair, op, AT(0), AT(1), 1), KVF_ERR_INVALID, "overlap");
        expect_error(copy_within(pair, op, AT(1), AT(0), 1), KVF_ERR_INVALID, "overlap");
        expect_error(copy_within(pair, op, AT(0, 4), AT(4, 0), 2), KVF_ERR_INVALID, "overlap");
        expect_error(copy_within(pair, op, AT(8, 0, 4), AT(2, 10, 7), 3), KVF_ERR_INVALID,
                     "overlap");
        expect_error(copy_within(pair, op, AT(0, 4), AT(0, 1), 2), KVF_ERR_INVALID, "overlap");

        /* Neighbours, a source that is read twice, and a block that stays where it is. */
        pair_fill(pair, HERE, 0, MIB / 2, 7);
        pair_fill(pair, HERE, MIB / 2, 2 * MIB, 8);
        pair_fill(pair, HERE, MIB, MIB / 2, 9);
        expect_ok(copy_within(pair, op, AT(4, 0, 0), AT(2, 6, 0), 3));
        static const int expected[] = {7, 9, 9, 7, 8};
        for (size_t i = 0; i < COUNT_OF(expected); i++)
            assert_int_equal(pair_count(pair, HERE, i * MIB / 2, MIB / 2, expected[i]), MIB / 2);
    }
}

int test_transfers(void)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(scattered_blocks_arrive_and_nothing_else_changes),
        PAIR_TEST(mixed_sizes_arrive_in_one_request),
        PAIR_TEST(neighbours_merge_unless_told_not_to),
        PAIR_TEST(a_request_can_be_posted_again_and_tells_its_timing),
        PAIR_TEST(the_descriptor_announces_the_end_of_many_requests),
        PAIR_TEST(a_copy_within_the_agent_may_not_write_what_it_reads),
        PAIR_TEST(threads_share_an_agent),
        PAIR_TEST(both_agents_can_initiate_and_removal_is_one_sided),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
