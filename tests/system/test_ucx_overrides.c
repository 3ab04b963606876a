/* UCX must call the backend's ucs_socket_create() and ucs_socket_accept(), and not its own. The
 * third override, which keeps UCX from hooking mmap(), is tested with UCX's options. */
#include "support/neighbours.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#define MAX_DESCRIPTORS 1024

static kvf_agent *make_ucx_agent(const char *name)
{
    return make_agent(name, NULL, "UCX", PARAMS({"own_tcp", "no"}));
}

/* Finds this process's listening sockets on 127.0.0.1. */
static size_t list_listening(struct sockaddr_in *addresses, size_t capacity)
{
    size_t count = 0;
    for (int fd = 0; fd < MAX_DESCRIPTORS && count < capacity; fd++) {
        int listens = 0;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        struct sockaddr_in *address = &addresses[count];
        count += listens &&
                 !getsockname(fd, (struct sockaddr *)address, &(socklen_t){sizeof *address}) &&
                 address->sin_family == AF_INET &&
                 address->sin_addr.s_addr == htonl(INADDR_LOOPBACK);
    }
    return count;
}

static void a_forked_child_gets_no_socket_that_ucx_created_or_accepted(void **state)
{
    (void)state;
    size_t before = count_sockets_of_child();
    struct neighbours both = neighbours_open(make_ucx_agent("a"), make_ucx_agent("b"));
    expect_text(neighbours_move(&both, NULL).route_reason, "UCX over tcp on lo");
    assert_int_equal(count_sockets_of_child(), before);
    neighbours_close(&both);
}

static void ucx_keeps_listening_after_a_failed_accept(void **state)
{
    (void)state;
    kvf_agent *target = make_ucx_agent("b");
    /* One of the target's ports is UCX's. It resets a client, where our TCP lets one wait. */
    struct sockaddr_in ports[8] = {0};
    struct pollfd clients[COUNT_OF(ports)];
    size_t count = list_listening(ports, COUNT_OF(ports));
    for (size_t i = 0; i < count; i++) {
        clients[i] = (struct pollfd){socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), POLLIN, 0};
        require(clients[i].fd >= 0);
    }
    capture_log();
    int lowest_free = dup(STDERR_FILENO);
    close(lowest_free);
    struct rlimit usual;
    require(!getrlimit(RLIMIT_NOFILE, &usual));
    require(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)lowest_free, usual.rlim_max}));
    int resets = 0;
    for (size_t i = 0; i < count; i++)
        resets += connect(clients[i].fd, (struct sockaddr *)&ports[i], sizeof *ports) != 0;
    resets += poll(clients, count, TEST_TIMEOUT_MS);
    require(!setrlimit(RLIMIT_NOFILE, &usual));
    expect_text(captured_log(), "UCX cannot accept a connection");
    assert_true(resets > 0);
    for (size_t i = 0; i < count; i++)
        close(clients[i].fd);

    struct neighbours both = neighbours_open(make_ucx_agent("a"), target);
    expect_text(neighbours_move(&both, NULL).route_reason, "UCX over tcp on lo");
    neighbours_close(&both);
}

int main(void)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_forked_child_gets_no_socket_that_ucx_created_or_accepted),
        cmocka_unit_test(ucx_keeps_listening_after_a_failed_accept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
