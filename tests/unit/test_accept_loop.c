/* The accept loop that every listening port shares. The tests pass the time to listener_tick(). */
#include "support/testing.h"
#include "sys/clock.h"
#include "sys/listener.h"

#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

static struct listener listener;
static struct pending_conn conns[4];
static char evicted[COUNT_OF(conns) + 1]; /* their indices, in order */

static void record_eviction(struct pending_conn *conn)
{
    evicted[strlen(evicted)] = (char)('0' + (conn - conns));
}

static int open_listener(void **state)
{
    (void)state;
    memset(evicted, 0, sizeof evicted);
    expect_ok(listener_open(&listener, NULL, record_eviction));
    const struct sockaddr_in loopback = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    for (int i = 0; i < 2; i++)
        assert_int_equal(listener_add(&listener, &loopback, sizeof loopback, 0), 0);
    return 0;
}

static int close_listener(void **state)
{
    (void)state;
    listener_close(&listener);
    return 0;
}

static bool is_readable(int timeout_ms)
{
    return poll(&(struct pollfd){listener.watch.fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

/* Returns -1 if the connection is refused. */
static int connect_to(const struct sockaddr_in *address)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0);
    if (connect(fd, (const struct sockaddr *)address, sizeof *address) == 0)
        return fd;
    close(fd);
    return -1;
}

static void expect_accepted(int client)
{
    require(client >= 0 && is_readable(TEST_TIMEOUT_MS));
    int fd = listener_accept(&listener);
    require(fd >= 0);
    close(fd);
    close(client);
}

static void each_socket_accepts_until_it_is_removed(void **state)
{
    (void)state;
    struct sockaddr_in first = listener.sockets[0].address.v4;
    expect_accepted(connect_to(&first));
    assert_int_equal(listener_accept(&listener), -1);
    listener_remove(&listener, 0);
    assert_int_equal(connect_to(&first), -1);
    expect_accepted(connect_to(&listener.sockets[0].address.v4));
}

static void the_oldest_pending_connection_makes_room(void **state)
{
    (void)state;
    listener_hold(&listener, &conns[0], 2);
    listener_hold(&listener, &conns[1], 2);
    list_remove(&conns[0].node); /* as when it has authenticated */
    listener_hold(&listener, &conns[2], 2);
    assert_string_equal(evicted, "");
    listener_hold(&listener, &conns[3], 2);
    assert_string_equal(evicted, "1");
    listener_close(&listener);
    assert_string_equal(evicted, "123");
}

static void pending_connections_expire_in_any_order(void **state)
{
    (void)state;
    const uint64_t deadlines[] = {30, 10, 20};
    for (size_t i = 0; i < COUNT_OF(deadlines); i++) {
        conns[i].deadline_ns = deadlines[i];
        listener_hold(&listener, &conns[i], COUNT_OF(conns));
    }
    assert_int_equal(listener_tick(&listener, 9), 10);
    assert_int_equal(listener_tick(&listener, 10), 20);
    assert_string_equal(evicted, "1");
    assert_int_equal(listener_tick(&listener, 30), NEVER);
    assert_string_equal(evicted, "102");
}

static void a_shortage_of_descriptors_warns_once_and_loses_no_client(void **state)
{
    (void)state;
    int client = connect_to(&listener.sockets[1].address.v4);
    require(is_readable(TEST_TIMEOUT_MS));
    struct rlimit usual;
    require(!getrlimit(RLIMIT_NOFILE, &usual));
    capture_log();
    /* poll() refuses more descriptors than the limit, so it cannot be zero. */
    require(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){1, usual.rlim_max}));
    int good_rounds = 0;
    for (int round = 0; round < 3; round++) {
        bool is_suspended = listener_accept(&listener) < 0 && !is_readable(0);
        uint64_t due_ns = listener_tick(&listener, 0);
        is_suspended &= due_ns != NEVER && !is_readable(0);
        good_rounds += is_suspended && listener_tick(&listener, due_ns) == NEVER && is_readable(0);
    }
    require(!setrlimit(RLIMIT_NOFILE, &usual));
    const char *warning = strstr(captured_log(), "ulimit -n");
    assert_int_equal(good_rounds, 3);
    require(warning);
    assert_null(strstr(warning + 1, "ulimit -n"));
    expect_accepted(client);
}

#define TEST(test) cmocka_unit_test_setup_teardown(test, open_listener, close_listener)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_socket_accepts_until_it_is_removed),
        TEST(the_oldest_pending_connection_makes_room),
        TEST(pending_connections_expire_in_any_order),
        TEST(a_shortage_of_descriptors_warns_once_and_loses_no_client),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
