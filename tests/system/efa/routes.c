/* Which NICs carry a request, and by which means, on each kind of EFA host. */
#include "fixture.h"

#include <sys/syscall.h>
#include <unistd.h>

#define BY_EFA "LIBFABRIC over efa"

static void expect_both_ways(size_t block, kvf_route route, const char *reason)
{
    expect_move(KVF_WRITE, block, route, reason);
    expect_move(KVF_READ, block, route, reason);
}

static void expect_equal_shares(const struct side *side, int gpu, uint64_t bytes)
{
    assert_int_equal(rma_bytes(side), bytes);
    for (unsigned i = 0; i < NICS_PER_GPU; i++)
        assert_int_equal(nic_of_gpu(side, gpu, i)->rma_bytes, bytes / NICS_PER_GPU);
    forget_counts(side);
}

static void each_gpu_stripes_over_its_own_four_nics(void **state)
{
    (void)state;
    open_sides(PLAIN, "", "");
    for (int gpu = 0; gpu < GPUS; gpu++) {
        int theirs = (gpu + 3) % GPUS;
        give_buffer(&sides[US], PLAIN, gpu);
        give_buffer(&sides[THEM], PLAIN, theirs);
        use_nics(&sides[THEM], NICS_PER_GPU);
        forget_counts(&sides[US]);
        forget_counts(&sides[THEM]);
        expect_move(gpu % 2 ? KVF_READ : KVF_WRITE, MIB, KVF_ROUTE_DIRECT, BY_EFA);
        expect_equal_shares(&sides[US], gpu, BYTES);
        expect_equal_shares(&sides[THEM], theirs, BYTES);
    }
}

static void expect_host_memory_on(const char *gbit, unsigned nics)
{
    setenv("KVFERRY_LIBFABRIC_MAX_BW_PER_DRAM_SEG", gbit, 1);
    open_sides(PAGEABLE, "", "");
    unsetenv("KVFERRY_LIBFABRIC_MAX_BW_PER_DRAM_SEG");
    use_nics(&sides[THEM], nics);
    expect_both_ways(RMA_BLOCK, KVF_ROUTE_DIRECT, BY_EFA);
    assert_int_equal(count_carriers(&sides[US], 0, GPUS), nics);
    /* On a machine with other nodes than the first, the pages may lie anywhere. */
    int node = -1;
    uintptr_t page = sides[US].buffer.desc.address;
    if (access("/sys/devices/system/node/node1", F_OK) &&
        syscall(SYS_move_pages, 0, 1, &page, NULL, &node, 0) == 0 && node == 0)
        assert_int_equal(count_carriers(&sides[US], 0, GPUS / 2), nics);
    close_sides(NULL);
}

static void host_memory_takes_nics_of_its_node_up_to_the_limit(void **state)
{
    (void)state;
    expect_host_memory_on("0", 8);
    expect_host_memory_on("300", 3);
}

static void p4d_reads_by_rma_and_writes_by_frames(void **state)
{
    (void)state;
    /* Either side's lack decides. */
    for (int side = US; side <= THEM; side++) {
        open_sides(side == US ? PLAIN : PAGEABLE, side == US ? "no_write" : "",
                   side == THEM ? "no_write" : "");
        expect_move(KVF_WRITE, RMA_BLOCK, KVF_ROUTE_RELAY, BY_EFA);
        assert_int_equal(rma_bytes(&sides[US]), 0);
        expect_move(KVF_READ, RMA_BLOCK, KVF_ROUTE_DIRECT, BY_EFA);
        assert_int_equal(rma_bytes(&sides[US]), BYTES);
        move_to(&sides[THEM], KVF_WRITE, FRAME_BLOCK);
        move_to(&sides[THEM], KVF_READ, FRAME_BLOCK);
        close_sides(NULL);
    }
}

static void expect_copying(enum memory memory, const char *switches, const char *warning)
{
    capture_log();
    open_sides(memory, switches, "");
    expect_text(captured_log(), warning);
    expect_both_ways(RMA_BLOCK, KVF_ROUTE_RELAY, memory == PLAIN ? "staged" : BY_EFA);
    if (memory == PAGEABLE)
        assert_int_equal(rma_bytes(&sides[US]), 0);
    close_sides(NULL);
}

