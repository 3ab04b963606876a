/* GPU memory on a connection with RMA, played by the scripted transport:
 * test_gpu_rma PLUGIN_FILE [PATTERN] */
#include "application.h"
#include "control.h"
#include "scripted/stage.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define POOL_BYTES (8 * LARGE)

enum kind {
    HOST,
    CUDA,
    FOREIGN
};

struct pool {
    enum kind kind;
    uint64_t address;
};

static cuda_context contexts[2];
static cuda_context current_at_registration;
static uint64_t unreachable;
static bool foreign_is_reached;

/* Another maker's GPU: addresses that fault, and the bytes that its NIC finds behind them. */
static unsigned char *foreign_space;
static unsigned char foreign_bytes[2 * POOL_BYTES];

static struct pool pools[2];
static unsigned char host_bytes[2][POOL_BYTES];

static bool is_foreign(uint64_t address)
{
    return address - (uintptr_t)foreign_space < sizeof foreign_bytes;
}

static uint64_t behind(uint64_t address)
{
    return is_foreign(address) ? (uintptr_t)foreign_bytes + (address - (uintptr_t)foreign_space)
                               : address;
}

static void nic_copy(void *to, const void *from, size_t length)
{
    cuda_context left;
    require(!app.context_push(contexts[0]));
    require(!app.copy_now(behind((uintptr_t)to), behind((uintptr_t)from), length));
    require(!app.context_synchronize() && !app.context_pop(&left));
}

static bool gives_key(const struct kvf_memory *memory)
{
    require(!app.context_current(&current_at_registration));
    return is_foreign(memory->desc.address) ? foreign_is_reached
                                            : memory->desc.address != unreachable;
}

static kvf_mem_type type_of(struct pool pool)
{
    return pool.kind == HOST ? KVF_MEM_DRAM : KVF_MEM_VRAM;
}

static void allocate(size_t side, enum kind kind)
{
    cuda_address address =
        kind == HOST ? (uintptr_t)host_bytes[side] : (uintptr_t)foreign_space + side * POOL_BYTES;
    cuda_context left;
    if (kind == CUDA)
        require(!app.context_push(contexts[side]) && !app.alloc(&address, POOL_BYTES) &&
                !app.context_pop(&left));
    pools[side] = (struct pool){kind, address};
}

static kvf_status register_pool(size_t side)
{
    struct kvf_desc whole = {pools[side].address, POOL_BYTES, 0};
    return kvf_memory_register(side ? stage.target : stage.initiator, type_of(pools[side]), &whole,
                               1, NULL);
}

static void connect_pools(void)
{
    expect_ok(register_pool(0));
    expect_ok(register_pool(1));
    introduce(stage.target, stage.initiator);
}

static void use_pools(enum kind local, enum kind remote)
{
    allocate(0, local);
    allocate(1, remote);
    connect_pools();
}

static int open_agents(void **state)
{
    (void)state;
    static struct kvf_backend_ops with_gpus;
    with_gpus = script_backend;
    with_gpus.mem_types |= 1U << KVF_MEM_VRAM;
    offered_backend = &with_gpus;
    script = (struct script){.traits = {.size = sizeof script.traits,
                                        .payload_bytes = KVF_MIN_PAYLOAD,
                                        .direct_threshold = LARGE,
                                        .description = "by script"},
                             .gives_key = gives_key,
                             .copy = nic_copy};
    unreachable = 0;
    foreign_is_reached = true;
    stage = neighbours_open(stage_agent("initiator", "SCRIPT"), stage_agent("target", "SCRIPT"));
    return 0;
}

static int open_agents_on_one_host(void **state)
{
    setenv("KVFERRY_SAME_HOST", "1", 1);
    return open_agents(state);
}

static int close_agents(void **state)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    fake_cuda_set("needs_flush", 0);
    return stage_close(state);
}

