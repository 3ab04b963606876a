/* Frames that TCP sends from, and receives into, registered memory. The calls here stand before
 * libc's, to stop a frame halfway. Neither agent has a thread. */
#include "conn/frame.h"
#include "support/neighbours.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define FRAME_BYTES (48 * KIB) /* a request of this size is one frame */
#define HALF_BYTES 10001
#define LATER 3 /* what memory holds once the library must leave it alone */

static struct neighbours both;
static struct {
    size_t allowance; /* of bytes that may still move in place */
    size_t moved;
} sending, receiving;
static uint64_t cuts; /* nonzero: a seed, by which calls move only some of their bytes */
static bool spoils_table;
static bool seems_idle; /* every stream does, until one is shut down */

static bool is_in(const unsigned char *pool, const void *address)
{
    return (uintptr_t)address - (uintptr_t)pool < NEIGHBOUR_BYTES;
}

static ssize_t move_some(long call, int fd, const struct msghdr *message, int flags,
                         size_t *allowance, size_t *moved)
{
    struct iovec parts[KVF_MAX_FRAME_PARTS + 1];
    struct msghdr cut = {.msg_iov = parts};
    require(message->msg_iovlen <= COUNT_OF(parts));
    const void *payload = message->msg_iov[call == SYS_sendmsg].iov_base;
    require(is_in(both.ours, payload) || is_in(both.theirs, payload));
    size_t room = cuts ? random_below(&cuts, 2 << random_below(&cuts, 18)) : *allowance;
    for (; room && cut.msg_iovlen < message->msg_iovlen; room -= parts[cut.msg_iovlen++].iov_len) {
        parts[cut.msg_iovlen] = message->msg_iov[cut.msg_iovlen];
        parts[cut.msg_iovlen].iov_len = min_u64(parts[cut.msg_iovlen].iov_len, room);
    }
    errno = EAGAIN;
    ssize_t result = cut.msg_iovlen ? syscall(call, fd, &cut, flags) : -1;
    *allowance -= result > 0 ? (size_t)result : 0;
    *moved += result > 0 ? (size_t)result : 0;
    return result;
}

/* Sends the last block of a long WRITE far past its region. */
static void spoil_table(char *frame)
{
    struct header header = header_load(frame);
    require(header.kind == MESSAGE_WRITE);
    store_u64(frame + HEADER_BYTES + (header.count - 1) * ENTRY_BYTES, NEIGHBOUR_BYTES - 1);
    spoils_table = false;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
EXPORTED ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    return move_some(SYS_sendmsg, fd, message, flags, &sending.allowance, &sending.moved);
}

EXPORTED ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    if (!message->msg_iovlen || message->msg_name || message->msg_control)
        return syscall(SYS_recvmsg, fd, message, flags);
    return move_some(SYS_recvmsg, fd, message, flags, &receiving.allowance, &receiving.moved);
}

EXPORTED ssize_t send(int fd, const void *data, size_t length, int flags)
{
    errno = EAGAIN;
    return sending.allowance ? syscall(SYS_sendto, fd, data, length, flags, NULL, 0) : -1;
}

EXPORTED ssize_t recv(int fd, void *to, size_t room, int flags)
{
    if (cuts)
        room = min_u64(room, 1 + random_below(&cuts, 2 << random_below(&cuts, 18)));
    ssize_t received = syscall(SYS_recvfrom, fd, to, room, flags, NULL, NULL);
    if (spoils_table && received > (ssize_t)KIB)
        spoil_table((char *)to + sizeof(uint32_t));
    return received;
}

EXPORTED int getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
    int result = (int)syscall(SYS_getsockopt, fd, level, name, value, length);
    struct tcp_info *info = value;
    if (seems_idle && level == IPPROTO_TCP && name == TCP_INFO)
        info->tcpi_last_data_sent = info->tcpi_last_data_recv = UINT32_MAX;
    return result;
}

