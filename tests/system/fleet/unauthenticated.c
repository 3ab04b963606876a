/* Port scans, health checks and silent clients, at the listening sockets of this process. */
#include "fleet.h"

#include <errno.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILE_LIMIT 512
#define MAX_UNAUTHENTICATED (FILE_LIMIT / 8)
#define CROWD (2 * MAX_UNAUTHENTICATED)

struct listener {
    struct sockaddr_storage address;
    socklen_t length;
};

static size_t find_listeners(struct listener *listeners, size_t most)
{
    size_t count = 0;
    for (int fd = STDERR_FILENO + 1; fd < FILE_LIMIT && count < most; fd++) {
        int listens = 0;
        listeners[count].length = sizeof listeners[count].address;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        count += listens && getsockname(fd, (struct sockaddr *)&listeners[count].address,
                                        &listeners[count].length) == 0;
    }
    return count;
}

static int connect_and_send(const struct listener *listener, const char *words)
{
    int fd = socket(listener->address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0 &&
            connect(fd, (const struct sockaddr *)&listener->address, listener->length) == 0);
    send(fd, words, strlen(words), MSG_NOSIGNAL);
    return fd;
}

static size_t count_hung_up(const int *fds, size_t count)
{
    size_t hung_up = 0;
    for (size_t i = 0; i < count; i++) {
        char byte;
        ssize_t received = recv(fds[i], &byte, 1, MSG_DONTWAIT);
        hung_up += received == 0 || (received < 0 && errno != EAGAIN);
    }
    return hung_up;
}

static void scans_and_health_checks_leave_nothing_behind(void **state)
{
    (void)state;
    static const char *const words[] = {"", "GET /healthz HTTP/1.1\r\nHost: worker\r\n\r\n", "\n"};
    struct neighbours both = neighbours_open(plain_agent("a"), plain_agent("b"));
    struct listener listeners[16];
    size_t listener_count = find_listeners(listeners, COUNT_OF(listeners));
    size_t descriptors = count_files("/proc/self/fd");
    size_t ceiling = 0;
    for (size_t round = 0; round < 100; round++) {
        for (size_t i = 0; i < listener_count; i++) {
            int fd = connect_and_send(&listeners[i], words[round % COUNT_OF(words)]);
            shutdown(fd, SHUT_WR);
            require(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, TEST_TIMEOUT_MS) == 1);
            close(fd);
        }
        if (round == 10) /* by now UCX has made its pool of buffers */
            ceiling = heap_bytes() + 8 * KIB;
    }
    eventually(count_files("/proc/self/fd") <= descriptors && heap_bytes() < ceiling);
    neighbours_move(&both, NULL);
    neighbours_close(&both);
}

/* The listener of the route under test. UCX's own are not ours to guard. */
static struct listener find_our_listener(void)
{
    struct listener listeners[16];
    bool local = route->small_route == KVF_ROUTE_SHARED_MEMORY;
    for (size_t i = find_listeners(listeners, COUNT_OF(listeners)); i--;) {
        if (local ? listeners[i].address.ss_family == AF_UNIX : strcmp(route->backend, "TCP") == 0)
            return listeners[i];
    }
    return (struct listener){.length = 0};
}

static void silent_clients_are_limited_in_number_and_keep_no_peer_out(void **state)
{
    (void)state;
    kvf_agent *target = plain_agent("b");
    struct listener listener = find_our_listener();
    struct neighbours both = neighbours_open(plain_agent("a"), target);
    struct rlimit files;
    require(getrlimit(RLIMIT_NOFILE, &files) == 0);
    require(setrlimit(RLIMIT_NOFILE, &(struct rlimit){FILE_LIMIT, files.rlim_max}) == 0);
    int crowd[CROWD];
    for (size_t i = 0; listener.length && i < CROWD; i++)
        crowd[i] = connect_and_send(&listener, "");
    if (listener.length) {
        eventually(count_hung_up(crowd, CROWD) == CROWD - MAX_UNAUTHENTICATED);
        assert_int_equal(count_hung_up(crowd + CROWD - MAX_UNAUTHENTICATED, MAX_UNAUTHENTICATED),
                         0);
        assert_int_equal(neighbours_move(&both, NULL).route, route->large_route);
    }
    for (size_t i = 0; listener.length && i < CROWD; i++)
        close(crowd[i]);
    require(setrlimit(RLIMIT_NOFILE, &files) == 0);
    neighbours_close(&both);
    if (!listener.length)
        skip();
}

static void a_silent_client_is_dropped_in_time(void **state)
{
    (void)state;
    kvf_agent *target = setup_agent(route, "b", 100);
    struct listener listener = find_our_listener();
    if (listener.length) {
        int fd = connect_and_send(&listener, "");
        eventually(count_hung_up(&fd, 1));
        close(fd);
    }
    kvf_agent_destroy(target);
    if (!listener.length)
        skip();
}

/* Returns how many mappings of the rings there are, or -1 if one has a name in the file system. */
static int count_rings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    require(maps);
    int count = 0;
    for (char line[512]; count >= 0 && fgets(line, sizeof line, maps);) {
        if (strstr(line, " rw-s ") && strstr(line, "kvferry"))
            count = strstr(line, "/memfd:kvferry (deleted)") ? count + 1 : -1;
    }
    fclose(maps);
    return count;
}

static void shared_memory_has_no_name_and_no_child_inherits_it(void **state)
{
    (void)state;
    if (route->small_route != KVF_ROUTE_SHARED_MEMORY)
        skip();
    struct neighbours both = neighbours_open(plain_agent("a"), plain_agent("b"));
    neighbours_move(&both, NULL);
    assert_int_equal(count_rings(), 2);
    pid_t child = fork();
    require(child >= 0);
    if (!child)
        _exit(count_rings());
    int ending = -1;
    require(waitpid(child, &ending, 0) == child);
    assert_int_equal(ending, 0);
    neighbours_close(&both);
    assert_int_equal(count_rings(), 0);
}

int test_unauthenticated(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scans_and_health_checks_leave_nothing_behind),
        cmocka_unit_test(silent_clients_are_limited_in_number_and_keep_no_peer_out),
        cmocka_unit_test(a_silent_client_is_dropped_in_time),
        cmocka_unit_test(shared_memory_has_no_name_and_no_child_inherits_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