/* The whole pool, in blocks. */
static kvf_xfer *post(kvf_op op, size_t block, const char *message)
{
    struct kvf_desc descs[2][POOL_BYTES / SMALL];
    size_t count = POOL_BYTES / block;
    for (size_t side = 0; side < 2; side++) {
        for (size_t i = 0; i < count; i++)
            descs[side][i] = (struct kvf_desc){pools[side].address + i * block, block, 0};
    }
    kvf_xfer *xfer = NULL;
    struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
    expect_ok(kvf_xfer_create(stage.initiator, op, type_of(pools[0]), descs[0], "target",
                              type_of(pools[1]), descs[1], count, &opts, &xfer));
    if (message)
        expect_ok(kvf_xfer_set_notification(xfer, message, strlen(message)));
    kvf_xfer_post(xfer); /* kvf_xfer_test() tells the same */
    return xfer;
}

static void await(kvf_xfer *xfer)
{
    for (int waited = 0; kvf_xfer_test(xfer) == KVF_IN_PROGRESS; waited++) {
        require(waited < TEST_TIMEOUT_MS);
        stage_settle();
        sleep_ms(1);
    }
}

static struct kvf_xfer_info move(kvf_op op, size_t block)
{
    static uint64_t seed;
    unsigned char sent[POOL_BYTES];
    unsigned char arrived[POOL_BYTES] = {0};
    fill_random(sent, sizeof sent, ++seed);
    nic_copy((void *)(uintptr_t)pools[op == KVF_READ].address, sent, sizeof sent);
    kvf_xfer *xfer = post(op, block, NULL);
    await(xfer);
    struct kvf_xfer_info info = describe_xfer(xfer);
    expect_ok(stage_finish(xfer));
    nic_copy(arrived, (void *)(uintptr_t)pools[op != KVF_READ].address, sizeof arrived);
    assert_true(memcmp(sent, arrived, sizeof sent) == 0);
    return info;
}

static void expect_direct(size_t block)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        struct kvf_xfer_info info = move(op, block);
        assert_int_equal(info.route, KVF_ROUTE_DIRECT);
        assert_int_equal(info.direct_bytes, POOL_BYTES);
    }
}

static void expect_staged(size_t block, const char *reason)
{
    size_t posts = script.posts;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        struct kvf_xfer_info info = move(op, block);
        assert_int_equal(info.route, KVF_ROUTE_RELAY);
        expect_text(info.route_reason, reason);
    }
    assert_int_equal(script.posts, posts);
}

static void reopen_agents(void)
{
    close_agents(NULL);
    open_agents(NULL);
}

static void keyed_memory_goes_direct_from_the_threshold_and_is_staged_below_it(void **state)
{
    (void)state;
    static const enum kind pairs[][2] = {{CUDA, CUDA}, {CUDA, HOST}, {HOST, CUDA}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        reopen_agents();
        use_pools(pairs[i][0], pairs[i][1]);
        expect_direct(LARGE);
        expect_staged(SMALL, "by script");
    }
}

static void memory_without_a_key_on_either_side_is_staged_with_a_reason(void **state)
{
    (void)state;
    for (size_t side = 0; side < 2; side++) {
        reopen_agents();
        allocate(0, CUDA);
        allocate(1, CUDA);
        unreachable = pools[side].address;
        connect_pools();
        expect_staged(LARGE, "staged: the hardware cannot reach this memory");
    }
}

static void rma_between_gpus_takes_no_host_memory(void **state)
{
    (void)state;
    for (unsigned pair = 0; pair < 4; pair++) {
        reopen_agents();
        script.traits.direct_gpu_only = true;
        use_pools(pair & 1U ? CUDA : HOST, pair & 2U ? CUDA : HOST);
        if (pair == 3)
            expect_direct(LARGE);
        else
            expect_staged(LARGE, "by script");
    }
}

static void the_owning_context_is_current_during_registration_alone(void **state)
{
    (void)state;
    for (size_t side = 0; side < 2; side++) {
        allocate(side, CUDA);
        expect_ok(register_pool(side));
        assert_ptr_equal(current_at_registration, contexts[side]);
        cuda_context after;
        require(!app.context_current(&after));
        assert_null(after);
    }
}

static void foreign_memory_is_admitted_only_with_a_key(void **state)
{
    (void)state;
    size_t registrations = script.registrations;
    allocate(0, FOREIGN);
    foreign_is_reached = false;
    expect_error(register_pool(0), KVF_ERR_BACKEND, "it is not GPU memory");
    assert_int_equal(script.registrations, registrations);
    foreign_is_reached = true;
    expect_ok(register_pool(0));
}