EXPORTED int shutdown(int fd, int how)
{
    seems_idle = false;
    return (int)syscall(SYS_shutdown, fd, how);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void let_all_move(void)
{
    sending.allowance = receiving.allowance = SIZE_MAX;
}

static bool step(void)
{
    kvf_agent_progress(both.initiator);
    kvf_agent_progress(both.target);
    return true;
}

static kvf_status finish(kvf_xfer *xfer)
{
    for (int round = 0; round < 10000 && kvf_xfer_test(xfer) == KVF_IN_PROGRESS; round++)
        step();
    eventually(step() && kvf_xfer_test(xfer) != KVF_IN_PROGRESS);
    return kvf_xfer_test(xfer);
}

static kvf_xfer *start(kvf_op op, size_t bytes, size_t block)
{
    kvf_xfer *xfer = make_split_xfer(both.initiator, op, block_at(both.ours, bytes), "b",
                                     block_at(both.theirs, bytes), block);
    post_xfer(xfer);
    return xfer;
}

/* The stream is still in step: long frames of other memory pass in both directions. */
static void expect_usable_connection(void)
{
    unsigned char *ours = both.ours + NEIGHBOUR_BYTES / 2;
    unsigned char *theirs = both.theirs + NEIGHBOUR_BYTES / 2;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        fill_random(op == KVF_READ ? theirs : ours, NEIGHBOUR_BYTES / 2, op);
        kvf_xfer *xfer = make_xfer(both.initiator, op, block_at(ours, NEIGHBOUR_BYTES / 2), "b",
                                   block_at(theirs, NEIGHBOUR_BYTES / 2));
        post_xfer(xfer);
        expect_ok(finish(xfer));
        expect_ok(kvf_xfer_destroy(xfer));
        assert_true(memcmp(ours, theirs, NEIGHBOUR_BYTES / 2) == 0);
    }
}

static void register_halves(kvf_agent *agent, unsigned char *pool)
{
    const struct kvf_desc whole = block_at(pool, NEIGHBOUR_BYTES);
    expect_ok(kvf_memory_deregister(agent, KVF_MEM_DRAM, &whole, 1));
    register_block(agent, pool, NEIGHBOUR_BYTES / 2);
    register_block(agent, pool + NEIGHBOUR_BYTES / 2, NEIGHBOUR_BYTES / 2);
}

static void deregister_first_half(kvf_agent *agent, const unsigned char *pool)
{
    const struct kvf_desc half = block_at(pool, NEIGHBOUR_BYTES / 2);
    expect_ok(kvf_memory_deregister(agent, KVF_MEM_DRAM, &half, 1));
}

static int open_agents(void **state)
{
    (void)state;
    setenv("KVFERRY_SAME_HOST", "0", 1);
    const struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS};
    let_all_move();
    cuts = 0;
    both = neighbours_open(make_agent("a", &opts, "TCP", PARAMS({"streams", "1"})),
                           make_threadless_tcp_agent("b"));
    register_halves(both.initiator, both.ours);
    register_halves(both.target, both.theirs);
    introduce(both.target, both.initiator);
    expect_usable_connection();
    sending.moved = receiving.moved = 0;
    return 0;
}

static int close_agents(void **state)
{
    (void)state;
    neighbours_close(&both);
    return 0;
}

/* Returns with a part of the one frame at its destination. */
static kvf_xfer *start_and_stop_halfway(kvf_op op)
{
    receiving.allowance = HALF_BYTES;
    kvf_xfer *xfer = start(op, FRAME_BYTES, 4 * KIB);
    eventually(step() && !receiving.allowance);
    size_t landed = op == KVF_READ ? count_bytes(both.ours, FRAME_BYTES, THEIRS)
                                   : count_bytes(both.theirs, FRAME_BYTES, OURS);
    assert_in_range(landed, HALF_BYTES, FRAME_BYTES - 1);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    return xfer;
}

static void expect_no_more_to_land(unsigned char *destination)
{
    memset(destination, LATER, FRAME_BYTES);
    let_all_move();
    expect_usable_connection();
    assert_int_equal(count_bytes(destination, FRAME_BYTES, LATER), FRAME_BYTES);
}

