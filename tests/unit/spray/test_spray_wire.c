/* A new wire plugs in as one file and one row: real agents on unix_wire.c, which this program's
 * copy of the table of wires puts first. */
#include "support/testing.h"
#include "unix_wire.h"

#define POOL MIB

#include "two_agents.h"

static void open_on_wires(const char *initiators_wire, const char *targets_wire,
                          enum unix_wire_fault fault)
{
    unix_wire_fault = fault;
    unix_wire_received_bytes = 0;
    open_agents(PARAMS({"wire", initiators_wire}), PARAMS({"wire", targets_wire}));
}

static void the_new_wire_carries_the_bytes_by_name_and_as_the_best(void **state)
{
    const char *const wires[] = {"unix", "auto"};
    for (size_t i = 0; i < COUNT_OF(wires); i++) {
        open_on_wires(wires[i], wires[i], UNIX_WIRE_WORKS);
        expect_moves("SPRAY over a Unix socket");
        assert_true(unix_wire_received_bytes > 2 * POOL);
        close_agents(state);
    }
}

static void a_peer_without_the_wire_is_reached_by_udp(void **state)
{
    (void)state;
    open_on_wires("auto", "udp", UNIX_WIRE_WORKS);
    expect_moves("which has no Unix socket");
    assert_int_equal(unix_wire_received_bytes, 0);
}

static void a_side_that_names_the_wire_refuses_udp(void **state)
{
    open_on_wires("unix", "udp", UNIX_WIRE_WORKS);
    expect_failure(KVF_ERR_MISMATCH, "the peer uses no Unix socket");
    close_agents(state);
    open_on_wires("udp", "unix", UNIX_WIRE_WORKS);
    expect_failure(KVF_ERR_MISMATCH, "the initiator has no Unix socket");
}

static void auto_falls_back_to_udp_wherever_the_wire_fails(void **state)
{
    for (enum unix_wire_fault fault = UNIX_WIRE_DROPS_ALL; fault <= UNIX_WIRE_TARGET_CANNOT_CONNECT;
         fault++) {
        open_on_wires("auto", "auto", fault);
        expect_moves("which the Unix sockets cannot reach");
        assert_int_equal(unix_wire_received_bytes, 0);
        close_agents(state);
    }
}

static void a_named_wire_that_fails_is_an_error(void **state)
{
    (void)state;
    open_on_wires("unix", "auto", UNIX_WIRE_INITIATOR_CANNOT_CONNECT);
    expect_failure(KVF_ERR_BACKEND, "the test forbids it");
}

int main(void)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(the_new_wire_carries_the_bytes_by_name_and_as_the_best,
                                  close_agents),
        cmocka_unit_test_teardown(a_peer_without_the_wire_is_reached_by_udp, close_agents),
        cmocka_unit_test_teardown(a_side_that_names_the_wire_refuses_udp, close_agents),
        cmocka_unit_test_teardown(auto_falls_back_to_udp_wherever_the_wire_fails, close_agents),
        cmocka_unit_test_teardown(a_named_wire_that_fails_is_an_error, close_agents),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
