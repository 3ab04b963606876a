/* NICs that fail, loudly or silently, and peers that hold a rail up. */
#include "fixture.h"

#define MESSAGES 200
#define DEPTH "KVFERRY_LIBFABRIC_POST_QUEUE_SIZE"

static const enum efa_fault faults[] = {EFA_LOUD, EFA_SILENT};

/* Which NICs take frames is a matter of chance. */
static struct efa_nic *busiest_in_messages(const struct side *side)
{
    struct efa_nic *busiest = side->host->nics;
    for (struct efa_nic *nic = busiest; nic < side->host->nics + EFA_BUSES; nic++)
        busiest = nic->message_bytes > busiest->message_bytes ? nic : busiest;
    return busiest;
}

static void fail_all_nics(const struct side *side, enum efa_fault fault)
{
    for (size_t bus = 0; bus < EFA_BUSES; bus++)
        fail_nic(&side->host->nics[bus], fault, 0);
}

static bool has_endpoints(const struct side *side, int gpu)
{
    bool has_any = false;
    for (unsigned i = 0; i < NICS_PER_GPU; i++)
        has_any |= nic_of_gpu(side, gpu, i)->endpoints > 0;
    return has_any;
}

/* Each buffer is on a GPU whose NICs take no frames. */
static void open_sides_apart(void)
{
    open_sides(PAGEABLE, "", "");
    for (struct side *side = sides; side < sides + COUNT_OF(sides); side++) {
        int gpu = 0;
        while (has_endpoints(side, gpu))
            require(++gpu < GPUS);
        give_buffer(side, PLAIN, gpu);
    }
}

static struct efa_nic *near_nic(const struct side *side, unsigned index)
{
    return nic_of_gpu(side, side->buffer.gpu, index);
}

static void a_nic_that_fails_under_rma_costs_a_retransmission(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 4; i++) {
        kvf_op op = i == 0 || i == 3 ? KVF_WRITE : KVF_READ;
        open_sides_apart();
        use_nics(&sides[THEM], NICS_PER_GPU);
        forget_counts(&sides[i % 2]);
        struct efa_nic *nic = near_nic(&sides[i % 2], i);
        fail_nic(nic, faults[i / 2], BYTES / 16);
        expect_move(op, RMA_BLOCK, KVF_ROUTE_DIRECT, "");
        expect_move(op, FRAME_BLOCK, KVF_ROUTE_DIRECT, "packed");
        assert_in_range(nic->rma_bytes, 1, BYTES / 8);
        close_sides(NULL);
    }
}

static void three_nics_of_four_may_fail_together(void **state)
{
    (void)state;
    open_sides_apart();
    use_nics(&sides[THEM], NICS_PER_GPU);
    for (unsigned i = 1; i < NICS_PER_GPU; i++)
        fail_nic(near_nic(&sides[THEM], i), EFA_LOUD, i * RMA_BLOCK);
    expect_move(KVF_WRITE, RMA_BLOCK, KVF_ROUTE_DIRECT, "");
}

static void puts_that_a_silent_nic_held_never_land(void **state)
{
    (void)state;
    open_sides_apart();
    use_nics(&sides[THEM], NICS_PER_GPU);
    struct efa_nic *nic = near_nic(&sides[THEM], 2);
    fail_nic(nic, EFA_SILENT, RMA_BLOCK);
    expect_move(KVF_WRITE, RMA_BLOCK, KVF_ROUTE_DIRECT, "");
    fill_pattern(sides[THEM].buffer, 0);
    uint64_t bytes = nic->rma_bytes;
    nic->fault = EFA_HEALTHY;
    sleep_ms(QUIET_MS);
    assert_true(has_pattern(sides[THEM].buffer, 0));
    assert_int_equal(nic->rma_bytes, bytes);
}

