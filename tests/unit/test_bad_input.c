/* Each mistake gets an error that names it. The teardown checks that nothing moved, and that the
 * agent still works. */
#include "support/neighbours.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCK ((size_t)4096)

static int open_agents(void **state)
{
    static struct neighbours both;
    both = neighbours_open(make_agent("a", NULL, "TCP", NULL), make_agent("b", NULL, "TCP", NULL));
    *state = &both;
    return 0;
}

static int close_agents(void **state)
{
    expect_nothing_moved(*state);
    neighbours_move(*state, NULL);
    neighbours_close(*state);
    return 0;
}

/* Runs a request of a good pair and then this one. */
static kvf_status try_pair(const struct neighbours *both, kvf_op op, struct kvf_desc local,
                           struct kvf_desc remote)
{
    const struct kvf_desc here[] = {block_at(both->ours, BLOCK), local};
    const struct kvf_desc there[] = {block_at(both->theirs, BLOCK), remote};
    kvf_xfer *xfer = NULL;
    kvf_status status = kvf_xfer_create(both->initiator, op, KVF_MEM_DRAM, here, "b", KVF_MEM_DRAM,
                                        there, 2, NULL, &xfer);
    if (status) {
        assert_null(xfer);
        return status;
    }
    status = run_xfer(xfer);
    assert_int_equal(kvf_xfer_destroy(xfer), KVF_OK);
    return status;
}

static void a_bad_descriptor_is_named_with_its_side(void **state)
{
    struct neighbours *both = *state;
    for (int round = 0; round < 4; round++) {
        bool remote = round & 1;
        uint64_t pool = (uintptr_t)(remote ? both->theirs : both->ours);
        struct kvf_desc good = block_at(remote ? both->ours : both->theirs, BLOCK);
        const struct {
            struct kvf_desc desc;
            kvf_status status;
            const char *why;
        } cases[] = {
            {{pool - 1, BLOCK, 0}, KVF_ERR_NOT_FOUND, "is not in registered memory"},
            {{pool + NEIGHBOUR_BYTES - BLOCK + 1, BLOCK, 0},
             KVF_ERR_NOT_FOUND,
             "runs past the end"},
            {{pool, BLOCK, 3}, KVF_ERR_NOT_FOUND, "device 3"},
            {{UINT64_MAX - 9, BLOCK, 0}, KVF_ERR_INVALID, "overflows the address space"},
        };
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            expect_error(try_pair(both, round & 2 ? KVF_WRITE : KVF_READ,
                                  remote ? good : cases[i].desc, remote ? cases[i].desc : good),
                         cases[i].status, cases[i].why);
            expect_text(kvf_last_error(),
                        remote ? "descriptor 1 of peer 'b'" : "descriptor 1 of the local side");
            kvf_list *list = NULL;
            expect_error(kvf_list_prepare(both->initiator, remote ? "b" : NULL, KVF_MEM_DRAM,
                                          &cases[i].desc, 1, &list),
                         cases[i].status, cases[i].why);
            assert_null(list);
        }
    }
}

static void lengths_must_match_and_add_up(void **state)
{
    struct neighbours *both = *state;
    expect_error(try_pair(both, KVF_WRITE, block_at(both->ours, 8), block_at(both->theirs, 9)),
                 KVF_ERR_INVALID, "pair 1 has 8 bytes on the local side and 9");
    expect_error(try_pair(both, KVF_WRITE, block_at(both->ours, 0), block_at(both->theirs, 9)),
                 KVF_ERR_INVALID, "pair 1");
    expect_error(try_pair(both, KVF_READ, block_at(NULL, SIZE_MAX), block_at(NULL, SIZE_MAX)),
                 KVF_ERR_INVALID, "overflows at pair 1");
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the mistake under test */
    expect_error(try_pair(both, (kvf_op)7, block_at(NULL, 0), block_at(NULL, 0)), KVF_ERR_INVALID,
                 "7 is neither");
}

