/* What only Soft-RoCE's own counters can show. It runs inside the guest of tests/support/guest. */
#include "support/locking.h"
#include "support/neighbours.h"
#include "support/pair.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNTERS "/sys/class/infiniband/rxe0/ports/1/hw_counters/"
#define MTU 4096

static uint64_t counter(const char *name)
{
    char text[128];
    snprintf(text, sizeof text, COUNTERS "%s", name);
    sleep_ms(50); /* the kernel caches them for a moment */
    return read_number(text);
}

struct traffic {
    struct kvf_xfer_info info;
    uint64_t packets;  /* of every kind, in both directions */
    uint64_t messages; /* sends that were received; puts and gets are none */
};

static struct traffic measure(struct pair *pair, kvf_op op, size_t block)
{
    expect_ok(pair_move(pair, op, 0, block, block));
    pair_fill_random(pair, source_of(op), POOL_BYTES, block + op);
    kvf_xfer *xfer = pair_xfer(pair, op, 0, POOL_BYTES, block);
    uint64_t packets = counter("rcvd_pkts");
    uint64_t messages = counter("rdma_recvs");
    expect_ok(run_xfer(xfer));
    struct traffic traffic = {describe_xfer(xfer), counter("rcvd_pkts") - packets,
                              counter("rdma_recvs") - messages};
    expect_same_start(pair, POOL_BYTES);
    expect_route(pair, xfer, block);
    expect_ok(kvf_xfer_destroy(xfer));
    print_message("%s of %zu blocks of %zu B: %zu operations, %zu packets, %zu sends\n",
                  op == KVF_READ ? "READ" : "WRITE", POOL_BYTES / block, block,
                  (size_t)traffic.info.operations, (size_t)traffic.packets,
                  (size_t)traffic.messages);
    return traffic;
}

static void large_blocks_cross_the_device_by_put_and_get(void **state)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        struct traffic traffic = measure(*state, op, LARGE);
        assert_int_equal(traffic.info.direct_bytes, POOL_BYTES);
        assert_int_equal(traffic.info.operations, POOL_BYTES / LARGE);
        assert_in_range(traffic.packets, POOL_BYTES / MTU, 2 * POOL_BYTES / MTU);
        assert_in_range(traffic.messages, 0, 16);
    }
}

static void small_blocks_cross_it_in_far_fewer_operations_than_blocks(void **state)
{
    const size_t blocks = POOL_BYTES / SMALL;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        struct traffic traffic = measure(*state, op, SMALL);
        assert_int_equal(traffic.info.direct_bytes, 0);
        assert_in_range(traffic.info.operations, 1, blocks / 100);
        assert_in_range(traffic.packets, POOL_BYTES / MTU, blocks / 2);
        assert_in_range(traffic.messages, traffic.info.operations, blocks / 8);
    }
}

static void large_blocks_need_nothing_from_the_targets_process(void **state)
{
    struct pair *pair = *state;
    expect_ok(pair_move(pair, KVF_WRITE, 0, LARGE, LARGE));
    target_freeze(&pair->target);
    expect_ok(pair_move(pair, KVF_WRITE, 0, MIB, LARGE));
    expect_ok(pair_move(pair, KVF_READ, MIB, MIB, LARGE));
    assert_int_equal(pair_count(pair, THERE, 0, POOL_BYTES, OURS), MIB);
    assert_int_equal(pair_count(pair, HERE, 0, POOL_BYTES, THEIRS), MIB);
}

static void a_death_under_puts_and_gets_is_an_error(void **state)
{
    struct pair *pair = *state;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        kvf_xfer *xfer = pair_xfer(pair, op, 0, POOL_BYTES, LARGE);
        expect_ok(run_xfer(xfer));
        target_kill(&pair->target);
        expect_error(run_xfer(xfer), KVF_ERR_DISCONNECTED, "peer 'target'");
        expect_ok(kvf_xfer_destroy(xfer));
        target_stop(&pair->target);
        pair->target = pair_add_target(pair, "target");
    }
}

