/* The sentences for figures that a test's namespaces cannot produce, having no delay and no NIC. */
#include "support/testing.h"
#include "sys/clock.h"
#include "telemetry/report.h"

static struct report on_the_wire(uint64_t bytes, uint64_t ms, struct link_figures link)
{
    return (struct report){.route = KVF_ROUTE_RELAY,
                           .backend = "UCX",
                           .elapsed_ns = ms * MILLISECOND,
                           .stats = {.ns[PHASE_WIRE] = ms * MILLISECOND, .bytes_done = bytes},
                           .link = link};
}

static void expect_named(struct report report, const char *kind, const char *words)
{
    char sentence[BOTTLENECK_BYTES];
    assert_string_equal(report_bottleneck(&report, sentence), kind);
    assert_int_equal(sentence[strlen(sentence) - 1], '.');
    if (!strstr(sentence, words))
        fail_msg("'%s' lacks '%s'", sentence, words);
}

static void a_long_path_is_bound_by_round_trips_or_by_the_window(void **state)
{
    (void)state;
    struct link_figures link = {41 * MILLISECOND, 40 * MILLISECOND, 4000000, {.sent = 70000}};
    expect_named(on_the_wire(4096, 42, link), "latency", "RTT of 41 ms (least 40 ms)");
    expect_named(on_the_wire(100000000, 1050, link), "window", "a window of 4.0 MB");
    expect_named(on_the_wire(10000000, 1050, link), "network", "at 9.5 MB/s");
}

static void drops_on_a_full_link_are_its_rate(void **state)
{
    (void)state;
    struct link_figures link = {5 * MILLISECOND, 10 * MICROSECOND, 300000, {1000, 200, 0}};
    expect_named(on_the_wire(MIB, 400, link), "loss", "200 of 1000 packets");
    link.counts.full_ns = 300 * MILLISECOND;
    expect_named(on_the_wire(MIB, 400, link), "rate", "200 of 1000 packets");
}

static void an_rtt_shows_a_full_link_only_while_bytes_move(void **state)
{
    (void)state;
    /* A READ that ends before the target has told its count of packets. */
    struct link_figures link = {1200 * MICROSECOND, 6 * MICROSECOND, 1400000, {.sent = 19}};
    expect_named(on_the_wire(16 * MIB, 44, link), "rate", "at 381 MB/s");
    /* The delayed ACKs of a target that has stopped. */
    link.counts.sent = 727;
    expect_named(on_the_wire(0, 40, link), "network", "at 0 B/s");
    /* The RTT of earlier requests. */
    link.rtt_ns = 10 * MILLISECOND;
    expect_named(on_the_wire(256 * KIB, 2, link), "network", "RTT of 10 ms");
}

static void a_target_that_pauses_is_not_copying(void **state)
{
    (void)state;
    struct report report = on_the_wire(32 * MIB, 96, (struct link_figures){0});
    report.stats.ns[PHASE_WIRE] = 6 * MILLISECOND;
    report.stats.ns[PHASE_PEER] = report.stats.service.peer_ns = 90 * MILLISECOND;
    expect_named(report, "copy", "90 ms of 96 ms in the peer's worker");
    report.stats.service.pause_ns = 80 * MILLISECOND;
    expect_named(report, "peer", "90 ms of 96 ms at the peer");
}

static void a_backend_that_tells_nothing_is_named(void **state)
{
    (void)state;
    expect_named(on_the_wire(MIB, 400, (struct link_figures){0}), "network", "UCX tells no RTT");
}

static void a_peers_wildest_figures_leave_a_whole_sentence(void **state)
{
    (void)state;
    struct link_figures link = {NEVER, NEVER, NEVER, {NEVER, NEVER, 0}};
    expect_named(on_the_wire(1, 400, link), "loss", "Packets are being lost");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_path_is_bound_by_round_trips_or_by_the_window),
        cmocka_unit_test(drops_on_a_full_link_are_its_rate),
        cmocka_unit_test(an_rtt_shows_a_full_link_only_while_bytes_move),
        cmocka_unit_test(a_target_that_pauses_is_not_copying),
        cmocka_unit_test(a_backend_that_tells_nothing_is_named),
        cmocka_unit_test(a_peers_wildest_figures_leave_a_whole_sentence),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