static void a_descriptor_of_length_zero_is_skipped_unchecked(void **state)
{
    struct neighbours *both = *state;
    const struct kvf_desc nowhere = {UINT64_MAX, 0, 99};
    expect_ok(kvf_memory_register(both->initiator, KVF_MEM_DRAM, &nowhere, 1, NULL));
    expect_ok(kvf_peer_check(both->initiator, "b", KVF_MEM_DRAM, &nowhere, 1));
    expect_ok(try_pair(both, KVF_WRITE, nowhere, nowhere));
    expect_ok(kvf_memory_deregister(both->initiator, KVF_MEM_DRAM, &nowhere, 1));
    assert_int_equal(count_bytes(both->theirs, NEIGHBOUR_BYTES, OURS), BLOCK);
    memset(both->theirs, THEIRS, BLOCK);
}

static kvf_status prepare(const struct neighbours *both, const char *peer, uint64_t stride,
                          uint64_t count, kvf_list **list_out)
{
    struct kvf_strided_desc run = {(uintptr_t)(peer ? both->theirs : both->ours), BLOCK, 0, stride,
                                   count};
    return kvf_list_prepare_strided(both->initiator, peer, KVF_MEM_DRAM, &run, 1, list_out);
}

static void a_bad_index_or_run_is_named(void **state)
{
    struct neighbours *both = *state;
    kvf_list *local = NULL;
    kvf_list *remote = NULL;
    expect_error(prepare(both, "b", BLOCK, 257, &remote), KVF_ERR_NOT_FOUND, "descriptor 256 of");
    expect_error(prepare(both, "b", UINT64_MAX / 2, 4, &remote), KVF_ERR_INVALID, "overflows");
    expect_error(prepare(both, "b", BLOCK, 0, &remote), KVF_ERR_INVALID, "count of zero");
    expect_error(prepare(both, "b", 0, UINT64_MAX, &remote), KVF_ERR_LIMIT, "too many blocks");
    expect_ok(prepare(both, NULL, BLOCK, 10, &local));
    expect_ok(prepare(both, "b", BLOCK, 20, &remote));

    kvf_xfer *xfer = NULL;
    const int64_t good[] = {0, 9};
    expect_error(kvf_xfer_pick(KVF_READ, local, (int64_t[]){0, 10}, remote, good, 2, NULL, &xfer),
                 KVF_ERR_INVALID, "local index 10, at position 1");
    expect_error(kvf_xfer_pick(KVF_READ, local, good, remote, (int64_t[]){-1, 0}, 2, NULL, &xfer),
                 KVF_ERR_INVALID, "remote index -1, at position 0");
    expect_error(kvf_xfer_pick(KVF_READ, remote, good, local, good, 2, NULL, &xfer),
                 KVF_ERR_INVALID, "the other side");
    expect_error(kvf_xfer_pick(KVF_READ, local, good, remote, good, 0, NULL, &xfer),
                 KVF_ERR_INVALID, "at least one");
    assert_null(xfer);
    kvf_list_destroy(local);
    kvf_list_destroy(remote);
}

static void an_unknown_peer_or_backend_is_named(void **state)
{
    struct neighbours *both = *state;
    kvf_agent *agent = both->initiator;
    struct kvf_desc block = block_at(both->ours, BLOCK);
    kvf_list *list = NULL;
    kvf_xfer *xfer = NULL;
    expect_error(prepare(both, "c", BLOCK, 1, &list), KVF_ERR_NOT_FOUND, "peer 'c'");
    expect_error(kvf_xfer_create(agent, KVF_READ, KVF_MEM_DRAM, &block, "c", KVF_MEM_DRAM, &block,
                                 1, NULL, &xfer),
                 KVF_ERR_NOT_FOUND, "peer 'c'");
    expect_error(kvf_notification_send(agent, "c", "x", 1, NULL), KVF_ERR_NOT_FOUND, "peer 'c'");
    expect_error(kvf_peer_connect(agent, "c", NULL), KVF_ERR_NOT_FOUND, "peer 'c'");
    expect_error(kvf_peer_remove(agent, "c"), KVF_ERR_NOT_FOUND, "peer 'c'");

    expect_error(kvf_agent_add_backend(agent, "PIGEON", NULL, 0), KVF_ERR_NOT_FOUND, "'PIGEON'");
    expect_error(kvf_agent_add_backend(agent, "tcp", NULL, 0), KVF_ERR_INVALID, "already has");
    expect_error(kvf_peer_connect(agent, "b", "TCP,PIGEON"), KVF_ERR_NOT_FOUND, "'PIGEON'");
    struct kvf_register_opts opts = {.size = sizeof opts, .backends = "PIGEON"};
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, &block, 1, &opts), KVF_ERR_NOT_FOUND,
                 "'PIGEON'");
    expect_error(kvf_memory_register(agent, KVF_MEM_FILE, &block, 1, NULL), KVF_ERR_NOT_FOUND,
                 "FILE");
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the mistake under test */
    expect_error(kvf_memory_register(agent, (kvf_mem_type)40, &block, 1, NULL), KVF_ERR_INVALID,
                 "40 is no memory type");
}