/* How many of a kind, such as " qp ", the kernel has on the NIC. */
static long resource_count(const char *summary, const char *kind)
{
    const char *at = strstr(summary, kind);
    require(at);
    return strtol(at + strlen(kind), NULL, 10);
}

static void summarise_resources(char summary[256])
{
    FILE *output =
        popen("rdma resource show rxe0", "r"); /* NOLINT(*-env33-c,*-command-processor) */
    require(output && fgets(summary, 256, output) && !pclose(output));
}

/* From the library that UCX has loaded, which may be newer than the system's. */
#define FIND_VERB(name)                                                                            \
    __typeof__(ibv_##name) *(name);                                                                \
    *(void **)&(name) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), "ibv_" #name)

static struct ibv_context *open_nic(void)
{
    FIND_VERB(get_device_list);
    FIND_VERB(open_device);
    struct ibv_context *context = open_device(*get_device_list(NULL));
    require(context);
    return context;
}

static kvf_agent *agent_on_nic(const char *name, bool sprays)
{
    unsetenv("KVFERRY_SPRAY_DEVICES"); /* setup_agent() names those of another guest */
    return sprays ? make_agent(name, NULL, "SPRAY", PARAMS({"wire", "rc"}, {"paths", "2"}))
                  : setup_agent(pair_setup, name, TEST_TIMEOUT_MS);
}

/* The child answers each byte with whether the program's own contexts and queue still work. */
static void use_the_nic_and_fork(int control)
{
    /* The program's first context gets the number that this one's had. */
    kvf_agent_destroy(agent_on_nic("gone", false));
    FIND_VERB(create_cq);
    FIND_VERB(alloc_pd);
    struct ibv_context *early = open_nic();
    struct ibv_cq *queue = create_cq(early, 1, NULL, NULL, 0);
    require(queue);
    for (int sprays = 0; sprays < 2; sprays++) {
        struct neighbours both =
            neighbours_open(agent_on_nic("a", sprays), agent_on_nic("b", sprays));
        expect_ok(run_xfer(make_xfer(both.initiator, KVF_WRITE, block_at(both.ours, LARGE), "b",
                                     block_at(both.theirs, LARGE))));
    }
    struct ibv_context *later = open_nic();
    if (fork())
        for (;;)
            pause();
    for (char byte; read(control, &byte, 1) == 1;) {
        bool works =
            alloc_pd(early) && alloc_pd(later) && ibv_poll_cq(queue, 1, &(struct ibv_wc){0}) == 0;
        require(write(control, &works, 1) == 1);
    }
    _exit(0);
}

static void expect_child_to_work(int control)
{
    bool works = false;
    require(write(control, "", 1) == 1 && read(control, &works, 1) == 1);
    assert_true(works);
}

static void a_child_keeps_the_programs_contexts_but_none_of_our_queue_pairs_or_keys(void **state)
{
    (void)state;
    char before[256];
    char after[256];
    int control[2];
    summarise_resources(before);
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, control) == 0);
    pid_t parent = fork();
    require(parent >= 0);
    close(control[parent ? 1 : 0]);
    if (!parent) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        use_the_nic_and_fork(control[1]);
    }
    expect_child_to_work(control[0]);
    require(kill(parent, SIGKILL) == 0 && waitpid(parent, NULL, 0) == parent);
    summarise_resources(after);
    expect_child_to_work(control[0]);
    close(control[0]);
    assert_int_equal(resource_count(after, " qp "), resource_count(before, " qp "));
    assert_int_equal(resource_count(after, " mr "), resource_count(before, " mr "));
}

