/* What a child of fork() holds of its parent's agents. Usage: test_fork SETUP... */
#include "support/neighbours.h"
#include "support/setup.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static char **setup_names;

static void a_child_holds_no_socket_and_disturbs_no_connection(void **state)
{
    (void)state;
    size_t before = count_sockets_of_child();
    for (char **name = setup_names; *name; name++) {
        struct setup setup = *setup_named(*name);
        setup.agent_flags = 0;
        struct neighbours both = neighbours_open(setup_agent(&setup, "a", TEST_TIMEOUT_MS),
                                                 setup_agent(&setup, "b", TEST_TIMEOUT_MS));
        neighbours_move(&both, NULL);
        kvf_xfer *xfer = make_xfer(both.initiator, KVF_READ, block_at(both.ours, NEIGHBOUR_BYTES),
                                   "b", block_at(both.theirs, NEIGHBOUR_BYTES));
        post_xfer(xfer);
        assert_int_equal(count_sockets_of_child(), before);
        expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
        expect_ok(kvf_peer_check(both.initiator, "b", KVF_MEM_DRAM, NULL, 0));
        expect_ok(run_xfer(xfer));
        expect_ok(kvf_xfer_destroy(xfer));
        neighbours_close(&both);
    }
}

static void the_programs_sockets_stay_even_under_numbers_that_were_ours(void **state)
{
    (void)state;
    size_t before = count_sockets_of_child();
    kvf_agent_destroy(make_threadless_tcp_agent("gone"));
    int fds[32];
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        require((fds[i] = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
    assert_int_equal(count_sockets_of_child(), before + COUNT_OF(fds));
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        close(fds[i]);
}

/* Sends its metadata. At the first byte it forks, and both stay until the socket ends. */
static void serve_and_fork(int control)
{
    void *blob = NULL;
    size_t length = 0;
    kvf_agent *agent = setup_agent(setup_named("tcp4"), "target", TEST_TIMEOUT_MS);
    register_block(agent, &setup_names, 1);
    if (kvf_metadata_export(agent, NULL, &blob, &length) || write(control, blob, length) < 0 ||
        read(control, &(char){0}, 1) != 1)
        _exit(1);
    if (!fork() && write(control, "", 1) != 1)
        _exit(1);
    _exit((int)read(control, &(char){0}, 1));
}

static void a_child_does_not_hide_its_parents_death(void **state)
{
    (void)state;
    int control[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, control) == 0);
    pid_t target = fork();
    require(target >= 0);
    close(control[target ? 1 : 0]);
    if (!target)
        serve_and_fork(control[1]);

    static char blob[64 * KIB];
    ssize_t length = read(control[0], blob, sizeof blob);
    require(length > 0);
    kvf_agent *agent = setup_agent(setup_named("tcp4"), "initiator", TEST_TIMEOUT_MS);
    expect_ok(kvf_peer_add(agent, blob, (size_t)length, NULL));
    register_block(agent, blob, 1);
    kvf_xfer *xfer =
        make_xfer(agent, KVF_READ, block_at(blob, 1), "target", block_at((void *)&setup_names, 1));
    expect_ok(run_xfer(xfer));

    require(write(control[0], "", 1) == 1 && read(control[0], &(char){0}, 1) == 1);
    require(kill(target, SIGKILL) == 0 && waitpid(target, NULL, 0) == target);
    for (int round = 0; round < 2; round++) /* the connection, and then the port */
        expect_error(run_xfer(xfer), KVF_ERR_DISCONNECTED, "target");
    close(control[0]);
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_agent_destroy(agent);
}

static atomic_bool is_over;

/* Takes the lock of the list of backends. */
static kvf_status describe_backend(void)
{
    return kvf_backend_describe(
        0, &(struct kvf_backend_info){.size = sizeof(struct kvf_backend_info)});
}

static void *keep_describing(void *unused)
{
    while (!atomic_load(&is_over))
        describe_backend();
    return unused;
}

static void a_lock_that_another_thread_held_is_free_in_the_child(void **state)
{
    (void)state;
    expect_ok(describe_backend());
    pthread_t thread;
    require(pthread_create(&thread, NULL, keep_describing, NULL) == 0);
    int ending = 0;
    for (int round = 0; round < 50 && !ending; round++) {
        pid_t child = fork();
        require(child >= 0);
        if (!child) {
            alarm(TEST_TIMEOUT_MS / 1000);
            _exit(describe_backend() != KVF_OK);
        }
        require(waitpid(child, &ending, 0) == child);
    }
    atomic_store(&is_over, true);
    require(pthread_join(thread, NULL) == 0);
    assert_int_equal(ending, 0);
}

int main(int argc, char **argv)
{
    require(argc > 1);
    setup_names = argv + 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_child_does_not_hide_its_parents_death), /* while there is one thread */
        cmocka_unit_test(a_child_holds_no_socket_and_disturbs_no_connection),
        cmocka_unit_test(the_programs_sockets_stay_even_under_numbers_that_were_ours),
        cmocka_unit_test(a_lock_that_another_thread_held_is_free_in_the_child),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
