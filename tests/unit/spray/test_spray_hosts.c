/* Which NICs the verbs wire takes on a host with many, and how it sets them up. Both agents are on
 * the one simulated host. */
#include "backends/spray/wire/verbs/verbs.h"
#include "nic_agents.h"
#include "support/pci_hosts.h"

#define BIT(nic) (UINT32_C(1) << (nic))
#define DEFAULTS NULL

static struct pool ours[HOST_GPUS], theirs[HOST_GPUS];
static const struct pci_host *host;
static const char *next_gpu; /* NULL, or where the memory that is being registered seems to be */
static int node_of_host_memory;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage):
 * the linker chooses these names. */
__typeof__(nics_register) __real_nics_register, __wrap_nics_register;
__typeof__(pci_locate_memory) __real_pci_locate_memory, __wrap_pci_locate_memory;

kvf_status __wrap_nics_register(struct spray_backend *backend, const struct kvf_memory *memory,
                                void **handle_out, struct kvf_bytes *key_out)
{
    struct kvf_memory seeming = *memory;
    seeming.type = next_gpu ? KVF_MEM_VRAM : KVF_MEM_DRAM;
    seeming.pci_bus_id = next_gpu;
    return __real_nics_register(backend, &seeming, handle_out, key_out);
}

struct pci_location __wrap_pci_locate_memory(const struct kvf_memory *memory)
{
    return next_gpu ? __real_pci_locate_memory(memory) : pci_locate_node(node_of_host_memory);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage) */

static int clean_up(void **state)
{
    static const char *const variables[] = {
        "UCCL_P2P_RDMA_DEV",       "UCCL_P2P_RDMA_TC",      "UCCL_P2P_RDMA_SL",
        "UCCL_ROCE_SERVICE_LEVEL", "UCCL_IB_SERVICE_LEVEL", "UCCL_IB_PCI_RELAXED_ORDERING"};
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        unsetenv(variables[i]);
    close_agents(state);
    pci_host_remove();
    return 0;
}

static void open_both(struct fake_nic_plan plan, const struct kvf_param *params)
{
    close_agents(NULL);
    fake_nics_reset(plan);
    initiator = open_agent("initiator", params);
    target = open_agent("target", params);
}

static void open_on(const struct pci_host *wanted, const struct kvf_param *params)
{
    host = wanted;
    open_both((struct fake_nic_plan){.count = host->nic_count, .names = host->nics}, params);
}

static void register_gpus(kvf_agent *agent, uint32_t gpus)
{
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        next_gpu = host->gpus[gpu];
        if (gpus & BIT(gpu))
            register_pool(agent, agent == initiator ? &ours[gpu] : &theirs[gpu]);
    }
    next_gpu = NULL;
}

static void use_gpus(uint32_t of_initiator, uint32_t of_target)
{
    register_gpus(initiator, of_initiator);
    register_gpus(target, of_target);
    introduce(target, initiator);
}

static void use_host_memory(int our_node, int their_node)
{
    node_of_host_memory = our_node;
    register_pool(initiator, ours);
    node_of_host_memory = their_node;
    register_pool(target, theirs);
    introduce(target, initiator);
}

/* A WRITE and a READ, whose RDMA writes must pass exactly those NICs on each side. */
static void expect_nics(unsigned our_pool, unsigned their_pool, uint32_t our_nics,
                        uint32_t their_nics)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        fake_nic_use.senders = fake_nic_use.receivers = 0;
        for (int round = 0; round < 2; round++)
            expect_move_between(op, &ours[our_pool], &theirs[their_pool]);
        assert_int_equal(fake_nic_use.senders, op == KVF_WRITE ? our_nics : their_nics);
        assert_int_equal(fake_nic_use.receivers, op == KVF_WRITE ? their_nics : our_nics);
    }
}

static void a_rank_takes_its_gpus_nic_and_another_gpus_as_standby(void **state)
{
    (void)state;
    open_on(pci_host_dgx_h100(), DEFAULTS);
    use_gpus(BIT(0), BIT(7));
    expect_nics(0, 7, BIT(0), BIT(11));
    expect_text(last_route_reason(), "UC on mlx5_0 with standby mlx5_3,");
    assert_int_equal(fake_nic_use.with_queues, BIT(0) | BIT(3) | BIT(11) | BIT(6));
    assert_int_equal(fake_nics_count_connected_pairs(0), 60);
}

