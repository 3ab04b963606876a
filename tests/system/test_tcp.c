/* What only the TCP backend has: streams, and a port that anyone can reach. */
#include "base/codec.h"
#include "support/neighbours.h"

#include <arpa/inet.h>
#include <linux/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_DESCRIPTORS 256
#define MAGIC "KVFTCP01"
#define HELLO_BYTES 24

static struct neighbours both;
static struct sockaddr_in port; /* the target's */

static void open_agents(const char *streams)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    const struct kvf_param *params = PARAMS({"ip_version", "4"}, {"streams", streams});
    both = neighbours_open(make_agent("a", NULL, "TCP", params),
                           make_agent("b", NULL, "TCP", PARAMS({"ip_version", "4"})));
    struct kvf_xfer_info info = neighbours_move(&both, NULL);
    const char *number = strrchr(info.route_reason, ':');
    require(number);
    port = (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)strtoul(number + 1, NULL, 10)),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

/* Of this process's connections to the target, those that have carried so much each way. */
static unsigned count_streams(uint64_t bytes)
{
    unsigned count = 0;
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) {
        struct sockaddr_in peer = {0};
        struct tcp_info info = {0};
        count += getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
                 peer.sin_family == AF_INET && peer.sin_port == port.sin_port &&
                 getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
                 info.tcpi_bytes_acked >= bytes && info.tcpi_bytes_received >= bytes;
    }
    return count;
}

static void data_is_spread_over_as_many_streams_as_were_asked_for(void **state)
{
    (void)state;
    const char *wanted[] = {"1", "3", "16"};
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        unsigned long streams = strtoul(wanted[i], NULL, 10);
        open_agents(wanted[i]);
        for (int round = 0; round < 500 && count_streams(64 * KIB) < streams; round++)
            neighbours_move(&both, NULL);
        assert_int_equal(count_streams(64 * KIB), streams);
        assert_int_equal(count_streams(0), streams + 1); /* the first carries no bulk */
        neighbours_close(&both);
    }
}

/* The target's segments that had no data. */
static unsigned count_bare_acks(void)
{
    unsigned count = 0;
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) {
        struct sockaddr_in ours = {0};
        struct tcp_info info = {0};
        if (getsockname(fd, (struct sockaddr *)&ours, &(socklen_t){sizeof ours}) == 0 &&
            ours.sin_family == AF_INET && ours.sin_port == port.sin_port &&
            getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0)
            count += info.tcpi_segs_out - info.tcpi_data_segs_out;
    }
    return count;
}

static void the_answer_to_a_short_read_carries_its_ack(void **state)
{
    (void)state;
    const unsigned reads = 400;
    open_agents("1");
    kvf_xfer *xfer = make_xfer(both.initiator, KVF_READ, block_at(both.ours, 4 * KIB), "b",
                               block_at(both.theirs, 4 * KIB));
    expect_ok(kvf_xfer_set_notification(xfer, "read", 4));
    unsigned before = count_bare_acks();
    for (unsigned i = 0; i < reads; i++)
        expect_ok(run_xfer(xfer));
    assert_in_range(count_bare_acks() - before, 0, reads / 2);
    expect_ok(kvf_xfer_destroy(xfer));
    neighbours_close(&both);
}

static int visit(const void *words, size_t length)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0 && connect(fd, (struct sockaddr *)&port, sizeof port) == 0);
    require(send(fd, words, length, MSG_NOSIGNAL) == (ssize_t)length);
    return fd;
}

/* Returns how many bytes came first. */
static size_t await_hang_up(int fd)
{
    size_t total = 0;
    for (ssize_t received = 1; received > 0; total += received > 0 ? (size_t)received : 0) {
        char answer[1024];
        require(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, TEST_TIMEOUT_MS) == 1);
        received = recv(fd, answer, sizeof answer, 0);
    }
    close(fd);
    return total;
}

static void unauthenticated_clients_get_no_answer_and_block_no_peer(void **state)
{
    (void)state;
    open_agents("4");
    int silent[50];
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = visit(MAGIC, i % 2 ? strlen(MAGIC) : 0);
    static const char browser[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    static const char guess[HELLO_BYTES] = MAGIC "a guess!";
    assert_int_equal(await_hang_up(visit(browser, sizeof browser)), 0);
    assert_int_equal(await_hang_up(visit(guess, sizeof guess)), 0);
    expect_nothing_moved(&both);

    expect_ok(kvf_peer_remove(both.initiator, "b"));
    introduce(both.target, both.initiator);
    neighbours_move(&both, NULL);
    neighbours_close(&both);
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        assert_int_equal(await_hang_up(silent[i]), 0);
}

/* The token follows the backend's name, the number of ports, and the address's length. */
static void write_hello(char *hello)
{
    void *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(both.target, NULL, &blob, &length));
    const char *name = memmem(blob, length, "\3\0\0\0TCP", 7);
    require(name);
    store_u64(hello, load_u64(MAGIC));
    store_u64(hello + 8, load_u64(name + 7 + 2 * sizeof(uint32_t)));
    store_u64(hello + 16, 0);
    kvf_free(blob);
}

static void a_peer_that_talks_nonsense_loses_only_its_own_connection(void **state)
{
    (void)state;
    open_agents("4");
    capture_log();
    size_t answered = 0;
    const uint32_t lengths[] = {1, 31, 32, 200, 4 * MIB, UINT32_MAX};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        char words[256];
        fill_random(words, sizeof words, i);
        write_hello(words);
        store_u32(words + HELLO_BYTES, lengths[i]);
        answered += await_hang_up(visit(words, sizeof words)) >= HELLO_BYTES;
    }
    const char *log = captured_log();
    assert_int_equal(answered, COUNT_OF(lengths));
    expect_text(log, "a frame is too long");
    expect_text(log, "no handshake");
    expect_nothing_moved(&both);
    neighbours_move(&both, NULL);
    neighbours_close(&both);
}

static void a_closed_port_refuses_even_while_a_forked_child_lives(void **state)
{
    (void)state;
    open_agents("1");
    int leash[2];
    require(pipe(leash) == 0);
    pid_t child = fork();
    require(child >= 0);
    if (!child) {
        close(leash[1]);
        _exit((int)read(leash[0], &(char){0}, 1));
    }
    neighbours_close(&both);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0);
    int result = connect(fd, (struct sockaddr *)&port, sizeof port);
    close(fd);
    close(leash[0]);
    close(leash[1]);
    require(waitpid(child, NULL, 0) == child);
    assert_int_equal(result, -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(data_is_spread_over_as_many_streams_as_were_asked_for),
        cmocka_unit_test(the_answer_to_a_short_read_carries_its_ack),
        cmocka_unit_test(unauthenticated_clients_get_no_answer_and_block_no_peer),
        cmocka_unit_test(a_peer_that_talks_nonsense_loses_only_its_own_connection),
        cmocka_unit_test(a_closed_port_refuses_even_while_a_forked_child_lives),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
