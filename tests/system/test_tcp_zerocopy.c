/* TCP's frames that the kernel sends from our pages. The calls here stand before libc's. */
#include "support/neighbours.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define ROUNDS 8

enum fault {
    NONE,
    VMSPLICE_DENIED,
    SPLICE_DENIED,
    SHORT_SPLICES,
    SOCKET_SHUT
};

static _Atomic enum fault fault;
static atomic_bool has_bbr, is_remote;
static atomic_uint renos;
static atomic_size_t spliced_bytes, faults;

static bool injects(enum fault kind)
{
    faults += fault == kind;
    return fault == kind;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
EXPORTED ssize_t vmsplice(int pipe, const struct iovec *pages, size_t count, unsigned flags)
{
    errno = EPERM;
    return injects(VMSPLICE_DENIED) ? -1 : syscall(SYS_vmsplice, pipe, pages, count, flags);
}

EXPORTED ssize_t splice(int pipe, loff_t *from, int socket, loff_t *to, size_t length,
                        unsigned flags)
{
    errno = EPERM;
    if (injects(SPLICE_DENIED))
        return -1;
    if (injects(SOCKET_SHUT))
        shutdown(socket, SHUT_WR);
    if (injects(SHORT_SPLICES))
        length = min_u64(length, 30001);
    ssize_t sent = syscall(SYS_splice, pipe, from, socket, to, length, flags);
    spliced_bytes += sent > 0 ? (size_t)sent : 0;
    return sent;
}

EXPORTED int getsockopt(int socket, int level, int name, void *value, socklen_t *length)
{
    if (level != IPPROTO_TCP || name != TCP_CONGESTION)
        return (int)syscall(SYS_getsockopt, socket, level, name, value, length);
    snprintf(value, *length, "%s", has_bbr ? "bbr" : "cubic");
    return 0;
}

EXPORTED int setsockopt(int socket, int level, int name, const void *value, socklen_t length)
{
    renos += level == IPPROTO_TCP && name == TCP_CONGESTION;
    return (int)syscall(SYS_setsockopt, socket, level, name, value, length);
}

EXPORTED int getpeername(int socket, __SOCKADDR_ARG address, socklen_t *length)
{
    int result = (int)syscall(SYS_getpeername, socket, address.__sockaddr__, length);
    if (!result && is_remote)
        memcpy(address.__sockaddr__, &(struct sockaddr_in){.sin_family = AF_INET},
               sizeof(struct sockaddr_in));
    return result;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* Both have begun to send without a copy. The initiator works on this thread, which takes signals.
 */
static struct neighbours open_agents(void)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    struct neighbours both =
        neighbours_open(make_threadless_tcp_agent("a"), make_agent("b", NULL, "TCP", NULL));
    fault = NONE;
    for (int round = 0; round < ROUNDS; round++)
        neighbours_move(&both, NULL);
    spliced_bytes = faults = 0;
    return both;
}

static void slots_come_back_and_are_lent_again(void **state)
{
    (void)state;
    struct neighbours both = open_agents();
    for (int round = 0; round < 4 * ROUNDS; round++)
        neighbours_move(&both, NULL);
    assert_true(spliced_bytes > NEIGHBOUR_BYTES * 2 * 3 * ROUNDS);
    neighbours_close(&both);
}

static size_t count_pipes(void)
{
    size_t count = 0;
    for (int fd = 0; fd < 256; fd++)
        count += fcntl(fd, F_GETPIPE_SZ) > 0;
    return count;
}

static size_t pipes_after_progress(const struct neighbours *both)
{
    kvf_agent_progress(both->initiator);
    return count_pipes();
}

static void idle_slots_are_given_back_and_made_again(void **state)
{
    (void)state;
    size_t pipes = count_pipes();
    struct neighbours both = open_agents();
    assert_true(count_pipes() > pipes);
    eventually(pipes_after_progress(&both) == pipes);
    for (int round = 0; round < 4 * ROUNDS; round++)
        neighbours_move(&both, NULL);
    assert_true(spliced_bytes > NEIGHBOUR_BYTES * 2 * 2 * ROUNDS);
    neighbours_close(&both);
}

static void bbr_is_replaced_within_a_host_and_elsewhere_gets_no_slots(void **state)
{
    (void)state;
    for (unsigned choice = 4; choice--;) {
        has_bbr = choice & 1;
        is_remote = choice & 2;
        renos = 0;
        struct neighbours both = open_agents();
        neighbours_move(&both, NULL);
        assert_int_equal(renos > 0, has_bbr && !is_remote);
        assert_int_equal(spliced_bytes > 0, !(has_bbr && is_remote));
        neighbours_close(&both);
    }
}

static void the_bytes_arrive_when_a_call_is_denied_or_cut_short(void **state)
{
    (void)state;
    for (enum fault kind = VMSPLICE_DENIED; kind <= SHORT_SPLICES; kind++) {
        struct neighbours both = open_agents();
        fault = kind;
        for (int round = 0; round < ROUNDS; round++)
            neighbours_move(&both, NULL);
        assert_in_range(faults, 2, kind == SHORT_SPLICES ? SIZE_MAX : 2);
        neighbours_close(&both);
    }
}

static void a_broken_connection_raises_no_signal_and_is_made_again(void **state)
{
    (void)state;
    struct neighbours both = open_agents();
    require(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
    kvf_xfer *xfer = make_xfer(both.initiator, KVF_WRITE, block_at(both.ours, NEIGHBOUR_BYTES), "b",
                               block_at(both.theirs, NEIGHBOUR_BYTES));
    fault = SOCKET_SHUT;
    expect_error(run_xfer(xfer), KVF_ERR_DISCONNECTED, "the TCP connection ended");
    fault = NONE;
    expect_ok(kvf_xfer_destroy(xfer));
    sigset_t blocked;
    require(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0);
    assert_false(sigismember(&blocked, SIGPIPE));
    neighbours_move(&both, NULL);
    neighbours_close(&both);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slots_come_back_and_are_lent_again),
        cmocka_unit_test(idle_slots_are_given_back_and_made_again),
        cmocka_unit_test(bbr_is_replaced_within_a_host_and_elsewhere_gets_no_slots),
        cmocka_unit_test(the_bytes_arrive_when_a_call_is_denied_or_cut_short),
        cmocka_unit_test(a_broken_connection_raises_no_signal_and_is_made_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
