/* The libfabric wire under EFA's rules: real agents on fake_efa.c. */
#include "backends/spray/wire/libfabric/dgram.h"
#include "backends/spray/wire/udp.h"
#include "fake_efa.h"
#include "support/testing.h"

#define POOL (4 * MIB)
#define ADDRESS_BYTES ((size_t)32)
/* The offer ends a CONNECT. These count back from its end. */
#define ADDRESSES_AT (DGRAM_ENDPOINTS * (4 + ADDRESS_BYTES))
#define COUNT_AT (ADDRESSES_AT + 4)
#define PACKET_BYTES_AT (COUNT_AT + 4)
#define OFFER_AT (PACKET_BYTES_AT + 4 + sizeof "efa" - 1)

#include "two_agents.h"

/* What happens to packets on UDP. Set these while there are no agents. */
static struct edit {
    size_t cut; /* bytes off the end of each CONNECT */
    size_t at;  /* where `value` goes in it, or 0 */
    uint32_t value;
    const char *error; /* that follows */
} edit;
static bool loses_wakes;
static atomic_uint wakes;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,misc-use-internal-linkage): the linker's. */
__typeof__(udp_send) __real_udp_send, __wrap_udp_send;

void __wrap_udp_send(struct spray_port *port, const struct rail *rail, bool from_listener,
                     struct prefix prefix, struct kvf_bytes body)
{
    uint8_t copy[DGRAM_BASE_PMTU];
    if (prefix.kind == PACKET_CONNECT) {
        body.data = memcpy(copy, body.data, body.length);
        if (edit.at)
            store_u32(copy + body.length - edit.at, edit.value);
        body.length -= edit.cut;
    }
    wakes += prefix.kind == PACKET_WAKE;
    if (prefix.kind != PACKET_WAKE || !loses_wakes)
        __real_udp_send(port, rail, from_listener, prefix, body);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,misc-use-internal-linkage) */

#define ON_EFA(...) PARAMS({"wire", "libfabric"}, {"num_workers", "1"}, __VA_ARGS__)
#define DEFAULTS ON_EFA({"cc", "swift"})

static int clean_up(void **state)
{
    close_agents(state);
    assert_int_equal(fake_efa.open_objects, 0);
    assert_int_equal(fake_efa.addresses, 0);
    fake_efa_reset(1);
    edit = (struct edit){0};
    loses_wakes = false;
    return 0;
}

static kvf_status add_to_new_agent(const struct kvf_param *params, size_t count)
{
    expect_ok(kvf_agent_create("initiator", NULL, &initiator));
    return kvf_agent_add_backend(initiator, "SPRAY", params, count);
}

static void each_controller_moves_the_bytes_in_packets_of_the_mtu(void **state)
{
    const char *const controllers[] = {"swift", "timely", "eqds"};
    for (size_t i = 0; i < COUNT_OF(controllers); i++) {
        open_agents(ON_EFA({"cc", controllers[i]}), DEFAULTS);
        do
            expect_moves(controllers[i]);
        while (fake_efa.longest_packet < FAKE_EFA_MTU);
        clean_up(state);
    }
}

static void the_smaller_mtu_and_the_fewer_paths_count(void **state)
{
    for (int i = 0; i < 2; i++) {
        const struct kvf_param *small = ON_EFA({"mtu", "2048"}, {"paths", "3"});
        const struct kvf_param *usual = DEFAULTS;
        open_agents(i ? small : usual, i ? usual : small);
        expect_moves("3 paths");
        assert_in_range(fake_efa.longest_packet, DGRAM_BASE_PMTU, 2000);
        assert_in_range(fake_efa.endpoint_pairs, 1, 3);
        clean_up(state);
    }
}

static void each_path_is_another_pair_of_endpoints_and_the_same_on_both_sides(void **state)
{
    (void)state;
    for (unsigned initiators = 1; initiators <= DGRAM_ENDPOINTS; initiators++) {
        for (unsigned targets = 1; targets <= DGRAM_ENDPOINTS; targets++) {
            static struct dgram_port ports[2];
            ports[0].endpoint_count = initiators;
            ports[1].endpoint_count = targets;
            const struct spray_channel outbound = {
                .port = &(struct spray_port){.wire_state = &ports[0]},
                .wire_state = &(struct dgram_channel){.peer_count = targets}};
            const struct spray_channel inbound = {
                .port = &(struct spray_port){.wire_state = &ports[1]},
                .wire_state = &(struct dgram_channel){.peer_count = initiators},
                .inbound = true};
            bool taken[DGRAM_ENDPOINTS][DGRAM_ENDPOINTS] = {0};
            for (unsigned path = 0; path < initiators * targets; path++) {
                struct dgram_path there = dgram_path_of(&outbound, path);
                struct dgram_path back = dgram_path_of(&inbound, path);
                assert_true(there.ours == back.theirs && there.theirs == back.ours);
                assert_false(taken[there.ours][there.theirs]);
                taken[there.ours][there.theirs] = true;
            }
        }
    }
}