static void foreign_memory_goes_direct_at_every_size(void **state)
{
    (void)state;
    static const enum kind pairs[][2] = {{FOREIGN, FOREIGN}, {FOREIGN, HOST}, {HOST, FOREIGN}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        reopen_agents();
        use_pools(pairs[i][0], pairs[i][1]);
        expect_direct(SMALL);
        expect_direct(LARGE);
    }
}

static void foreign_memory_takes_the_network_on_one_host(void **state)
{
    (void)state;
    use_pools(FOREIGN, FOREIGN);
    expect_direct(SMALL);

    pools[0] = (struct pool){HOST, (uintptr_t)stage.ours};
    pools[1] = (struct pool){HOST, (uintptr_t)stage.theirs};
    assert_int_equal(move(KVF_WRITE, LARGE).route, KVF_ROUTE_SHARED_MEMORY);
}

/* No peer may map a read-only region. */
static void use_gpu_pools_read_only_from(size_t offset)
{
    allocate(0, CUDA);
    allocate(1, CUDA);
    expect_ok(register_pool(0));
    struct kvf_desc parts[] = {{pools[1].address, offset, 0},
                               {pools[1].address + offset, POOL_BYTES - offset, 0}};
    struct kvf_register_opts read_only = {.size = sizeof read_only,
                                          .flags = KVF_REGISTER_READ_ONLY};
    expect_ok(kvf_memory_register(stage.target, KVF_MEM_VRAM, parts, offset != 0, NULL));
    expect_ok(kvf_memory_register(stage.target, KVF_MEM_VRAM, parts + 1, 1, &read_only));
    introduce(stage.target, stage.initiator);
}

static void refused_ipc_becomes_rdma_even_in_the_middle_of_a_block(void **state)
{
    for (size_t mapped = 0; mapped <= 3 * LARGE; mapped += 3 * LARGE / 2) {
        close_agents(state);
        open_agents_on_one_host(state);
        use_gpu_pools_read_only_from(mapped);
        struct kvf_xfer_info info = move(KVF_READ, LARGE);
        assert_int_equal(info.route, KVF_ROUTE_DIRECT);
        assert_int_equal(info.direct_bytes, POOL_BYTES);
        /* One copy through the mapping, and a get for each block that it did not finish. */
        assert_int_equal(info.operations, (mapped != 0) + POOL_BYTES / LARGE - mapped / LARGE);
        expect_text(info.route_reason, "by script; no CUDA IPC: the region is read-only");
    }
}

static void on_one_host_rdma_takes_the_large_blocks_of_gpu_memory_alone(void **state)
{
    (void)state;
    use_pools(CUDA, HOST);
    expect_direct(LARGE);
    struct kvf_xfer_info info = move(KVF_WRITE, SMALL);
    assert_int_equal(info.route, KVF_ROUTE_SHARED_MEMORY);
    expect_text(info.route_reason, "no CUDA IPC: the peer's side is host memory");
}

static void refused_ipc_is_staged_where_rdma_would_map_the_memory_too(void **state)
{
    (void)state;
    script.traits.direct_mapped_types = 1U << KVF_MEM_VRAM;
    use_gpu_pools_read_only_from(0);
    assert_int_equal(move(KVF_READ, LARGE).route, KVF_ROUTE_SHARED_MEMORY);
    assert_int_equal(script.posts, 0);
}

static void refused_ipc_is_staged_where_rdma_cannot_connect(void **state)
{
    (void)state;
    use_gpu_pools_read_only_from(0);
    kvf_xfer *xfer = post(KVF_READ, LARGE, "done");
    eventually((stage_step(), script.frame_count));
    free(script_take(0).data);
    script_cut();
    await(xfer);
    expect_text(describe_xfer(xfer).route_reason, "no RDMA: the cable was cut");
    expect_ok(stage_finish(xfer));
    expect_ok(kvf_peer_check(stage.initiator, "target", KVF_MEM_DRAM, NULL, 0));

    assert_int_equal(move(KVF_READ, LARGE).route, KVF_ROUTE_SHARED_MEMORY);
    assert_int_equal(script.channels, 0); /* it was not tried again */
    assert_int_equal(stage_count_notifications(), 1);
}

