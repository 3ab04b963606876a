/* Small blocks that are packed in GPU memory, with each step held up, cancelled or damaged. */
#include "scripted.h"

#define BATCHES 4

static long host_bytes(void)
{
    return fake_cuda_count("bytes_to_host") + fake_cuda_count("bytes_from_host");
}

static void expect_packed(void)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        long launches = fake_cuda_count("launches");
        long through_host = host_bytes();
        struct kvf_xfer_info info = move(op, TINY);
        assert_int_equal(info.route, KVF_ROUTE_DIRECT);
        assert_int_equal(info.direct_bytes, POOL_BYTES);
        assert_int_equal(info.operations, BATCHES);
        assert_int_equal(fake_cuda_count("launches") - launches, 2 * BATCHES);
        assert_int_equal(host_bytes() - through_host, 2 * POOL_BYTES); /* to fill and to check */
        expect_text(info.route_reason, "packed in GPU memory");
    }
}

static void expect_in_place(const char *reason)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        struct kvf_xfer_info info = move(op, TINY);
        assert_int_equal(info.route, KVF_ROUTE_DIRECT);
        assert_int_equal(info.operations, POOL_BYTES / TINY);
        expect_text(info.route_reason, reason);
    }
}

static void many_small_blocks_take_a_put_or_get_for_each_table(void **state)
{
    (void)state;
    use_pools(CUDA, CUDA);
    expect_packed();
}

static void the_buffers_are_bounded_and_freed(void **state)
{
    (void)state;
    allocate(0, CUDA);
    allocate(1, CUDA);
    long before = fake_cuda_count("device_bytes");
    connect_pools();
    expect_packed();
    assert_int_equal(fake_cuda_count("device_bytes") - before, 2 * (64 * MIB));
    reopen_agents();
    assert_int_equal(fake_cuda_count("device_bytes"), before);
}

static void without_buffers_on_either_side_small_blocks_go_in_place(void **state)
{
    (void)state;
    for (size_t side = 0; side < 2; side++) {
        reopen_agents();
        allocate(0, CUDA);
        allocate(1, CUDA);
        expect_ok(register_pool(!side));
        fake_cuda_set("memory_mib", 1);
        expect_ok(register_pool(side));
        fake_cuda_set("memory_mib", 4096);
        introduce(stage.target, stage.initiator);
        expect_in_place(side ? "not packed: the peer's GPU" : "not packed: this GPU");
    }
}

static void use_one_buffer_a_side(void)
{
    close_agents(NULL);
    setenv("KVFERRY_GPU_PACK_MIB", "2", 1);
    open_agents(NULL);
    script.traits.direct_stoppable = 1;
    use_pools(CUDA, CUDA);
}

static void one_buffer_is_enough(void **state)
{
    (void)state;
    use_one_buffer_a_side();
    expect_packed();
}

static void a_frozen_initiator_that_holds_the_buffers_stops_no_other(void **state)
{
    (void)state;
    use_one_buffer_a_side();
    kvf_xfer *stuck = post(KVF_READ, TINY, NULL);
    stage_until(script.batch_count);
    struct script_batch held = script.batches[--script.batch_count];

    kvf_agent *frozen = stage.initiator;
    stage.initiator = stage_agent("another", "SCRIPT");
    expect_ok(register_pool(0));
    introduce(stage.target, stage.initiator);
    expect_in_place("not packed: the peer's GPU");
    kvf_agent_destroy(stage.initiator);

    stage.initiator = frozen;
    script.batches[script.batch_count++] = held;
    await(stuck);
    expect_ok(stage_finish(stuck));
}

/* Frames and batches move one at a time, so each number of steps stops somewhere else. */
static bool take_steps(kvf_xfer *xfer, unsigned steps)
{
    for (int waited = 0; steps && kvf_xfer_test(xfer) == KVF_IN_PROGRESS; waited++) {
        require(waited < TEST_TIMEOUT_MS);
        stage_step();
        steps -= script.frame_count || script.batch_count;
        if (script.frame_count)
            script_deliver(script_take(0));
        else if (script.batch_count)
            script_complete(KVF_OK);
        else
            sleep_ms(1);
    }
    return !steps;
}

static void a_cancel_at_any_step_waits_for_no_nic_and_leaves_nothing_behind(void **state)
{
    (void)state;
    use_one_buffer_a_side();
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        bool is_early = true;
        for (unsigned steps = 0; is_early; steps++) {
            kvf_xfer *xfer = post(op, TINY, NULL);
            is_early = take_steps(xfer, steps);
            expect_ok(kvf_xfer_destroy(xfer));
            assert_int_equal(move(op, TINY).operations, BATCHES);
        }
    }
}

static void a_broken_connection_at_any_step_gives_the_buffers_back(void **state)
{
    (void)state;
    use_one_buffer_a_side();
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        for (unsigned steps = 0; steps < 8; steps++) {
            kvf_xfer *xfer = post(op, TINY, NULL);
            require(take_steps(xfer, steps + 1));
            script_cut();
            await(xfer);
            assert_int_equal(stage_finish(xfer), KVF_ERR_DISCONNECTED);
            stage_settle();
            assert_int_equal(move(op, TINY).operations, BATCHES);
        }
    }
}