static void the_standby_takes_over_from_a_dead_nic_on_either_side(void **state)
{
    (void)state;
    for (unsigned round = 0; round < 4; round++) {
        open_on(pci_host_dgx_h100(), PARAMS({"wire", round % 2 ? "uc" : "rc"}));
        use_gpus(BIT(0), BIT(7));
        expect_nics(0, 7, BIT(0), BIT(11));
        fake_nics_cut(round < 2 ? BIT(0) : BIT(11));
        expect_nics(0, 7, BIT(3), BIT(6));
    }
}

static void a_rank_takes_all_of_its_gpus_nics(void **state)
{
    (void)state;
    open_on(pci_host_p5(), DEFAULTS);
    use_gpus(BIT(6), BIT(1));
    expect_nics(6, 1, 0x0F000000, 0xF0);
    assert_int_equal(fake_nic_use.with_queues, 0x0F0000F0);
}

static void with_many_gpus_each_write_takes_the_nics_of_its_own(void **state)
{
    (void)state;
    open_on(pci_host_dgx_h100(), DEFAULTS);
    use_gpus(0xFF, 0xFF);
    expect_nics(1, 1, BIT(3), BIT(3));
    expect_nics(7, 7, BIT(11), BIT(11));
    expect_nics(1, 2, BIT(3) | BIT(4), BIT(3) | BIT(4)); /* no path is near both */
    expect_text(last_route_reason(), "8 NICs from mlx5_0 to mlx5_11");

    open_on(host, DEFAULTS);
    use_gpus(0xFF, BIT(4));
    expect_nics(1, 4, BIT(3), BIT(6));

    open_on(pci_host_p5(), DEFAULTS);
    use_gpus(0xFF, 0xFF);
    expect_nics(7, 7, 0x50000000, 0x50000000);
}

static void host_memory_takes_the_nics_of_its_node(void **state)
{
    (void)state;
    open_on(pci_host_dgx_h100(), DEFAULTS);
    use_host_memory(1, 1);
    expect_nics(0, 0, 0xFC0, 0xFC0);

    open_on(pci_host_p4d(), DEFAULTS);
    use_host_memory(0, 1);
    expect_nics(0, 0, 0xF, 0xF);
}

static void a_gpu_that_comes_after_the_connection_works_and_is_warned_of(void **state)
{
    (void)state;
    open_on(pci_host_p5(), DEFAULTS);
    use_gpus(BIT(0), BIT(0));
    expect_nics(0, 0, 0xF, 0xF);
    register_gpus(initiator, BIT(5));
    capture_log();
    expect_move_between(KVF_WRITE, &ours[5], theirs);
    expect_text(captured_log(), "farther from it than rdmap164s0");
}

static void devices_narrows_the_choice_and_affinity_can_be_turned_off(void **state)
{
    (void)state;
    open_on(pci_host_dgx_h100(), PARAMS({"devices", "mlx5_3,mlx5_9"}));
    use_gpus(BIT(7), BIT(5));
    expect_nics(7, 5, BIT(9), BIT(9));

    open_on(host, PARAMS({"devices", "mlx5_3,mlx5_9"}, {"pcie_affinity", "no"}));
    use_gpus(BIT(7), BIT(5));
    expect_nics(7, 5, BIT(3) | BIT(9), BIT(3) | BIT(9));
}

static void uccls_list_has_whole_names_and_indices_and_overrides_affinity(void **state)
{
    (void)state;
    host = pci_host_dgx_h100();
    const struct fake_nic_plan plan = {
        .count = 4, .names = (const char *const[]){"mlx5_11", "mlx5_10", "mlx5_1", "mlx5_0"}};
    setenv("UCCL_P2P_RDMA_DEV", " mlx5_1 , 3,mlx5,4,2", 1);
    capture_log();
    open_both(plan, DEFAULTS);
    const char *log = captured_log();
    expect_text(log, "has 'mlx5', which is no");
    expect_text(log, "has '4', which is no");
    use_gpus(BIT(0), BIT(0));
    expect_nics(0, 0, BIT(2) | BIT(3), BIT(2) | BIT(3));
    expect_text(last_route_reason(), "on mlx5_1+mlx5_0,");

    setenv("UCCL_P2P_RDMA_DEV", "mlx5", 1);
    capture_log();
    open_both(plan, DEFAULTS);
    expect_text(captured_log(), "chooses among all");
    use_gpus(BIT(7), BIT(6));
    expect_nics(7, 6, BIT(0), BIT(1));
}