static void a_nic_that_opens_no_endpoint_is_left_out(void **state)
{
    (void)state;
    open_sides_apart();
    fail_nic(near_nic(&sides[US], 0), EFA_UNUSABLE, 0);
    fail_nic(near_nic(&sides[THEM], 1), EFA_UNUSABLE, 0);
    use_nics(&sides[THEM], 2);
    expect_move(KVF_WRITE, RMA_BLOCK, KVF_ROUTE_DIRECT, "");
}

static void a_nic_that_opens_no_endpoint_for_puts_is_left_out(void **state)
{
    (void)state;
    open_sides_apart();
    use_nics_for(&sides[THEM], KVF_READ, NICS_PER_GPU);
    forget_counts(&sides[THEM]);
    near_nic(&sides[THEM], 1)->fault = EFA_UNUSABLE;
    near_nic(&sides[THEM], 1)->fails_at = UINT64_MAX; /* its open endpoints go on working */
    expect_move(KVF_WRITE, RMA_BLOCK, KVF_ROUTE_DIRECT, "");
    assert_int_equal(near_nic(&sides[THEM], 1)->rma_bytes, 0);
}

static void a_nic_that_fails_under_frames_costs_a_retransmission(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 4; i++) {
        open_sides(PAGEABLE, "", "");
        expect_move(KVF_WRITE, FRAME_BLOCK, KVF_ROUTE_RELAY, "");
        struct efa_nic *nic = busiest_in_messages(&sides[i % 2]);
        fail_nic(nic, faults[i / 2], BYTES / 64);
        expect_move(i == 0 || i == 3 ? KVF_WRITE : KVF_READ, FRAME_BLOCK, KVF_ROUTE_RELAY, "");
        assert_true(nic->message_bytes >= nic->fails_at);
        /* A silent one now delivers what it held, as duplicates. */
        nic->fault = EFA_HEALTHY;
        expect_move(KVF_WRITE, FRAME_BLOCK, KVF_ROUTE_RELAY, "");
        close_sides(NULL);
    }
}

static void notifications_keep_their_order_across_a_failure(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        open_sides(PAGEABLE, "", "");
        expect_move(KVF_WRITE, FRAME_BLOCK, KVF_ROUTE_RELAY, "");
        struct efa_nic *nic = busiest_in_messages(&sides[US]);
        for (uint64_t number = 0; number < MESSAGES; number++) {
            if (number == MESSAGES / 4)
                fail_nic(nic, faults[i], 0);
            expect_ok(kvf_notification_send(sides[US].process.agent, "them", &number, sizeof number,
                                            NULL));
        }
        for (uint64_t number = 0; number < MESSAGES; number++)
            expect_number(&sides[THEM], number);
        nic->fault = EFA_HEALTHY;
        assert_false(process_is_notified(&sides[THEM].process, QUIET_MS));
        close_sides(NULL);
    }
}

static kvf_status try_move(struct side *peer, kvf_op op, size_t block)
{
    kvf_xfer *xfer = request(op, sides[US].buffer, peer->buffer, block);
    kvf_status status = run_xfer(xfer);
    kvf_xfer_destroy(xfer);
    return status;
}

/* EFA holds back every message behind one that failed. */
static void a_peer_is_reached_again_after_all_sends_have_failed(void **state)
{
    (void)state;
    open_sides(PAGEABLE, "", "");
    expect_move(KVF_WRITE, FRAME_BLOCK, KVF_ROUTE_RELAY, "");
    fail_all_nics(&sides[THEM], EFA_LOUD);
    expect_error(try_move(&sides[THEM], KVF_READ, FRAME_BLOCK), KVF_ERR_DISCONNECTED, "no path");
    heal_nics(&sides[THEM]);
    expect_move(KVF_WRITE, FRAME_BLOCK, KVF_ROUTE_RELAY, "");
}