static void what_the_nic_cannot_do_is_copied_with_a_warning(void **state)
{
    (void)state;
    expect_copying(PAGEABLE, "no_read", "does not put or get");
    expect_copying(PAGEABLE, "mr_cache", "FI_MR_CACHE_MAX_COUNT=0");
    expect_copying(PLAIN, "no_cuda", "built with CUDA");
    expect_copying(PLAIN, "no_dmabuf,no_peermem", "efa_nv_peermem");
}

static void gpu_memory_is_registered_by_dmabuf_or_else_as_peer_memory(void **state)
{
    (void)state;
    open_sides(PLAIN, "no_peermem", "no_dmabuf");
    expect_both_ways(RMA_BLOCK, KVF_ROUTE_DIRECT, BY_EFA);
    expect_both_ways(FRAME_BLOCK, KVF_ROUTE_DIRECT, "packed");
    assert_true(sides[US].host->dmabuf_regions && sides[THEM].host->peermem_regions);
    close_sides(NULL);
    open_sides(PLAIN, "", "");
    assert_true(sides[US].host->dmabuf_regions >= NICS_PER_GPU);
    assert_int_equal(sides[US].host->peermem_regions, 0);
}

static void offsets_and_the_applications_keys_work_too(void **state)
{
    (void)state;
    open_sides(PAGEABLE, "offsets", "offsets");
    expect_both_ways(RMA_BLOCK, KVF_ROUTE_DIRECT, BY_EFA);
    expect_both_ways(BYTES, KVF_ROUTE_DIRECT, BY_EFA);
}

static void rma_goes_on_while_the_target_is_frozen(void **state)
{
    (void)state;
    open_sides(PLAIN, "", "");
    expect_move(KVF_WRITE, RMA_BLOCK, KVF_ROUTE_DIRECT, BY_EFA);
    fill_pattern(sides[THEM].buffer, 0);
    kvf_xfer *xfer = request(KVF_READ, sides[US].buffer, sides[THEM].buffer, RMA_BLOCK);
    process_freeze(&sides[THEM].process);
    kvf_status status = run_xfer(xfer);
    process_thaw(&sides[THEM].process);
    expect_ok(status);
    assert_true(has_pattern(sides[US].buffer, 0));
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_default_agent_takes_efa_and_still_reaches_a_peer_without(void **state)
{
    (void)state;
    open_side(&sides[US], "us", "");
    kvf_agent_destroy(sides[US].process.agent);
    expect_ok(kvf_agent_create("us", NULL, &sides[US].process.agent));
    give_buffer(&sides[US], PAGEABLE, 0);
    open_side(&sides[THEM], "them", "");
    give_buffer(&sides[THEM], PAGEABLE, 0);
    expect_both_ways(RMA_BLOCK, KVF_ROUTE_DIRECT, BY_EFA);
    close_side(&sides[THEM]);

    setenv(PROCESS_BACKEND, "TCP", 1);
    open_side(&sides[THEM], "plain", "");
    setenv(PROCESS_BACKEND, "LIBFABRIC", 1);
    give_buffer(&sides[THEM], PAGEABLE, 0);
    expect_both_ways(RMA_BLOCK, KVF_ROUTE_RELAY, "TCP to");
}

int test_routes(void)
{
    const struct CMUnitTest tests[] = {
        EFA_TEST(each_gpu_stripes_over_its_own_four_nics),
        EFA_TEST(host_memory_takes_nics_of_its_node_up_to_the_limit),
        EFA_TEST(p4d_reads_by_rma_and_writes_by_frames),
        EFA_TEST(what_the_nic_cannot_do_is_copied_with_a_warning),
        EFA_TEST(gpu_memory_is_registered_by_dmabuf_or_else_as_peer_memory),
        EFA_TEST(offsets_and_the_applications_keys_work_too),
        EFA_TEST(rma_goes_on_while_the_target_is_frozen),
        EFA_TEST(a_default_agent_takes_efa_and_still_reaches_a_peer_without),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