static void connect_one_nic(struct fake_nic_plan plan, const struct kvf_param *params)
{
    plan.count = 1;
    open_both(plan, params);
    use_host_memory(0, 0);
    expect_nics(0, 0, BIT(0), BIT(0));
}

static void expect_qos(bool is_roce, const struct kvf_param *params, int traffic_class, int level)
{
    connect_one_nic((struct fake_nic_plan){.is_roce = is_roce}, params);
    assert_int_equal(fake_nic_use.last_route.grh.traffic_class, traffic_class);
    assert_int_equal(fake_nic_use.last_route.sl, level);
}

static void roce_and_infiniband_each_have_uccls_class_and_level(void **state)
{
    (void)state;
    expect_qos(true, DEFAULTS, 104, 3);
    expect_qos(false, DEFAULTS, 0, 0);
    setenv("UCCL_ROCE_SERVICE_LEVEL", "135", 1);
    setenv("UCCL_IB_SERVICE_LEVEL", "2", 1);
    expect_qos(true, DEFAULTS, 104, 7);
    setenv("UCCL_P2P_RDMA_TC", "160", 1);
    setenv("UCCL_P2P_RDMA_SL", "5", 1);
    expect_qos(true, DEFAULTS, 160, 5);
    expect_qos(false, DEFAULTS, 0, 2);
    expect_qos(true, PARAMS({"traffic_class", "0"}, {"service_level", "0"}), 0, 0);
    expect_qos(false, PARAMS({"ib_service_level", "1"}), 0, 1);
}

static void all_memory_has_relaxed_ordering_unless_that_is_turned_off(void **state)
{
    (void)state;
    connect_one_nic((struct fake_nic_plan){0}, DEFAULTS);
    assert_true(fake_nic_use.relaxed_regions && !fake_nic_use.strict_regions);
    connect_one_nic((struct fake_nic_plan){0}, PARAMS({"relaxed_ordering", "no"}));
    assert_int_equal(fake_nic_use.relaxed_regions, 0);
    setenv("UCCL_IB_PCI_RELAXED_ORDERING", "0", 1);
    connect_one_nic((struct fake_nic_plan){0}, DEFAULTS);
    assert_int_equal(fake_nic_use.relaxed_regions, 0);
}

/* With two NICs and four LIDs, the path's number alone would reach half of each NIC's. */
static void eight_paths_take_every_lid_of_two_nics(void **state)
{
    (void)state;
    open_both((struct fake_nic_plan){.count = 2, .lmc = 2}, PARAMS({"paths", "8"}));
    use_host_memory(0, 0);
    expect_nics(0, 0, 0x3, 0x3);
    assert_int_equal(fake_nic_use.lids[0], 0xF);
    assert_int_equal(fake_nic_use.lids[1], 0xF);
}

static void a_nic_whose_queues_cannot_be_set_up_leaves_the_others(void **state)
{
    (void)state;
    open_on(pci_host_dgx_h100(), DEFAULTS);
    use_gpus(BIT(0), BIT(7));
    fake_nics_refuse_memory(BIT(0));
    capture_log();
    expect_move_between(KVF_WRITE, ours, &theirs[7]);
    expect_text(captured_log(), "cannot set up its queues on mlx5_0");
    expect_nics(0, 7, BIT(3), BIT(6));
}

#define TEST(test) cmocka_unit_test_teardown(test, clean_up)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_rank_takes_its_gpus_nic_and_another_gpus_as_standby),
        TEST(the_standby_takes_over_from_a_dead_nic_on_either_side),
        TEST(a_rank_takes_all_of_its_gpus_nics),
        TEST(with_many_gpus_each_write_takes_the_nics_of_its_own),
        TEST(host_memory_takes_the_nics_of_its_node),
        TEST(a_gpu_that_comes_after_the_connection_works_and_is_warned_of),
        TEST(devices_narrows_the_choice_and_affinity_can_be_turned_off),
        TEST(uccls_list_has_whole_names_and_indices_and_overrides_affinity),
        TEST(roce_and_infiniband_each_have_uccls_class_and_level),
        TEST(all_memory_has_relaxed_ordering_unless_that_is_turned_off),
        TEST(eight_paths_take_every_lid_of_two_nics),
        TEST(a_nic_whose_queues_cannot_be_set_up_leaves_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
