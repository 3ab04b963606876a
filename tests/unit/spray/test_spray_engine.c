/* The engine under every fault of a simulated network. The flows check that each message arrives
 * once, whole and in order, and that no RDMA write lands after its completion. */
#include "simulation.h"
#include "spray/engine.h"
#include "support/testing.h"

#define SPINES 4
#define SEEDS 12
#define SECONDS (1000 * MS)

static const struct topology topology = {2, SPINES, 1.25, 0.4, 256 * KIB, 0, 3 * US, 30 * US, 8972};
static const char *const controllers[] = {"swift", "timely", "eqds"};

static void inject_faults(struct simulation *simulation, bool keeps_order)
{
    struct network *network = &simulation->network;
    for (size_t i = 0; i < SPINES; i++) {
        network->faults[i] = (struct spine_faults){
            .loss = (double)random_below(&network->random, 12) / 100,
            .duplication = keeps_order ? 0 : (double)random_below(&network->random, 10) / 100,
            .reordering = keeps_order ? 0 : (double)random_below(&network->random, 20) / 100,
            .delay_ns = network->faults[i].delay_ns};
    }
    network->faults[random_below(&network->random, SPINES)].loss = 1;
    /* A delay that fell would let later packets overtake. */
    network->faults[random_below(&network->random, SPINES)].delay_ns += 300 * US;
}

static void run_through_faults(struct simulation *simulation, bool keeps_order)
{
    for (unsigned i = 0; i < 2; i++)
        flow_start(simulation_connect(simulation, i, 0), 3 * MIB);
    for (int spells = 0; spells < 8 && !simulation_run(simulation, 2 * MS); spells++)
        inject_faults(simulation, keeps_order);
    assert_true(simulation_run(simulation, 20 * SECONDS));
    simulation_idle(simulation, SECONDS); /* for whatever is still on its way */
}

static void every_message_arrives_once_whatever_the_network_does(void **state)
{
    (void)state;
    uint64_t duplicates = 0;
    for (uint64_t seed = 1; seed <= 3 * SEEDS; seed++) {
        struct simulation *simulation =
            simulation_open(topology, (struct workload){.controller = controllers[seed % 3]}, seed);
        run_through_faults(simulation, false);
        assert_true(simulation_take_traffic(simulation).figures[KVF_PATH_RETRANSMITTED_BYTES] > 0);
        duplicates += simulation->duplicates_dropped;
        simulation_close(simulation);
    }
    assert_true(duplicates > 100);
}

static void no_rdma_write_lands_after_its_completion(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 3 * SEEDS; seed++) {
        struct simulation *simulation =
            simulation_open(topology, (struct workload){controllers[seed % 3], 0, true}, seed);
        run_through_faults(simulation, true);
        simulation_close(simulation);
    }
}

static struct simulation *one_flow(bool uses_writes)
{
    struct simulation *simulation =
        simulation_open(topology, (struct workload){"swift", 200 * KIB, uses_writes}, 7);
    simulation_connect(simulation, 0, 0);
    return simulation;
}

static void a_delayed_path_is_fenced_before_its_writes_complete(void **state)
{
    (void)state;
    for (uint64_t delay = 5 * MS; delay <= 5 * SECONDS; delay *= 1000) {
        struct simulation *simulation = one_flow(true);
        struct flow *flow = simulation->flows;
        flow_start(flow, 4 * MIB);
        simulation_run(simulation, MS);
        simulation->network.faults[1].delay_ns = delay;
        assert_true(simulation_run(simulation, SECONDS));
        assert_true(simulation_take_traffic(simulation).figures[KVF_PATH_RETRANSMITTED_BYTES] > 0);
        /* A short delay is waited out. After a long one, the path is shut. */
        assert_int_equal(flow->fences > 0, delay > SECONDS);
        simulation_idle(simulation, 2 * delay);
        simulation_close(simulation);
    }
}

static double share_of_spine(struct simulation *simulation, size_t spine, uint64_t bytes)
{
    uint64_t before = simulation->network.spine_bytes[spine];
    flow_start(simulation->flows, bytes);
    assert_true(simulation_run(simulation, 20 * SECONDS));
    return (double)(simulation->network.spine_bytes[spine] - before) / (double)bytes;
}

static void traffic_leaves_a_bad_spine_and_returns_when_it_heals(void **state)
{
    (void)state;
    const struct spine_faults faults[] = {{.loss = 1}, {.rate = 0.02}, {.mtu = 1400}};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        struct simulation *simulation = one_flow(false);
        assert_true(share_of_spine(simulation, 2, 8 * MIB) > 0.15);
        simulation->network.faults[2] = faults[i];
        assert_true(share_of_spine(simulation, 2, 32 * MIB) < 0.05);
        struct path_traffic traffic = simulation_take_traffic(simulation);
        assert_true(traffic.figures[KVF_PATH_RETRANSMITTED_BYTES] < 40 * MIB / 25);
        simulation->network.faults[2] = (struct spine_faults){0};
        simulation_idle(simulation, SECONDS);
        assert_true(share_of_spine(simulation, 2, 8 * MIB) > 0.15);
        simulation_close(simulation);
    }
}