/* Blocks with gaps between them, in opposite orders. Some cross from one region to the next. */
static void move_scattered(kvf_op op, size_t block)
{
    struct kvf_desc local[NEIGHBOUR_BYTES / KIB];
    struct kvf_desc remote[COUNT_OF(local)];
    unsigned char *source = op == KVF_READ ? both.theirs : both.ours;
    unsigned char *destination = op == KVF_READ ? both.ours : both.theirs;
    unsigned char *expected = calloc(1, NEIGHBOUR_BYTES);
    require(expected);
    memset(destination, 0, NEIGHBOUR_BYTES);
    fill_random(source, NEIGHBOUR_BYTES, block);
    size_t count = NEIGHBOUR_BYTES / (block + 7);
    for (size_t i = 0; i < count; i++) {
        size_t here = i * (block + 7);
        size_t there = NEIGHBOUR_BYTES - here - block;
        local[i] = block_at(both.ours + here, block);
        remote[i] = block_at(both.theirs + there, block);
        memcpy(expected + (op == KVF_READ ? here : there), source + (op == KVF_READ ? there : here),
               block);
    }
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(both.initiator, op, KVF_MEM_DRAM, local, "b", KVF_MEM_DRAM, remote,
                              count, NULL, &xfer));
    post_xfer(xfer);
    expect_ok(finish(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    assert_true(memcmp(destination, expected, NEIGHBOUR_BYTES) == 0);
    free(expected);
}

static void long_blocks_move_in_place_and_short_ones_do_not(void **state)
{
    (void)state;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        sending.moved = receiving.moved = 0;
        move_scattered(op, 1100);
        assert_int_equal(sending.moved + receiving.moved, 0);
        move_scattered(op, 200001);
        assert_true(sending.moved > NEIGHBOUR_BYTES / 4);
        assert_true(receiving.moved > NEIGHBOUR_BYTES / 2);
    }
}

static void the_bytes_arrive_wherever_the_calls_are_cut(void **state)
{
    (void)state;
    const size_t blocks[] = {1100, 3100, 4096, 18433, 32768, 70001, 300007, 1000003};
    for (size_t i = 0; i < 4 * COUNT_OF(blocks); i++) {
        cuts = i + 1;
        move_scattered(KVF_READ, blocks[i % COUNT_OF(blocks)]);
        move_scattered(KVF_WRITE, blocks[i % COUNT_OF(blocks)]);
    }
}

static void a_cancelled_read_drops_the_rest_of_its_frame(void **state)
{
    (void)state;
    expect_ok(kvf_xfer_destroy(start_and_stop_halfway(KVF_READ)));
    expect_no_more_to_land(both.ours);
}

static void a_fence_stops_the_rest_of_a_write(void **state)
{
    (void)state;
    kvf_xfer *xfer = start_and_stop_halfway(KVF_WRITE);
    expect_ok(kvf_xfer_cancel(xfer));
    eventually(step() && describe_xfer(xfer).fenced);
    expect_no_more_to_land(both.theirs);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void deregistering_stops_the_rest_of_a_frame(void **state)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        open_agents(state);
        unsigned char *destination = op == KVF_READ ? both.ours : both.theirs;
        kvf_xfer *xfer = start_and_stop_halfway(op);
        deregister_first_half(op == KVF_READ ? both.initiator : both.target, destination);
        expect_no_more_to_land(destination);
        expect_error(finish(xfer), KVF_ERR_NOT_FOUND, "has been deregistered");
        expect_ok(kvf_xfer_destroy(xfer));
        close_agents(state);
    }
}

static void a_removed_peer_that_lives_sends_its_frame_again(void **state)
{
    (void)state;
    introduce(both.initiator, both.target);
    kvf_xfer *xfer = start_and_stop_halfway(KVF_WRITE);
    expect_ok(kvf_peer_remove(both.target, "a"));
    memset(both.theirs, LATER, FRAME_BYTES);
    let_all_move();
    for (int round = 0; round < 100; round++)
        kvf_agent_progress(both.target);
    assert_int_equal(count_bytes(both.theirs, FRAME_BYTES, LATER), FRAME_BYTES);
    expect_ok(finish(xfer));
    assert_int_equal(count_bytes(both.theirs, FRAME_BYTES, OURS), FRAME_BYTES);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_peer_that_ends_in_the_middle_of_a_frame_fails_the_request(void **state)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        open_agents(state);
        kvf_xfer *xfer = start_and_stop_halfway(op);
        kvf_agent_destroy(both.target);
        both.target = NULL;
        expect_error(finish(xfer), KVF_ERR_DISCONNECTED, "peer 'b'");
        memset(both.ours, LATER, FRAME_BYTES);
        let_all_move();
        step();
        assert_int_equal(count_bytes(both.ours, FRAME_BYTES, LATER), FRAME_BYTES);
        expect_ok(kvf_xfer_destroy(xfer));
        close_agents(state);
    }
}