static void a_low_limit_on_locked_memory_is_named(void **state)
{
    (void)state;
    static char memory[8 * MIB];
    const struct kvf_desc region = block_at(memory, sizeof memory);
    kvf_agent *agent = setup_agent(pair_setup, "early", TEST_TIMEOUT_MS);
    limit_locked_memory(8 * MIB); /* many distributions' default */
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, &region, 1, NULL), KVF_ERR_BACKEND,
                 "ulimit -l");
    kvf_agent_destroy(agent);

    const struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
    expect_ok(kvf_agent_create("late", &opts, &agent));
    expect_error(kvf_agent_add_backend(agent, "UCX", NULL, 0), KVF_ERR_BACKEND, "ulimit -l");
    limit_locked_memory(64 * MIB);
    expect_ok(kvf_agent_add_backend(agent, "UCX", NULL, 0));
    register_block(agent, memory, sizeof memory);
    kvf_agent_destroy(agent);
    limit_locked_memory(RLIM_INFINITY);
}

static size_t tcp_listeners(void)
{
    size_t count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        int listens = 0;
        int family = AF_UNIX;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
        count += listens && family != AF_UNIX;
    }
    return count;
}

static kvf_agent *agent_with_transports(const char *name, const char *transports)
{
    return make_agent(
        name, NULL, "UCX",
        PARAMS({"own_tcp", "yes"}, {"device_list", "rxe0,lo"}, {"engine_config", transports}));
}

static void a_nic_needs_no_port_of_ucxs_and_our_tcp_reaches_the_rest(void **state)
{
    (void)state;
    unsetenv("UCX_TLS"); /* for good, so these tests come last */
    setenv("KVFERRY_SAME_HOST", "0", 1);
    kvf_agent *plain = make_agent("plain", NULL, "TCP", NULL);
    size_t ports_of_tcp = tcp_listeners();
    kvf_agent_destroy(plain);

    static const char *const cases[][3] = {{"", "", "UCX over rc_verbs"},
                                           {"", "TLS=tcp", "in place of UCX"},
                                           {"TLS=tcp", "", "in place of UCX"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct neighbours both = neighbours_open(agent_with_transports("a", cases[i][0]),
                                                 agent_with_transports("b", cases[i][1]));
        assert_int_equal(tcp_listeners(), 2 * ports_of_tcp);
        expect_text(neighbours_move(&both, NULL).route_reason, cases[i][2]);
        neighbours_close(&both);
    }
}

static void a_default_agent_starts_on_a_nic_without_an_ip_address(void **state)
{
    (void)state;
    unsetenv("KVFERRY_SPRAY_INTERFACES");
    unsetenv("KVFERRY_TCP_INTERFACES");
    setenv("KVFERRY_TCP_IP_VERSION", "6", 1); /* the NIC's interface has only IPv4 */
    kvf_agent *agent = NULL;
    expect_ok(kvf_agent_create("alone", NULL, &agent));
    unsetenv("KVFERRY_TCP_IP_VERSION");
    assert_int_equal(tcp_listeners(), 0);
    assert_null(kvf_agent_backend(agent, 1));
    kvf_agent_destroy(agent);
}

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    pair_setup = setup_named("rdma");
    const struct CMUnitTest tests[] = {
        /* This one forks, so it comes while there is one thread. */
        cmocka_unit_test(a_child_keeps_the_programs_contexts_but_none_of_our_queue_pairs_or_keys),
        PAIR_TEST(large_blocks_cross_the_device_by_put_and_get),
        PAIR_TEST(small_blocks_cross_it_in_far_fewer_operations_than_blocks),
        PAIR_TEST(large_blocks_need_nothing_from_the_targets_process),
        PAIR_TEST(a_death_under_puts_and_gets_is_an_error),
        cmocka_unit_test(a_low_limit_on_locked_memory_is_named),
        cmocka_unit_test(a_nic_needs_no_port_of_ucxs_and_our_tcp_reaches_the_rest),
        cmocka_unit_test(a_default_agent_starts_on_a_nic_without_an_ip_address),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