static void it_finds_the_path_mtu_and_follows_it_down_and_up(void **state)
{
    (void)state;
    struct simulation *simulation = one_flow(false);
    const uint32_t mtus[] = {4000, 1472, 8972};
    for (size_t i = 0; i < COUNT_OF(mtus); i++) {
        simulation->network.topology.mtu = mtus[i];
        share_of_spine(simulation, 0, 16 * MIB);
        assert_in_range(simulation->flows->sender.conn->pmtud.pmtu, mtus[i] - 16, mtus[i]);
        simulation_idle(simulation, i ? 61 * SECONDS : 0);
    }
    simulation_close(simulation);
}

/* The outage is so long that the probes use up every packet number. */
static void it_carries_on_after_the_whole_network_was_down(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(controllers); i++) {
        struct simulation *simulation =
            simulation_open(topology, (struct workload){.controller = controllers[i]}, i);
        flow_start(simulation_connect(simulation, 0, 0), 8 * MIB);
        simulation_run(simulation, 2 * MS);
        uint64_t sent = simulation->network.sent;
        for (size_t spine = 0; spine < SPINES; spine++)
            simulation->network.faults[spine].loss = 1;
        assert_false(simulation_run(simulation, 1000 * SECONDS));
        assert_in_range(simulation->network.sent - sent, MAX_SENT_PACKETS, 6000);
        memset(simulation->network.faults, 0, sizeof simulation->network.faults);
        assert_true(simulation_run(simulation, SECONDS));
        simulation_close(simulation);
    }
}

static void a_receiver_that_is_only_slow_causes_no_retransmission(void **state)
{
    (void)state;
    struct simulation *simulation = one_flow(false);
    flow_start(simulation->flows, 8 * MIB);
    while (!simulation_run(simulation, 21 * MS))
        simulation->network.host_free[simulation->flows->receiver.host] =
            simulation->network.now_ns + 20 * MS;
    assert_int_equal(simulation_take_traffic(simulation).figures[KVF_PATH_RETRANSMITTED_BYTES], 0);
    simulation_close(simulation);
}

static void an_incast_goes_on_after_a_stall_that_looked_like_a_queue(void **state)
{
    (void)state;
    struct topology wide = topology;
    wide.hosts_per_leaf = MAX_FLOWS;
    wide.queue_bytes = 4 * MIB;
    for (size_t i = 0; i < COUNT_OF(controllers); i++) {
        struct simulation *simulation =
            simulation_open(wide, (struct workload){controllers[i], 0, true}, i);
        struct network *network = &simulation->network;
        simulation->stamps_when_read = true;
        for (unsigned from = 0; from < MAX_FLOWS; from++)
            flow_start(simulation_connect(simulation, from, 0), MIB);
        assert_false(simulation_run(simulation, 10 * MS));
        network->host_free[simulation->flows->receiver.host] = network->now_ns + 500 * MS;
        assert_true(simulation_run(simulation, SECONDS));
        simulation_close(simulation);
    }
}

static uint64_t packets_for_a_receiver_that_lags(uint64_t lag_ns)
{
    struct simulation *simulation = one_flow(false);
    simulation->network.topology.host_lag_ns = lag_ns;
    flow_start(simulation->flows, 4 * MIB);
    assert_true(simulation_run(simulation, 100 * SECONDS));
    uint64_t sent = simulation->network.sent;
    simulation_close(simulation);
    return sent;
}

static void a_receiver_that_lags_gets_few_probes(void **state)
{
    (void)state;
    assert_in_range(packets_for_a_receiver_that_lags(20 * MS), 1,
                    2 * packets_for_a_receiver_that_lags(30 * US));
}

static void short_messages_start_no_path_mtu_discovery(void **state)
{
    (void)state;
    struct simulation *simulation =
        simulation_open(topology, (struct workload){"swift", 100, false}, 7);
    struct flow *flow = simulation_connect(simulation, 0, 0);
    uint32_t first_size = flow->sender.conn->pmtud.pmtu;
    flow_start(flow, 10000);
    assert_true(simulation_run(simulation, SECONDS));
    simulation_idle(simulation, SECONDS);
    assert_int_equal(flow->sender.conn->pmtud.pmtu, first_size);
    simulation_close(simulation);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_message_arrives_once_whatever_the_network_does),
        cmocka_unit_test(no_rdma_write_lands_after_its_completion),
        cmocka_unit_test(a_delayed_path_is_fenced_before_its_writes_complete),
        cmocka_unit_test(traffic_leaves_a_bad_spine_and_returns_when_it_heals),
        cmocka_unit_test(it_finds_the_path_mtu_and_follows_it_down_and_up),
        cmocka_unit_test(it_carries_on_after_the_whole_network_was_down),
        cmocka_unit_test(a_receiver_that_is_only_slow_causes_no_retransmission),
        cmocka_unit_test(an_incast_goes_on_after_a_stall_that_looked_like_a_queue),
        cmocka_unit_test(a_receiver_that_lags_gets_few_probes),
        cmocka_unit_test(short_messages_start_no_path_mtu_discovery),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