static void the_late_puts_of_a_lost_initiator_reach_no_other_request(void **state)
{
    (void)state;
    enum {
        OPERATIONS = 2 * BATCHES
    }; /* a put and a flush each */
    use_pools(CUDA, CUDA);
    fill_pool(0, 1);
    kvf_xfer *lost = post(KVF_WRITE, TINY, NULL);
    struct script_frame to_target = *stage_advance_to(MESSAGE_PACK);
    stage_until(script.batch_count == OPERATIONS);
    struct script_batch late[OPERATIONS];
    memcpy(late, script.batches, sizeof late);
    script.batch_count = 0;
    script_cut_for_receiver(&to_target, KVF_ERR_DISCONNECTED);
    stage_step();
    while (script.frame_count)
        free(script_take(0).data);

    kvf_agent *cut_off = stage.initiator;
    stage.initiator = stage_agent("another", "SCRIPT");
    allocate(0, CUDA);
    expect_ok(register_pool(0));
    introduce(stage.target, stage.initiator);
    fill_pool(0, 2);
    kvf_xfer *xfer = post(KVF_WRITE, TINY, NULL);
    stage_until(script.batch_count == OPERATIONS);
    memcpy(script.batches + OPERATIONS, late, sizeof late);
    script.batch_count += OPERATIONS;
    while (script.batch_count)
        script_complete(KVF_OK);
    await(xfer);
    expect_ok(stage_finish(xfer));
    assert_true(pool_holds(1, 2));
    expect_ok(kvf_xfer_destroy(lost));
    kvf_agent_destroy(cut_off);
}

static struct script_frame hold_back(enum message_kind kind)
{
    for (int waited = 0;; waited++) {
        require(waited < TEST_TIMEOUT_MS);
        stage_step();
        if (script.frame_count && script.frames->data[0] == (char)kind)
            return script_take(0);
        if (script.frame_count)
            script_deliver(script_take(0));
        else if (script.batch_count)
            script_complete(KVF_OK);
        else
            sleep_ms(1);
    }
}

static void nothing_lands_after_deregistering(void **state)
{
    (void)state;
    use_one_buffer_a_side();
    fill_pool(0, 1);
    fill_pool(1, 2);
    kvf_xfer *xfer = post(KVF_WRITE, TINY, "never");
    struct script_frame unpack = hold_back(MESSAGE_UNPACK);
    expect_ok(kvf_memory_deregister(stage.target, KVF_MEM_VRAM,
                                    &(struct kvf_desc){pools[1].address, POOL_BYTES, 0}, 1));
    script_deliver(unpack);
    await(xfer);
    expect_error(stage_finish(xfer), KVF_ERR_NOT_FOUND, "deregistered");
    assert_true(pool_holds(1, 2));
    assert_int_equal(stage_count_notifications(), 0);

    expect_ok(register_pool(1));
    introduce(stage.target, stage.initiator);
    expect_packed();
}

static void a_read_of_deregistered_memory_fails_and_keeps_the_connection(void **state)
{
    (void)state;
    use_pools(CUDA, CUDA);
    expect_packed();
    size_t posts = script.posts;
    size_t channels = script.channels_opened;
    expect_ok(kvf_memory_deregister(stage.target, KVF_MEM_VRAM,
                                    &(struct kvf_desc){pools[1].address, POOL_BYTES, 0}, 1));
    kvf_xfer *xfer = post(KVF_READ, TINY, NULL);
    await(xfer);
    expect_error(stage_finish(xfer), KVF_ERR_NOT_FOUND, "deregistered");
    assert_int_equal(script.posts, posts);
    assert_int_equal(script.channels_opened, channels);
}

static void a_notification_waits_for_the_last_scatter(void **state)
{
    (void)state;
    fake_cuda_set("needs_flush", 1);
    use_pools(CUDA, CUDA);
    fill_pool(0, 7);
    long flushes = fake_cuda_count("rdma_flushes");
    kvf_xfer *xfer = post(KVF_WRITE, TINY, "done");
    for (int i = 1; i < BATCHES; i++)
        script_deliver(hold_back(MESSAGE_UNPACK));
    struct script_frame last = hold_back(MESSAGE_UNPACK);
    fake_cuda_set("hold", 1);
    script_deliver(last);
    stage_settle();
    assert_int_equal(stage_count_notifications(), 0);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    assert_true(fake_cuda_count("rdma_flushes") >= flushes + BATCHES);
    fake_cuda_set("hold", 0);
    await(xfer);
    assert_true(pool_holds(1, 7));
    assert_int_equal(stage_count_notifications(), 1);
    expect_ok(stage_finish(xfer));
}