static void devices_chooses_the_nics(void **state)
{
    fake_efa_reset(32);
    open_agents(ON_EFA({"devices", "rdmap30,rdmap3"}), DEFAULTS);
    expect_moves("SPRAY over libfabric efa on rdmap3+rdmap30, 64 paths");
    clean_up(state);
    expect_error(add_to_new_agent(ON_EFA({"devices", "mlx5_0"}), 3), KVF_ERR_BACKEND,
                 "option devices allows no NIC of libfabric's provider efa, such as rdmap0");
}

static void workers_share_out_a_host_with_many_nics(void **state)
{
    (void)state;
    fake_efa_reset(32);
    for (int agents = 0; fake_efa.opened_nics != UINT32_MAX; agents++) {
        require(agents < 1000);
        kvf_agent_destroy(make_agent("agent", NULL, "SPRAY", DEFAULTS));
        if (!agents)
            assert_int_equal(__builtin_popcount(fake_efa.opened_nics), DGRAM_ENDPOINTS);
    }
}

static void only_a_name_loads_libfabric(void **state)
{
    open_agents(PARAMS({"wire", "auto"}), PARAMS({"wire", "auto"}));
    expect_moves("SPRAY over UDP");
    assert_int_equal(fake_efa.loads, 0);
    clean_up(state);
    setenv("UCCL_P2P_TRANSPORT", "efa", 1);
    open_agents(PARAMS({"num_workers", "1"}), DEFAULTS);
    unsetenv("UCCL_P2P_TRANSPORT");
    expect_moves("SPRAY over libfabric efa on rdmap0");
}

static void a_broken_nic_leaves_the_others(void **state)
{
    for (enum fake_nic_fault fault = FAKE_NIC_DROPS; fault < FAKE_NIC_FAULTS; fault++) {
        fake_efa_reset(4);
        fake_efa.first_nics_fault = fault;
        open_agents(DEFAULTS, DEFAULTS);
        expect_moves("rdmap0+rdmap1+rdmap2+rdmap3");
        clean_up(state);
    }
}

static void nics_that_reach_nothing_are_an_error_that_says_why(void **state)
{
    fake_efa.first_nics_fault = FAKE_NIC_HAS_NO_ADDRESS;
    open_agents(DEFAULTS, DEFAULTS);
    expect_failure(KVF_ERR_DISCONNECTED, "accepts none of the other side's addresses");
    clean_up(state);

    fake_efa.first_nics_fault = FAKE_NIC_FAILS_SENDS;
    setenv("KVFERRY_STALL_TIMEOUT_MS", "1000", 1);
    open_agents(DEFAULTS, DEFAULTS);
    unsetenv("KVFERRY_STALL_TIMEOUT_MS");
    capture_log();
    expect_failure(KVF_ERR_STALLED, "EFA needs a security group");
    expect_text(captured_log(), "SPRAY cannot send on rdmap0: the NIC says no");
}

static void an_address_stays_while_any_connection_needs_it(void **state)
{
    (void)state;
    open_agents(DEFAULTS, DEFAULTS);
    introduce(initiator, target);
    kvf_xfer *back =
        make_xfer(target, KVF_READ, block_at(theirs, POOL), "initiator", block_at(ours, POOL));
    expect_ok(run_xfer(back));
    expect_moves("libfabric");
    assert_int_equal(fake_efa.addresses, 2 * DGRAM_ENDPOINTS * DGRAM_ENDPOINTS);
    expect_ok(kvf_peer_remove(initiator, "target"));
    expect_ok(run_xfer(back));
    expect_ok(kvf_xfer_destroy(back));
    kvf_agent_destroy(target);
    target = NULL;
    eventually(fake_efa.addresses == 0);
}

