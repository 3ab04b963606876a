/* Queue pairs on simulated NICs. The agents have no threads and time is virtual, so each test
 * decides what crosses what. */
#include "../../fuzz/fake_nics.h"
#include "backends/spray/wire/udp.h"
#include "support/testing.h"
#include "sys/clock.h"

#define PATHS 8
#define BLOCK 512 /* so that a window holds more writes than a worker handles in one turn */
#define POOL (128 * KIB)
#define STALL_MS 10000

static uint64_t now_ns = SECOND, step_ns;
static kvf_agent *initiator, *target;
/* The NICs refuse a write to a region's first byte. */
static uint8_t regions[2][1 + POOL];
static uint8_t *const ours = regions[0] + 1, *const theirs = regions[1] + 1;
static bool listeners_route_is_dead;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage):
 * the linker chooses these names. */
int __real_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
__typeof__(udp_send) __real_udp_send, __wrap_udp_send;

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    if (clock != CLOCK_MONOTONIC)
        return __real_clock_gettime(clock, time);
    now_ns += step_ns;
    *time = to_timespec(now_ns);
    return 0;
}

void __wrap_udp_send(struct spray_port *port, const struct rail *rail, bool from_listener,
                     struct prefix prefix, struct kvf_bytes body)
{
    if (!from_listener || !listeners_route_is_dead)
        __real_udp_send(port, rail, from_listener, prefix, body);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage) */

static kvf_agent *open_agent(const char *name, const char *wire, const char *nics, uint8_t *pool)
{
    const struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS,
                                        .stall_timeout_ms = STALL_MS};
    kvf_agent *agent = make_agent(name, &opts, "SPRAY",
                                  PARAMS({"wire", wire}, {"devices", nics}, {"paths", "8"},
                                         {"direct_threshold", "512"}, {"ip_version", "4"}));
    register_block(agent, pool - 1, 1 + POOL);
    return agent;
}

/* The initiator has NIC 0, and the target NICs 1 and 2. */
static void open_agents(const char *wire, unsigned unreachable)
{
    step_ns = 10;
    fake_nics_reset((struct fake_nic_plan){.count = 3, .unreachable = unreachable});
    initiator = open_agent("initiator", wire, "memory0", ours);
    target = open_agent("target", wire, "memory1,memory2", theirs);
    introduce(target, initiator);
}

static int close_agents(void **state)
{
    (void)state;
    step_ns = SECOND; /* closing would wait for the other side, which is not running */
    kvf_agent_destroy(initiator);
    kvf_agent_destroy(target);
    initiator = target = NULL;
    return 0;
}

static kvf_xfer *start(kvf_op op)
{
    kvf_xfer *xfer = make_split_xfer(initiator, op, block_at(ours, POOL), "target",
                                     block_at(theirs, POOL), BLOCK);
    post_xfer(xfer);
    return xfer;
}

/* Time passes ever faster, so that retries and the stall timeout have their turn. */
static kvf_status finish(kvf_xfer *xfer, bool target_runs)
{
    uint64_t began_ns = now_ns;
    kvf_status status;
    while ((status = kvf_xfer_test(xfer)) == KVF_IN_PROGRESS) {
        assert_true(now_ns - began_ns < 3 * STALL_MS * MILLISECOND);
        now_ns += MICROSECOND + (now_ns - began_ns) / 64;
        if (target_runs)
            kvf_agent_progress(target);
        kvf_agent_progress(initiator);
    }
    expect_ok(kvf_xfer_destroy(xfer));
    return status;
}

static void expect_move(kvf_op op)
{
    fill_random(op == KVF_WRITE ? ours : theirs, POOL, now_ns);
    expect_ok(finish(start(op), true));
    assert_true(memcmp(ours, theirs, POOL) == 0);
}

static void a_read_that_crosses_a_revocation_ends_at_once(void **state)
{
    open_agents(*state, 0);
    expect_move(KVF_READ);
    size_t writes = fake_nics_count_writes();
    kvf_xfer *xfer = start(KVF_READ);
    kvf_agent_progress(initiator);
    expect_error(kvf_peer_revoke(target, "initiator", 0), KVF_ERR_BUSY, "hardware");
    expect_error(finish(xfer, true), KVF_ERR_DISCONNECTED, "revoked");
    expect_ok(kvf_peer_revoke(target, "initiator", 0));
    assert_int_equal(fake_nics_count_writes(), writes);
    expect_ok(kvf_peer_admit(target, "initiator"));
    expect_move(KVF_READ);
}

/* The target has yet to look at the writes of the broken connection when it takes the new one. */
static void old_completions_are_not_credited_to_pairs_with_the_same_numbers(void **state)
{
    open_agents(*state, 0);
    expect_move(KVF_WRITE);
    size_t writes = fake_nics_count_writes();
    expect_error(finish(start(KVF_WRITE), false), KVF_ERR_STALLED, "no progress");
    assert_true(fake_nics_count_writes() > writes);
    expect_move(KVF_WRITE);
    expect_move(KVF_WRITE);
}

static void a_dead_nic_of_the_peers_closes_only_its_own_paths(void **state)
{
    for (unsigned dead = 1; dead <= 2; dead++) {
        open_agents(*state, 1U << dead);
        expect_move(KVF_WRITE);
        expect_move(KVF_READ);
        assert_int_equal(fake_nics_count_connected_pairs(0), PATHS / 2);
        assert_int_equal(fake_nics_count_failed_connections(),
                         2); /* each may block, so one a side */
        close_agents(state);
    }
}

static void a_broken_connection_is_known_to_be_shut_despite_a_dead_route(void **state)
{
    open_agents(*state, 0);
    expect_move(KVF_WRITE);
    listeners_route_is_dead = true;
    expect_error(finish(start(KVF_WRITE), false), KVF_ERR_STALLED, "no progress");
    expect_move(KVF_WRITE);
    listeners_route_is_dead = false;
}

#define ON_WIRE(test, wire) {#test " on " wire, test, NULL, close_agents, wire}
#define ON_EACH_WIRE(test) ON_WIRE(test, "uc"), ON_WIRE(test, "rc")

int main(void)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    const struct CMUnitTest tests[] = {
        ON_EACH_WIRE(a_read_that_crosses_a_revocation_ends_at_once),
        ON_EACH_WIRE(old_completions_are_not_credited_to_pairs_with_the_same_numbers),
        ON_EACH_WIRE(a_dead_nic_of_the_peers_closes_only_its_own_paths),
        ON_EACH_WIRE(a_broken_connection_is_known_to_be_shut_despite_a_dead_route),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
