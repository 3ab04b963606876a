/* How well each controller uses simulated networks, from 100 Mbit/s to 400 Gbit/s. Time is virtual,
 * so the figures are the same on every machine. */
#include "simulation.h"
#include "support/testing.h"

#define GBIT 0.125
#define MAX_ROUNDS 8
#define TIMEOUT_NS (20000000 * US)

#define SLOW {1, 4, 0.1 * GBIT, 0.025 * GBIT, 128 * KIB, 0, 5 * US, 50 * US, 8972}
#define FABRIC(spine) {8, 4, GBIT, (spine) * GBIT, 128 * KIB, 32 * KIB, 4 * US, 100 * US, 8972}
#define FAST(spine) {64, 8, 400 * GBIT, (spine) * GBIT, 4 * MIB, 0, 1 * US, 2 * US, 8972}

struct scenario {
    const char *name;
    struct topology topology;
    unsigned flows, rounds;
    bool is_incast;
    uint64_t bytes;
    double ceiling; /* in Gbit/s */
    double min_utilisation;
    struct spine_faults first_spine, other_spines;
};

static const struct scenario scenarios[] = {
    {"100 Mbit/s, one pair", SLOW, 1, 1, false, 8 * MIB, 0.1, .min_utilisation = 0.75},
    {"1 Gbit/s, one pair", FABRIC(0.25), 1, 1, false, 16 * MIB, 1, .min_utilisation = 0.9},
    {"1 Gbit/s, four pairs", FABRIC(0.25), 4, 1, false, 8 * MIB, 1, .min_utilisation = 0.9},
    {"1 Gbit/s, slow spine", FABRIC(0.25), 1, 1, false, 16 * MIB, 0.775, 0.87,
     .first_spine.rate = 0.025 * GBIT},
    {"1 Gbit/s, dead spine", FABRIC(0.25), 1, 1, false, 16 * MIB, 0.75, 0.88,
     .first_spine.loss = 1},
    {"1 Gbit/s, 5% loss",
     FABRIC(0.25),
     1,
     1,
     false,
     16 * MIB,
     0.95,
     0.78,
     {.loss = 0.05},
     {.loss = 0.05}},
    {"1 Gbit/s, 8 to 1", FABRIC(1), 8, 8, true, 256 * KIB, 1, .min_utilisation = 0.85},
    {"400 Gbit/s, one pair", FAST(100), 1, 1, false, 128 * MIB, 400, .min_utilisation = 0.85},
    {"400 Gbit/s, 8 pairs", FAST(100), 8, 1, false, 32 * MIB, 800, .min_utilisation = 0.8},
    {"400 Gbit/s, 64 to 1", FAST(400), 64, 2, true, 1 * MIB, 400, .min_utilisation = 0.85},
};

struct outcome {
    double utilisation, fairness, tail, dropped, retransmitted;
};

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_round(struct simulation *simulation, uint64_t bytes)
{
    for (size_t i = 0; i < simulation->flow_count; i++)
        flow_start(&simulation->flows[i], bytes);
    assert_true(simulation_run(simulation, TIMEOUT_NS));
    simulation_idle(simulation, 50000 * US);
}

static struct outcome measure(struct simulation *simulation, const struct scenario *scenario)
{
    double times[MAX_ROUNDS * MAX_FLOWS];
    size_t count = 0;
    double ideal = (double)(scenario->flows * scenario->bytes) / (scenario->ceiling * GBIT);
    double slowest_sum = 0;
    double speed_sum = 0;
    double square_sum = 0;
    for (unsigned round = 0; round < scenario->rounds; round++) {
        run_round(simulation, scenario->bytes);
        double slowest = 0;
        for (size_t i = 0; i < scenario->flows; i++) {
            const struct flow *flow = &simulation->flows[i];
            double time = times[count++] = (double)(flow->finished_ns - flow->started_ns) / ideal;
            slowest = max_double(slowest, time);
            speed_sum += 1 / time;
            square_sum += 1 / (time * time);
        }
        slowest_sum += slowest;
    }
    size_t slowest_but_few = count - 1 - count / 100;
    require(slowest_but_few < COUNT_OF(times));
    qsort(times, count, sizeof times[0], ascending);
    struct path_traffic traffic = simulation_take_traffic(simulation);
    return (struct outcome){.utilisation = scenario->rounds / slowest_sum,
                            .fairness = speed_sum * speed_sum /
                                        ((double)count * square_sum), /* Jain's index */
                            .tail = times[slowest_but_few],
                            .dropped = (double)simulation->network.overflowed * 8972 /
                                       (double)traffic.figures[KVF_PATH_SENT_BYTES],
                            .retransmitted = (double)traffic.figures[KVF_PATH_RETRANSMITTED_BYTES] /
                                             (double)traffic.figures[KVF_PATH_SENT_BYTES]};
}

static struct outcome simulate(const struct scenario *scenario, const char *controller)
{
    struct simulation *simulation =
        simulation_open(scenario->topology, (struct workload){controller, 240 * KIB, false}, 1);
    for (unsigned i = 0; i < scenario->flows; i++)
        simulation_connect(simulation, i, scenario->is_incast ? 0 : i);
    run_round(simulation, 256 * KIB); /* as a connection that has been used before */
    simulation_take_traffic(simulation);
    simulation->network.overflowed = 0;
    for (unsigned i = 0; i < scenario->topology.spines; i++)
        simulation->network.faults[i] = i ? scenario->other_spines : scenario->first_spine;
    struct outcome outcome = measure(simulation, scenario);
    simulation_close(simulation);
    return outcome;
}

static void it_fills_the_network_and_shares_it(void **state)
{
    const char *controller = *state;
    print_message("SIMULATED, cc=%s\n%-22s %12s %9s %10s %8s %13s\n", controller, "", "utilisation",
                  "fairness", "p99/ideal", "dropped", "retransmitted");
    bool all_good = true;
    for (const struct scenario *one = scenarios; one < scenarios + COUNT_OF(scenarios); one++) {
        struct outcome outcome = simulate(one, controller);
        double tolerance = strcmp(controller, "timely") == 0 ? 0.85 : 1;
        bool good = outcome.utilisation >= tolerance * one->min_utilisation &&
                    outcome.fairness >= 0.9 * tolerance && outcome.dropped <= 0.02;
        print_message("%-22s %11.1f%% %9.3f %10.2f %7.2f%% %12.2f%%%s\n", one->name,
                      100 * outcome.utilisation, outcome.fairness, outcome.tail,
                      100 * outcome.dropped, 100 * outcome.retransmitted, good ? "" : "  too poor");
        all_good &= good;
    }
    assert_true(all_good);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(it_fills_the_network_and_shares_it, "swift"),
        cmocka_unit_test_prestate(it_fills_the_network_and_shares_it, "timely"),
        cmocka_unit_test_prestate(it_fills_the_network_and_shares_it, "eqds"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