static void a_full_socket_never_sends_what_deregistered_memory_holds_later(void **state)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        open_agents(state);
        unsigned char *source = op == KVF_READ ? both.theirs : both.ours;
        sending.allowance = HALF_BYTES;
        kvf_xfer *xfer = start(op, FRAME_BYTES, FRAME_BYTES);
        eventually(step() && !sending.allowance);
        deregister_first_half(op == KVF_READ ? both.target : both.initiator, source);
        memset(source, LATER, FRAME_BYTES);
        let_all_move();
        expect_ok(finish(xfer));
        assert_int_equal(op == KVF_READ ? count_bytes(both.ours, FRAME_BYTES, THEIRS)
                                        : count_bytes(both.theirs, FRAME_BYTES, OURS),
                         FRAME_BYTES);
        expect_ok(kvf_xfer_destroy(xfer));
        close_agents(state);
    }
}

static void a_write_that_is_cancelled_half_sent_lets_go_of_its_source(void **state)
{
    (void)state;
    sending.allowance = HALF_BYTES;
    kvf_xfer *xfer = start(KVF_WRITE, FRAME_BYTES, FRAME_BYTES);
    eventually(step() && !sending.allowance);
    expect_ok(kvf_xfer_destroy(xfer));
    memset(both.ours, LATER, FRAME_BYTES);
    let_all_move();
    expect_usable_connection();
    assert_int_equal(count_bytes(both.theirs, FRAME_BYTES, LATER), 0);
}

static void a_half_sent_frame_is_finished_when_the_target_closes_its_stream_as_idle(void **state)
{
    (void)state;
    memset(both.theirs, THEIRS, FRAME_BYTES);
    sending.allowance = HALF_BYTES;
    kvf_xfer *xfer = start(KVF_WRITE, FRAME_BYTES, FRAME_BYTES);
    eventually(step() && !sending.allowance);
    seems_idle = true;
    eventually(step() && !seems_idle);
    for (int round = 0; round < 100; round++)
        step();
    let_all_move();
    expect_ok(finish(xfer));
    assert_int_equal(count_bytes(both.theirs, FRAME_BYTES, OURS), FRAME_BYTES);
    expect_ok(kvf_xfer_destroy(xfer));
    expect_usable_connection();
}

static void nothing_of_a_write_lands_if_its_last_block_is_out_of_range(void **state)
{
    (void)state;
    spoils_table = true;
    kvf_xfer *xfer = start(KVF_WRITE, FRAME_BYTES, 4 * KIB);
    expect_error(finish(xfer), KVF_ERR_INVALID, "is out of range");
    expect_ok(kvf_xfer_destroy(xfer));
    expect_usable_connection();
    assert_int_equal(count_bytes(both.theirs, FRAME_BYTES, THEIRS), FRAME_BYTES);
}

#define WITH_AGENTS(test) cmocka_unit_test_setup_teardown(test, open_agents, close_agents)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_AGENTS(long_blocks_move_in_place_and_short_ones_do_not),
        WITH_AGENTS(the_bytes_arrive_wherever_the_calls_are_cut),
        WITH_AGENTS(a_cancelled_read_drops_the_rest_of_its_frame),
        WITH_AGENTS(a_fence_stops_the_rest_of_a_write),
        cmocka_unit_test(deregistering_stops_the_rest_of_a_frame),
        WITH_AGENTS(a_removed_peer_that_lives_sends_its_frame_again),
        cmocka_unit_test(a_peer_that_ends_in_the_middle_of_a_frame_fails_the_request),
        cmocka_unit_test(a_full_socket_never_sends_what_deregistered_memory_holds_later),
        WITH_AGENTS(a_write_that_is_cancelled_half_sent_lets_go_of_its_source),
        WITH_AGENTS(a_half_sent_frame_is_finished_when_the_target_closes_its_stream_as_idle),
        WITH_AGENTS(nothing_of_a_write_lands_if_its_last_block_is_out_of_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