static void refused_ipc_is_staged_until_a_slow_rdma_handshake_ends(void **state)
{
    (void)state;
    use_gpu_pools_read_only_from(0);
    kvf_xfer *xfer = post(KVF_READ, LARGE, NULL);
    eventually((stage_step(), kvf_xfer_test(xfer) != KVF_IN_PROGRESS));
    expect_text(describe_xfer(xfer).route_reason, "no RDMA: its handshake");
    expect_ok(stage_finish(xfer));
    stage_settle();
    assert_int_equal(move(KVF_READ, LARGE).route, KVF_ROUTE_DIRECT);
}

/* The sockets of the shared memory route are the only ones with both ends in this process. */
static void break_shared_memory_connection(void)
{
    for (int fd = 0; fd < 1024; fd++) {
        struct ucred peer;
        struct sockaddr_storage address;
        if (!getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) &&
            !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) &&
            peer.pid == getpid())
            shutdown(fd, SHUT_RDWR);
    }
    eventually((stage_step(), kvf_peer_check(stage.initiator, "target", KVF_MEM_DRAM, NULL, 0) ==
                                  KVF_ERR_DISCONNECTED));
}

static void expect_shared_memory(kvf_xfer *xfer)
{
    eventually((stage_step(), kvf_xfer_test(xfer) != KVF_IN_PROGRESS));
    assert_int_equal(describe_xfer(xfer).route, KVF_ROUTE_SHARED_MEMORY);
    expect_ok(stage_finish(xfer));
}

static void a_slow_rdma_handshake_gives_way_even_if_shared_memory_must_reconnect(void **state)
{
    (void)state;
    use_pools(CUDA, HOST);
    kvf_xfer *xfer = post(KVF_READ, LARGE, NULL);
    eventually((stage_step(), script.frame_count));
    break_shared_memory_connection();
    expect_shared_memory(xfer);
}

static void requests_that_wait_for_a_reconnect_survive_a_peer_without_rma(void **state)
{
    (void)state;
    use_pools(CUDA, HOST);
    kvf_xfer *first = post(KVF_READ, LARGE, NULL);
    eventually((stage_step(), script.frame_count));
    char *capabilities = stage_advance_to(MESSAGE_WELCOME)->data + HEADER_BYTES;
    store_u64(capabilities, load_u64(capabilities) & ~(uint64_t)CAPABILITY_RMA);
    stage_deliver_all();
    expect_shared_memory(first);

    break_shared_memory_connection();
    kvf_xfer *waiting[] = {post(KVF_READ, LARGE, NULL), post(KVF_READ, LARGE, NULL)};
    for (size_t i = 0; i < COUNT_OF(waiting); i++)
        expect_shared_memory(waiting[i]);
}

static void on_one_host_a_put_is_made_visible_before_a_standalone_notification(void **state)
{
    (void)state;
    fake_cuda_set("needs_flush", 1);
    use_pools(HOST, CUDA);
    assert_int_equal(move(KVF_WRITE, LARGE).route, KVF_ROUTE_DIRECT);
    long flushes = fake_cuda_count("rdma_flushes");
    expect_ok(kvf_notification_send(stage.initiator, "target", "done", 4, NULL));
    kvf_free(stage_await_notification());
    assert_int_equal(fake_cuda_count("rdma_flushes"), flushes + 1);

    script_cut(); /* shared memory still works */
    stage_settle();
    expect_ok(kvf_peer_check(stage.initiator, "target", KVF_MEM_DRAM, NULL, 0));
}

static void foreign_memory_fails_clearly_where_no_rma_takes_it(void **state)
{
    (void)state;
    for (int gpu_only = 0; gpu_only < 2; gpu_only++) {
        reopen_agents();
        script.traits.direct_gpu_only = gpu_only;
        script.traits.direct_threshold = gpu_only ? LARGE : 0;
        use_pools(HOST, FOREIGN);
        kvf_xfer *xfer = post(KVF_WRITE, LARGE, "never");
        await(xfer);
        expect_error(stage_finish(xfer), KVF_ERR_UNSUPPORTED,
                     "needs a transport that can put and get");
        assert_int_equal(stage_count_notifications(), 0);
    }
}