/* Whatever the target makes of it, both sides live on, and no buffer is lost. */
static void a_damaged_message_fails_its_request_at_most(void **state)
{
    (void)state;
    static const struct {
        kvf_op op;
        enum message_kind kind;
    } messages[] = {{KVF_READ, MESSAGE_PACK}, {KVF_WRITE, MESSAGE_UNPACK}};
    static const size_t offsets[] = {0, 5, 26, HEADER_BYTES + 18, HEADER_BYTES + 27};
    use_one_buffer_a_side();
    for (size_t i = 0; i < COUNT_OF(messages) * COUNT_OF(offsets); i++) {
        kvf_op op = messages[i % 2].op;
        fill_pool(op == KVF_READ, i);
        kvf_xfer *xfer = post(op, TINY, NULL);
        struct script_frame frame = hold_back(messages[i % 2].kind);
        frame.data[offsets[i / 2]] ^= 0x20;
        script_deliver(frame);
        await(xfer);
        assert_true(stage_finish(xfer) < KVF_OK || pool_holds(op != KVF_READ, i));
        script_cut(); /* the target keeps its buffers until it sees the initiator close */
        stage_settle();
        assert_int_equal(move(op, TINY).operations, BATCHES);
    }
}

static int open_agents_that_share_buffers(void **state)
{
    setenv("KVFERRY_SAME_HOST", "1", 1);
    open_agents(state);
    script.traits.direct_threshold = 0;
    return 0;
}

/* The request fails after it has made the buffers, and before it has sent a frame. */
static void unannounced_buffers_are_not_taken_for_allocated_memory(void **state)
{
    (void)state;
    struct kvf_desc gpu[2];
    for (size_t side = 0; side < 2; side++) {
        cuda_address address = 0;
        cuda_context left;
        require(!app.context_push(contexts[side]) && !app.alloc(&address, MIB) &&
                !app.context_pop(&left));
        gpu[side] = (struct kvf_desc){address, MIB, 0};
    }
    const struct kvf_desc halves[] = {{gpu[1].address, MIB / 2, 0},
                                      {gpu[1].address + MIB / 2, MIB / 2, 0}};
    expect_ok(kvf_memory_register(stage.initiator, KVF_MEM_VRAM, &gpu[0], 1, NULL));
    expect_ok(kvf_memory_register(stage.target, KVF_MEM_VRAM, halves, 2, NULL));
    introduce(stage.target, stage.initiator);
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(stage.initiator, KVF_READ, KVF_MEM_VRAM, &gpu[0], "target",
                              KVF_MEM_VRAM, &gpu[1], 1, NULL, &xfer));
    post_xfer(xfer);
    expect_ok(kvf_memory_deregister(stage.target, KVF_MEM_VRAM, &halves[1], 1));
    introduce(stage.target, stage.initiator);
    await(xfer);
    assert_int_equal(stage_finish(xfer), KVF_ERR_NOT_FOUND);

    void *allocated = NULL;
    expect_ok(kvf_memory_allocate(NEIGHBOUR_BYTES, &allocated));
    register_block(stage.initiator, allocated, NEIGHBOUR_BYTES);
    xfer = make_xfer(stage.initiator, KVF_WRITE, block_at(allocated, NEIGHBOUR_BYTES), "target",
                     block_at(stage.theirs, NEIGHBOUR_BYTES));
    for (int round = 0; round < 50 && describe_xfer(xfer).route != KVF_ROUTE_MAPPED; round++) {
        fill_random(allocated, NEIGHBOUR_BYTES, (uint64_t)round);
        post_xfer(xfer);
        await(xfer);
        assert_true(memcmp(allocated, stage.theirs, NEIGHBOUR_BYTES) == 0);
    }
    assert_int_equal(describe_xfer(xfer).route, KVF_ROUTE_MAPPED);
    expect_ok(stage_finish(xfer));
    reopen_agents();
    expect_ok(kvf_memory_free(allocated));
}

int test_packed(void)
{
    const struct CMUnitTest tests[] = {
        RMA_TEST(many_small_blocks_take_a_put_or_get_for_each_table),
        RMA_TEST(the_buffers_are_bounded_and_freed),
        RMA_TEST(without_buffers_on_either_side_small_blocks_go_in_place),
        RMA_TEST(one_buffer_is_enough),
        RMA_TEST(a_frozen_initiator_that_holds_the_buffers_stops_no_other),
        RMA_TEST(a_cancel_at_any_step_waits_for_no_nic_and_leaves_nothing_behind),
        RMA_TEST(a_broken_connection_at_any_step_gives_the_buffers_back),
        RMA_TEST(the_late_puts_of_a_lost_initiator_reach_no_other_request),
        RMA_TEST(nothing_lands_after_deregistering),
        RMA_TEST(a_read_of_deregistered_memory_fails_and_keeps_the_connection),
        RMA_TEST(a_notification_waits_for_the_last_scatter),
        RMA_TEST(a_damaged_message_fails_its_request_at_most),
        cmocka_unit_test_setup_teardown(unannounced_buffers_are_not_taken_for_allocated_memory,
                                        open_agents_that_share_buffers, close_agents),
    };
    return cmocka_run_group_tests(tests, start_gpus, NULL);
}
