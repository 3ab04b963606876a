/* Queue pairs on simulated NICs, whose connections break. */
#include "backends/spray/wire/udp.h"
#include "nic_agents.h"

#define PATHS 8

static struct pool ours, theirs;
static bool listeners_route_is_dead;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage):
 * the linker chooses these names. */
__typeof__(udp_send) __real_udp_send, __wrap_udp_send;

void __wrap_udp_send(struct spray_port *port, const struct rail *rail, bool from_listener,
                     struct prefix prefix, struct kvf_bytes body)
{
    if (!from_listener || !listeners_route_is_dead)
        __real_udp_send(port, rail, from_listener, prefix, body);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage) */

static kvf_agent *open_side(const char *name, const char *wire, const char *nics, struct pool *pool)
{
    kvf_agent *agent = open_agent(name, PARAMS({"wire", wire}, {"devices", nics}, {"paths", "8"}));
    register_pool(agent, pool);
    return agent;
}

/* The initiator has NIC 0, and the target NICs 1 and 2. */
static void open_agents(const char *wire, unsigned unreachable)
{
    fake_nics_reset((struct fake_nic_plan){.count = 3, .unreachable = unreachable});
    initiator = open_side("initiator", wire, "memory0", &ours);
    target = open_side("target", wire, "memory1,memory2", &theirs);
    introduce(target, initiator);
}

static kvf_xfer *start(kvf_op op)
{
    return start_between(op, &ours, &theirs);
}

static void expect_move(kvf_op op)
{
    expect_move_between(op, &ours, &theirs);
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
    const struct CMUnitTest tests[] = {
        ON_EACH_WIRE(a_read_that_crosses_a_revocation_ends_at_once),
        ON_EACH_WIRE(old_completions_are_not_credited_to_pairs_with_the_same_numbers),
        ON_EACH_WIRE(a_dead_nic_of_the_peers_closes_only_its_own_paths),
        ON_EACH_WIRE(a_broken_connection_is_known_to_be_shut_despite_a_dead_route),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