static void a_bad_option_is_named_and_can_be_put_right(void **state)
{
    (void)state;
    const struct {
        struct kvf_param param;
        const char *naming;
    } cases[] = {
        {{"colour", "red"}, "no option 'colour'"},
        {{"streams", "17"}, "streams of backend TCP is '17'; it takes 1 to 16"},
        {{"streams", "-1"}, "'-1'"},
        {{"streams", "4x"}, "'4x'"},
        {{"num_workers", "18446744073709551617"}, "num_workers"},
        {{"ip_version", "5"}, "any|4|6"},
        {{"interfaces", "lo,nonesuch0"}, "'nonesuch0'"},
    };
    kvf_agent *agent = make_agent("c", NULL, NULL, NULL);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_error(kvf_agent_add_backend(agent, "TCP", &cases[i].param, 1), KVF_ERR_BACKEND,
                     cases[i].naming);
    setenv("KVFERRY_TCP_STREAMS", "many", 1);
    expect_error(kvf_agent_add_backend(agent, "TCP", NULL, 0), KVF_ERR_BACKEND,
                 "KVFERRY_TCP_STREAMS");
    assert_null(kvf_agent_backend(agent, 0));
    expect_ok(kvf_agent_add_backend(agent, "TCP", PARAMS({"streams", "2"}), 1));
    unsetenv("KVFERRY_TCP_STREAMS");
    assert_string_equal(kvf_agent_backend(agent, 0), "TCP");
    kvf_agent_destroy(agent);

    const char *variables[] = {"KVFERRY_SAME_HOST", "KVFERRY_STALL_TIMEOUT_MS"};
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        setenv(variables[i], "perhaps", 1);
        expect_error(kvf_agent_create("c", NULL, &agent), KVF_ERR_INVALID, variables[i]);
        unsetenv(variables[i]);
    }
}

static void every_listed_option_takes_its_default(void **state)
{
    (void)state;
    struct kvf_backend_info backend = {.size = sizeof backend};
    size_t count = 0;
    for (; kvf_backend_describe(count, &backend) == KVF_OK; count++) {
        assert_null(backend.unavailable);
        assert_true(*backend.summary && *backend.version);
        const uint32_t memory = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_VRAM;
        assert_int_equal(backend.mem_types & memory, memory);
        if (backend.mem_types != memory)
            continue; /* storage, which tests/python/storage starts with its defaults */
        struct kvf_param params[32] = {{NULL, NULL}};
        struct kvf_option_info option = {.size = sizeof option};
        size_t options = 0;
        for (; kvf_backend_option(backend.name, options, &option) == KVF_OK; options++) {
            require(options + 1 < COUNT_OF(params) && *option.help && *option.accepts);
            bool listens = strcmp(option.name, "interfaces") == 0;
            params[options] =
                (struct kvf_param){option.name, listens ? "lo" : option.default_value};
        }
        assert_true(options > 3);
        kvf_agent_destroy(make_agent("c", NULL, backend.name, params));

        char *devices = NULL;
        expect_ok(kvf_backend_devices(backend.name, &devices));
        expect_text(devices, "lo ");
        kvf_free(devices);
    }
    assert_true(count >= 1);
}