static void without_the_nics_of_its_gpu_a_request_fails_and_the_next_is_staged(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        open_sides_apart();
        use_nics(&sides[THEM], NICS_PER_GPU);
        for (unsigned nic = 0; nic < NICS_PER_GPU; nic++)
            fail_nic(near_nic(&sides[i], nic), faults[i], 0);
        assert_int_equal(try_move(&sides[THEM], KVF_WRITE, RMA_BLOCK), KVF_ERR_DISCONNECTED);
        expect_move(KVF_WRITE, RMA_BLOCK, KVF_ROUTE_RELAY, "no path between the NICs");
        expect_move(KVF_READ, FRAME_BLOCK, KVF_ROUTE_RELAY, "no path between the NICs");
        heal_nics(&sides[i]);
        use_nics(&sides[THEM], NICS_PER_GPU);
        close_sides(NULL);
    }
}

/* The stuck request is still running once the other has ended. */
static void expect_no_holdup(enum memory memory, size_t block)
{
    struct side healthy;
    open_sides(memory, "", "");
    open_side(&healthy, "healthy", "");
    give_buffer(&healthy, memory, 0);
    move_to(&healthy, KVF_WRITE, block);
    if (block == RMA_BLOCK)
        use_nics(&sides[THEM], NICS_PER_GPU);
    move_to(&sides[THEM], KVF_WRITE, block);
    fail_all_nics(&sides[THEM], EFA_SILENT);
    kvf_xfer *stuck = request(KVF_WRITE, sides[US].buffer, sides[THEM].buffer, block);
    post_xfer(stuck);
    assert_int_equal(kvf_xfer_wait(stuck, QUIET_MS), KVF_IN_PROGRESS);
    move_to(&healthy, KVF_WRITE, block);
    assert_int_equal(kvf_xfer_test(stuck), KVF_IN_PROGRESS);
    heal_nics(&sides[THEM]);
    expect_ok(kvf_xfer_wait(stuck, TEST_TIMEOUT_MS));
    expect_ok(kvf_xfer_destroy(stuck));
    close_side(&healthy);
    close_sides(NULL);
}

static void a_silent_peer_holds_no_other_up(void **state)
{
    (void)state;
    setenv(DEPTH, "64", 1);
    expect_no_holdup(PLAIN, RMA_BLOCK);
    expect_no_holdup(PAGEABLE, FRAME_BLOCK);
    unsetenv(DEPTH);
}

/* The new sender must ask for a handshake, and that fails outside any operation. */
static void a_peer_that_dies_while_a_rail_is_reset_is_an_error(void **state)
{
    (void)state;
    struct side silent;
    open_sides_apart();
    open_side(&silent, "silent", "");
    give_buffer(&silent, PLAIN, 0);
    use_nics(&sides[THEM], NICS_PER_GPU);
    use_nics(&silent, NICS_PER_GPU);
    fail_nic(near_nic(&silent, 0), EFA_SILENT, 0);
    move_to(&silent, KVF_READ, RMA_BLOCK);
    close_side(&silent);
    process_kill(&sides[THEM].process);
    expect_error(try_move(&sides[THEM], KVF_READ, RMA_BLOCK), KVF_ERR_DISCONNECTED, "'them'");
}

int test_failures(void)
{
    const struct CMUnitTest tests[] = {
        EFA_TEST(a_nic_that_fails_under_rma_costs_a_retransmission),
        EFA_TEST(three_nics_of_four_may_fail_together),
        EFA_TEST(puts_that_a_silent_nic_held_never_land),
        EFA_TEST(a_nic_that_opens_no_endpoint_is_left_out),
        EFA_TEST(a_nic_that_opens_no_endpoint_for_puts_is_left_out),
        EFA_TEST(a_nic_that_fails_under_frames_costs_a_retransmission),
        EFA_TEST(notifications_keep_their_order_across_a_failure),
        EFA_TEST(a_peer_is_reached_again_after_all_sends_have_failed),
        EFA_TEST(without_the_nics_of_its_gpu_a_request_fails_and_the_next_is_staged),
        EFA_TEST(a_silent_peer_holds_no_other_up),
        EFA_TEST(a_peer_that_dies_while_a_rail_is_reset_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