static bool polls_have_stopped(void)
{
    unsigned before = fake_efa.polls;
    sleep_ms(200);
    return fake_efa.polls == before;
}

static void idle_workers_stop_polling_and_wake_even_if_every_wake_is_lost(void **state)
{
    (void)state;
    loses_wakes = true;
    open_agents(DEFAULTS, DEFAULTS);
    expect_moves("libfabric");
    for (int tries = 0; !polls_have_stopped(); tries++)
        require(tries < TEST_TIMEOUT_MS / 200);
    wakes = 0;
    expect_moves("libfabric");
    assert_true(wakes >= 2);
}

static void a_malformed_offer_is_refused(void **state)
{
    const struct edit edits[] = {
        {.cut = 1, .error = "malformed"},
        {.cut = COUNT_AT, .error = "malformed"},
        {.cut = OFFER_AT, .error = "malformed"},
        {0, COUNT_AT, 0, "malformed"},
        {0, COUNT_AT, DGRAM_ENDPOINTS + 1, "malformed"},
        {0, PACKET_BYTES_AT, DGRAM_BASE_PMTU - 1, "malformed"},
        {0, ADDRESSES_AT, UINT32_MAX, "malformed"},
        {0, 4 + ADDRESS_BYTES, ADDRESS_BYTES - 1, "addresses are of different kinds"},
        {0, OFFER_AT - 3, (uint32_t)'u' << 8 | 'd' << 16 | 'p' << 24,
         "efa on one side, and udp on"},
    };
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        edit = edits[i];
        open_agents(DEFAULTS, DEFAULTS);
        expect_failure(KVF_ERR_MISMATCH, edit.error);
        clean_up(state);
    }
}

/* The last endpoint gets the first one's QP number, with other bytes after it. */
static void one_endpoint_under_two_addresses_does_no_harm(void **state)
{
    (void)state;
    edit = (struct edit){.at = ADDRESS_BYTES - 16, .value = 0xFFFF0000};
    open_agents(DEFAULTS, DEFAULTS);
    expect_moves("libfabric");
    assert_int_equal(fake_efa.addresses, (2 * DGRAM_ENDPOINTS - 1) * DGRAM_ENDPOINTS);
}

/* There are more of each length than an endpoint has buffers, so none may be lost to them. */
static void stray_datagrams_do_no_harm(void **state)
{
    (void)state;
    static uint8_t packet[FAKE_EFA_MTU + 1];
    const size_t lengths[] = {0, 1, PREFIX_BYTES, DATA_HEADER_BYTES, FAKE_EFA_MTU, sizeof packet};
    open_agents(DEFAULTS, DEFAULTS);
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        for (unsigned kind = 0; kind <= UINT8_MAX; kind++) {
            prefix_store(packet, (struct prefix){.id = kind, .kind = (uint8_t)kind});
            fake_efa_broadcast(packet, lengths[i]);
        }
        expect_moves("libfabric");
    }
}

static void each_step_of_opening_may_fail(void **state)
{
    for (int step = 1;; step++) {
        fake_efa_reset(2);
        fake_efa.calls_until_failure = step;
        kvf_status status = add_to_new_agent(ON_EFA({"paths", "3"}), 3);
        if (fake_efa.calls_until_failure) {
            expect_ok(status);
            assert_true(step > 10);
            return;
        }
        expect_error(status, KVF_ERR_BACKEND, " rdmap");
        clean_up(state);
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, clean_up)

int main(void)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    keep_to_loopback();
    fake_efa_reset(1);
    const struct CMUnitTest tests[] = {
        TEST(each_controller_moves_the_bytes_in_packets_of_the_mtu),
        TEST(the_smaller_mtu_and_the_fewer_paths_count),
        TEST(each_path_is_another_pair_of_endpoints_and_the_same_on_both_sides),
        TEST(devices_chooses_the_nics),
        TEST(workers_share_out_a_host_with_many_nics),
        TEST(only_a_name_loads_libfabric),
        TEST(a_broken_nic_leaves_the_others),
        TEST(nics_that_reach_nothing_are_an_error_that_says_why),
        TEST(an_address_stays_while_any_connection_needs_it),
        TEST(idle_workers_stop_polling_and_wake_even_if_every_wake_is_lost),
        TEST(a_malformed_offer_is_refused),
        TEST(one_endpoint_under_two_addresses_does_no_harm),
        TEST(stray_datagrams_do_no_harm),
        TEST(each_step_of_opening_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