static void registering_and_deregistering_are_all_or_nothing(void **state)
{
    struct neighbours *both = *state;
    kvf_agent *agent = both->initiator;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 4 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED && mprotect(pages + 3 * page, page, PROT_NONE) == 0);
    require(munmap(pages + page, page) == 0);
    const struct kvf_desc bad[] = {block_at(pages, 3 * page), block_at(pages + 2 * page, page + 1),
                                   block_at(NULL, 1), block_at(pages, SIZE_MAX)};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        struct kvf_desc regions[] = {block_at(pages, page), bad[i]};
        expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, regions, 2, NULL), KVF_ERR_INVALID,
                     "region 1");
        expect_error(kvf_memory_deregister(agent, KVF_MEM_DRAM, regions, 1), KVF_ERR_NOT_FOUND,
                     "region 0");
        regions[0] = block_at(both->ours, NEIGHBOUR_BYTES);
        expect_error(kvf_memory_deregister(agent, KVF_MEM_DRAM, regions, 2), KVF_ERR_NOT_FOUND,
                     "region 1");
    }
    munmap(pages, page);
    munmap(pages + 2 * page, 2 * page);
}

static void read_only_memory_is_a_source_and_never_a_destination(void **state)
{
    struct neighbours *both = *state;
    char *zeros = mmap(NULL, BLOCK, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(zeros != MAP_FAILED);
    struct kvf_desc fixed = block_at(zeros, BLOCK);
    struct kvf_desc ours = block_at(both->ours + BLOCK, BLOCK);
    struct kvf_desc theirs = block_at(both->theirs + BLOCK, BLOCK);
    register_block(both->initiator, zeros, BLOCK);
    register_block(both->target, zeros, BLOCK);
    introduce(both->target, both->initiator);

    expect_error(try_pair(both, KVF_WRITE, ours, fixed), KVF_ERR_INVALID, "read-only");
    expect_error(try_pair(both, KVF_READ, fixed, theirs), KVF_ERR_INVALID, "read-only");
    expect_nothing_moved(both);
    expect_ok(try_pair(both, KVF_WRITE, fixed, theirs));
    expect_ok(try_pair(both, KVF_READ, ours, fixed));
    assert_int_equal(count_bytes(both->theirs, NEIGHBOUR_BYTES, 0), BLOCK);
    assert_int_equal(count_bytes(both->ours, NEIGHBOUR_BYTES, 0), BLOCK);

    neighbours_move(both, NULL);
    expect_ok(kvf_memory_deregister(both->initiator, KVF_MEM_DRAM, &fixed, 1));
    expect_ok(kvf_memory_deregister(both->target, KVF_MEM_DRAM, &fixed, 1));
    munmap(zeros, BLOCK);
}

static void input_past_a_limit_is_refused_unread(void **state)
{
    struct neighbours *both = *state;
    char name[KVF_MAX_NAME_BYTES + 2] = "";
    memset(name, 'n', KVF_MAX_NAME_BYTES + 1);
    kvf_agent *agent = NULL;
    expect_error(kvf_agent_create(name, NULL, &agent), KVF_ERR_LIMIT, "255 bytes");
    expect_error(kvf_agent_create("", NULL, &agent), KVF_ERR_INVALID, "name");
    expect_error(
        kvf_notification_send(both->initiator, "b", name, KVF_MAX_NOTIFICATION_BYTES + 1, NULL),
        KVF_ERR_LIMIT, "67108864");
    expect_error(kvf_peer_add(both->initiator, name, KVF_MAX_METADATA_BYTES + 1, NULL),
                 KVF_ERR_LIMIT, "268435456");

    agent = make_agent(name + 1, NULL, "TCP", NULL);
    introduce(both->target, agent);
    expect_ok(kvf_notification_send(agent, "b", NULL, 0, NULL));
    struct kvf_notification *notification = NULL;
    expect_ok(kvf_notification_receive(both->target, TEST_TIMEOUT_MS, &notification));
    assert_string_equal(notification->sender, name + 1);
    kvf_free(notification);
    kvf_agent_destroy(agent);
}

static void notifications_to_a_silent_peer_do_not_pile_up_without_limit(void **state)
{
    (void)state;
    kvf_agent *sender = make_threadless_tcp_agent("c");
    kvf_agent *silent = make_threadless_tcp_agent("d");
    introduce(silent, sender);
    char *message = calloc(KVF_MAX_NOTIFICATION_BYTES, 1);
    kvf_status status = KVF_OK;
    for (int i = 0; i < 5 && !status; i++)
        status = kvf_notification_send(sender, "d", message, KVF_MAX_NOTIFICATION_BYTES, NULL);
    free(message);
    expect_error(status, KVF_ERR_LIMIT, "already wait for peer 'd'");
    kvf_agent_destroy(silent);
    capture_log();
    kvf_agent_destroy(sender);
    expect_text(captured_log(), "notifications to peer 'd' may not have arrived");
}

static void notifications_to_a_peer_that_is_gone_are_given_up_and_logged(void **state)
{
    (void)state;
    const struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS, .stall_timeout_ms = 100};
    kvf_agent *sender = make_agent("c", &opts, "TCP", NULL);
    kvf_agent *gone = make_threadless_tcp_agent("d");
    introduce(gone, sender);
    kvf_agent_destroy(gone);
    capture_log();
    expect_ok(kvf_notification_send(sender, "d", "anyone?", 7, NULL));
    kvf_status status = kvf_notification_flush(sender, "d", TEST_TIMEOUT_MS);
    expect_text(captured_log(), "1 notifications to peer 'd' may not have arrived");
    expect_error(status, KVF_ERR_DISCONNECTED, "peer 'd'");
    kvf_agent_destroy(sender);
}