static long post_until_the_nic_has_it(kvf_op op, const char *message, kvf_xfer **xfer_out)
{
    *xfer_out = post(op, LARGE, message);
    stage_deliver_all();
    require(script.batch_count);
    return fake_cuda_count("rdma_flushes");
}

static void a_write_is_made_visible_after_it_lands_and_before_its_notification(void **state)
{
    (void)state;
    fake_cuda_set("needs_flush", 1);
    use_pools(HOST, CUDA);
    kvf_xfer *xfer;
    long flushes = post_until_the_nic_has_it(KVF_WRITE, "done", &xfer);
    while (script.batch_count) {
        stage_deliver_all();
        assert_int_equal(stage_count_notifications(), 0);
        assert_int_equal(fake_cuda_count("rdma_flushes"), flushes);
        script_complete(KVF_OK);
        stage_step();
    }
    while (!stage_count_notifications()) {
        script_deliver(script_take(0));
        stage_step();
    }
    assert_int_equal(fake_cuda_count("rdma_flushes"), flushes + 1);
    await(xfer);
    expect_ok(stage_finish(xfer));
}

static void a_read_is_made_visible_before_it_is_done_and_only_where_needed(void **state)
{
    (void)state;
    for (long needed = 0; needed < 2; needed++) {
        reopen_agents();
        fake_cuda_set("needs_flush", needed);
        use_pools(CUDA, HOST);
        kvf_xfer *xfer;
        long flushes = post_until_the_nic_has_it(KVF_READ, NULL, &xfer);
        script_complete(KVF_OK);
        for (int round = 0; kvf_xfer_test(xfer) == KVF_IN_PROGRESS; round++) {
            require(round < 1000);
            kvf_agent_progress(stage.initiator);
        }
        assert_int_equal(fake_cuda_count("rdma_flushes"), flushes + needed);
        expect_ok(stage_finish(xfer));
    }
}

/* The transport maps the target's GPU memory, and has been used. Leases last half the stall
 * timeout. */
static void use_mapping_transport(int64_t targets_stall_ms)
{
    script.traits.direct_mapped_types = 1U << KVF_MEM_VRAM;
    struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS,
                                  .stall_timeout_ms = targets_stall_ms};
    neighbours_close(&stage);
    stage = neighbours_open(stage_agent("initiator", "SCRIPT"),
                            make_agent("target", &opts, "SCRIPT", NULL));
    use_pools(CUDA, CUDA);
    expect_direct(LARGE);
}

static bool posts_without_the_target(void)
{
    size_t posts = script.posts;
    kvf_xfer *xfer = post(KVF_WRITE, LARGE, NULL);
    stage_step();
    bool posted = script.posts > posts;
    await(xfer);
    expect_ok(stage_finish(xfer));
    return posted;
}

static void only_mapped_memory_waits_for_a_lease_and_only_at_first(void **state)
{
    (void)state;
    use_mapping_transport(-1);
    for (enum kind kind = HOST; kind <= CUDA; kind++) {
        allocate(1, kind);
        expect_ok(register_pool(1));
        introduce(stage.target, stage.initiator);
        assert_int_equal(posts_without_the_target(), kind == HOST);
        assert_true(posts_without_the_target());
    }
}

static void nothing_is_posted_under_an_expired_lease(void **state)
{
    (void)state;
    use_mapping_transport(600);
    sleep_ms(300);
    assert_false(posts_without_the_target());
}

static kvf_status revoke_after_a_cut(void)
{
    script_cut();
    stage_step();
    return kvf_peer_revoke(stage.target, "initiator", 0);
}

static void a_lost_connection_ends_no_lease(void **state)
{
    (void)state;
    use_mapping_transport(-1);
    script_cut();
    stage_step();
    while (script.frame_count)
        free(script_take(0).data);
    assert_int_equal(revoke_after_a_cut(), KVF_ERR_BUSY);
}

static void a_dismissed_initiator_returns_its_leases_once_drained(void **state)
{
    (void)state;
    use_mapping_transport(-1);
    kvf_xfer *xfer;
    post_until_the_nic_has_it(KVF_WRITE, NULL, &xfer);
    assert_int_equal(kvf_peer_revoke(stage.target, "initiator", 0), KVF_ERR_BUSY);
    await(xfer);
    assert_int_equal(stage_finish(xfer), KVF_ERR_DISCONNECTED);
    stage_settle();
    expect_ok(revoke_after_a_cut());
}

static void a_broken_connection_stays_open_while_a_lease_is_in_use(void **state)
{
    (void)state;
    use_mapping_transport(-1);
    kvf_xfer *xfer;
    post_until_the_nic_has_it(KVF_WRITE, NULL, &xfer);
    script_cut();
    stage_deliver_all();
    assert_int_equal(kvf_peer_revoke(stage.target, "initiator", 0), KVF_ERR_BUSY);
    await(xfer);
    assert_int_equal(stage_finish(xfer), KVF_ERR_DISCONNECTED);
    stage_settle();
    expect_ok(revoke_after_a_cut()); /* only the old connection could return the lease */
}

static int start_gpus(void **state)
{
    (void)state;
    require(!application_load() && fake_cuda_is_loaded() && !app.init(0));
    for (int i = 0; i < 2; i++)
        require(!app.primary_retain(&contexts[i], i));
    foreign_space = mmap(NULL, sizeof foreign_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(foreign_space != MAP_FAILED);
    return 0;
}

#define ONE_HOST_TEST(test)                                                                        \
    cmocka_unit_test_setup_teardown(test, open_agents_on_one_host, close_agents)
#define RMA_TEST(test) cmocka_unit_test_setup_teardown(test, open_agents, close_agents)

int main(int argc, char **argv)
{
    if (argc < 2) {
        fprintf(stderr, "usage: test_gpu_rma PLUGIN_FILE [PATTERN]\n");
        return 2;
    }
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    stage_install_plugin(argv[1]);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_LOG_LEVEL", "ERROR", 1);

    const struct CMUnitTest tests[] = {
        RMA_TEST(keyed_memory_goes_direct_from_the_threshold_and_is_staged_below_it),
        RMA_TEST(memory_without_a_key_on_either_side_is_staged_with_a_reason),
        RMA_TEST(rma_between_gpus_takes_no_host_memory),
        RMA_TEST(the_owning_context_is_current_during_registration_alone),
        RMA_TEST(foreign_memory_is_admitted_only_with_a_key),
        RMA_TEST(foreign_memory_goes_direct_at_every_size),
        ONE_HOST_TEST(foreign_memory_takes_the_network_on_one_host),
        ONE_HOST_TEST(refused_ipc_becomes_rdma_even_in_the_middle_of_a_block),
        ONE_HOST_TEST(on_one_host_rdma_takes_the_large_blocks_of_gpu_memory_alone),
        ONE_HOST_TEST(refused_ipc_is_staged_where_rdma_would_map_the_memory_too),
        ONE_HOST_TEST(refused_ipc_is_staged_until_a_slow_rdma_handshake_ends),
        ONE_HOST_TEST(a_slow_rdma_handshake_gives_way_even_if_shared_memory_must_reconnect),
        ONE_HOST_TEST(requests_that_wait_for_a_reconnect_survive_a_peer_without_rma),
        ONE_HOST_TEST(on_one_host_a_put_is_made_visible_before_a_standalone_notification),
        ONE_HOST_TEST(refused_ipc_is_staged_where_rdma_cannot_connect),
        RMA_TEST(foreign_memory_fails_clearly_where_no_rma_takes_it),
        RMA_TEST(a_write_is_made_visible_after_it_lands_and_before_its_notification),
        RMA_TEST(a_read_is_made_visible_before_it_is_done_and_only_where_needed),
        RMA_TEST(only_mapped_memory_waits_for_a_lease_and_only_at_first),
        RMA_TEST(nothing_is_posted_under_an_expired_lease),
        RMA_TEST(a_lost_connection_ends_no_lease),
        RMA_TEST(a_dismissed_initiator_returns_its_leases_once_drained),
        RMA_TEST(a_broken_connection_stays_open_while_a_lease_is_in_use),
    };
    int failed = cmocka_run_group_tests(tests, start_gpus, NULL);
    stage_remove_plugin();
    return failed != 0;
}