static void structs_may_be_older_or_newer_than_the_library(void **state)
{
    struct neighbours *both = *state;
    struct {
        struct kvf_agent_opts opts;
        uint64_t future;
    } newer = {{sizeof newer, KVF_AGENT_NO_BACKENDS, 0}, 0};
    kvf_agent *agent = NULL;
    expect_ok(kvf_agent_create("c", &newer.opts, &agent));
    kvf_agent_destroy(agent);
    newer.future = 1;
    expect_error(kvf_agent_create("c", &newer.opts, &agent), KVF_ERR_UNSUPPORTED, "newer");
    newer.opts.size = 0;
    expect_error(kvf_agent_create("c", &newer.opts, &agent), KVF_ERR_INVALID, "size field is 0");
    newer.opts = (struct kvf_agent_opts){sizeof newer.opts, 1U << 30, 0};
    expect_error(kvf_agent_create("c", &newer.opts, &agent), KVF_ERR_UNSUPPORTED, "0x40000000");

    kvf_xfer *xfer = make_xfer(both->initiator, KVF_READ, block_at(both->ours, BLOCK), "b",
                               block_at(both->theirs, BLOCK));
    struct kvf_xfer_info older = {.size = offsetof(struct kvf_xfer_info, descriptors),
                                  .descriptors = 77};
    expect_ok(kvf_xfer_describe(xfer, &older));
    assert_int_equal(older.bytes, BLOCK);
    assert_int_equal(older.descriptors, 77);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void null_is_an_error_and_no_crash(void **state)
{
    kvf_agent *agent = ((struct neighbours *)*state)->initiator;
    kvf_list *list = NULL;
    kvf_xfer *xfer = NULL;
    struct kvf_notification *notification = NULL;
#define expect_null_refused(call) expect_error(call, KVF_ERR_INVALID, "NULL")
    expect_null_refused(kvf_agent_create("c", NULL, NULL));
    expect_null_refused(kvf_agent_add_backend(NULL, "TCP", NULL, 0));
    expect_null_refused(kvf_agent_add_backend(agent, NULL, NULL, 0));
    expect_null_refused(kvf_agent_fd(agent, NULL));
    expect_null_refused(kvf_memory_register(agent, KVF_MEM_DRAM, NULL, 1, NULL));
    expect_null_refused(kvf_memory_deregister(NULL, KVF_MEM_DRAM, NULL, 0));
    expect_null_refused(kvf_metadata_export(agent, NULL, NULL, NULL));
    expect_null_refused(kvf_peer_add(agent, NULL, 1, NULL));
    expect_null_refused(kvf_peer_remove(agent, NULL));
    expect_null_refused(kvf_peer_check(agent, "b", KVF_MEM_DRAM, NULL, 1));
    expect_null_refused(kvf_peer_connect(agent, NULL, NULL));
    expect_null_refused(kvf_list_prepare(agent, NULL, KVF_MEM_DRAM, NULL, 1, &list));
    expect_null_refused(kvf_xfer_pick(KVF_READ, NULL, NULL, NULL, NULL, 1, NULL, &xfer));
    expect_null_refused(kvf_xfer_set_notification(NULL, "x", 1));
    expect_null_refused(kvf_xfer_post(NULL));
    expect_null_refused(kvf_xfer_test(NULL));
    expect_null_refused(kvf_xfer_wait(NULL, -1));
    expect_null_refused(kvf_xfer_cancel(NULL));
    expect_null_refused(kvf_xfer_describe(NULL, NULL));
    expect_null_refused(kvf_notification_send(agent, "b", NULL, 1, NULL));
    expect_null_refused(kvf_notification_receive(NULL, -1, &notification));
    expect_null_refused(kvf_backend_describe(0, NULL));
}

static void a_closed_agent_says_so(void **state)
{
    struct neighbours *both = *state;
    kvf_agent *agent = make_agent("c", NULL, "TCP", NULL);
    introduce(both->target, agent);
    kvf_agent_close(agent);
    kvf_agent_close(agent);
    struct kvf_desc block = block_at(both->ours, BLOCK);
    struct kvf_notification *notification = NULL;
    kvf_list *list = NULL;
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, &block, 1, NULL), KVF_ERR_CLOSED, "'c'");
    expect_error(kvf_list_prepare(agent, "b", KVF_MEM_DRAM, NULL, 0, &list), KVF_ERR_CLOSED, "'c'");
    expect_error(kvf_notification_send(agent, "b", "x", 1, NULL), KVF_ERR_CLOSED, "'c'");
    expect_error(kvf_notification_receive(agent, -1, &notification), KVF_ERR_CLOSED, "'c'");
    kvf_agent_destroy(agent);
}

static void a_forked_child_is_refused_and_cannot_harm_its_parent(void **state)
{
    struct neighbours *both = *state;
    neighbours_move(both, NULL);
    struct kvf_desc pool = block_at(both->ours, NEIGHBOUR_BYTES);
    kvf_xfer *xfer = make_xfer(both->initiator, KVF_WRITE, block_at(both->ours, BLOCK), "b",
                               block_at(both->theirs, BLOCK));
    pid_t child = fork();
    require(child >= 0);
    if (!child) {
        struct kvf_notification *notification = NULL;
        alarm(TEST_TIMEOUT_MS / 1000);
        int refused = kvf_xfer_post(xfer) == KVF_ERR_CLOSED;
        refused += strstr(kvf_last_error(), "fork") != NULL;
        refused += kvf_notification_send(both->initiator, "b", "x", 1, NULL) == KVF_ERR_CLOSED;
        refused += kvf_notification_receive(both->target, 0, &notification) == KVF_ERR_CLOSED;
        refused += kvf_memory_deregister(both->initiator, KVF_MEM_DRAM, &pool, 1) == KVF_ERR_CLOSED;
        kvf_agent_progress(both->target);
        kvf_agent_destroy(both->initiator);
        kvf_agent_destroy(both->target);
        _exit(refused);
    }
    int ending = 0;
    require(waitpid(child, &ending, 0) == child);
    assert_true(WIFEXITED(ending));
    assert_int_equal(WEXITSTATUS(ending), 5);
    expect_ok(kvf_xfer_destroy(xfer));
}

#define INPUT_TEST(test) cmocka_unit_test_setup_teardown(test, open_agents, close_agents)

int main(void)
{
    const struct CMUnitTest tests[] = {
        INPUT_TEST(a_bad_descriptor_is_named_with_its_side),
        INPUT_TEST(lengths_must_match_and_add_up),
        INPUT_TEST(a_descriptor_of_length_zero_is_skipped_unchecked),
        INPUT_TEST(a_bad_index_or_run_is_named),
        INPUT_TEST(an_unknown_peer_or_backend_is_named),
        cmocka_unit_test(a_bad_option_is_named_and_can_be_put_right),
        cmocka_unit_test(every_listed_option_takes_its_default),
        INPUT_TEST(registering_and_deregistering_are_all_or_nothing),
        INPUT_TEST(read_only_memory_is_a_source_and_never_a_destination),
        INPUT_TEST(input_past_a_limit_is_refused_unread),
        cmocka_unit_test(notifications_to_a_silent_peer_do_not_pile_up_without_limit),
        cmocka_unit_test(notifications_to_a_peer_that_is_gone_are_given_up_and_logged),
        INPUT_TEST(structs_may_be_older_or_newer_than_the_library),
        INPUT_TEST(null_is_an_error_and_no_crash),
        INPUT_TEST(a_closed_agent_says_so),
        INPUT_TEST(a_forked_child_is_refused_and_cannot_harm_its_parent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
