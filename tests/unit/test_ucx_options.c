/* UCX's settings, and the choice between UCX and TCP. It runs with and without enable_rcache. */
#include "support/neighbours.h"

#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#define HOOKS_FLAG "--hooks"

static int clear_environment(void **state)
{
    (void)state;
    const char *names[] = {
        "UCX_TLS",           "UCX_NET_DEVICES",         "UCX_RCACHE_ENABLE",
        "KVFERRY_SAME_HOST", "KVFERRY_UCX_NUM_WORKERS", "NIXL_UCX_WARNING_TIMEOUT"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        unsetenv(names[i]);
    keep_to_loopback();
    return 0;
}

static struct kvf_xfer_info move_between(const struct kvf_param *params)
{
    struct neighbours both =
        neighbours_open(make_agent("a", NULL, "UCX", params), make_agent("b", NULL, "UCX", params));
    struct kvf_xfer_info info = neighbours_move(&both, NULL);
    neighbours_close(&both);
    return info;
}

static kvf_status try_ucx(const struct kvf_param *param)
{
    kvf_agent *agent = make_agent("a", NULL, NULL, NULL);
    kvf_status status = kvf_agent_add_backend(agent, "UCX", param, 1);
    kvf_agent_destroy(agent);
    return status;
}

/* UCX hooks the C library by overwriting the start of its functions. */
static int report_hooks(const char *engine_config)
{
    const void *code = dlsym(dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD), "munmap");
    unsigned char before[16];
    require(code);
    memcpy(before, code, sizeof before);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    move_between(PARAMS({"engine_config", engine_config}));
    printf("%s", memcmp(before, code, sizeof before) == 0 ? "no hooks" : "hooks");
    return 0;
}

/* All that a new process prints, UCX's warnings included. Hooks stay for good once installed. */
static const char *hooks_with(const char *engine_config)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    char *arguments[] = {"hooks", HOOKS_FLAG, (char *)engine_config, NULL};
    pid_t child = 0;
    capture_log();
    if (posix_spawn(&child, "/proc/self/exe", &actions, NULL, arguments, environ) == 0)
        waitpid(child, NULL, 0);
    posix_spawn_file_actions_destroy(&actions);
    return captured_log();
}

static bool a_cache_listens_with(const char *engine_config)
{
    setenv("UCX_MEM_LOG_LEVEL", "debug", 1);
    const char *log = hooks_with(engine_config);
    unsetenv("UCX_MEM_LOG_LEVEL");
    expect_text(log, "hooks");
    return strstr(log, "added user handler") != NULL;
}

static void memory_hooks_follow_the_build_option_and_ucx_warns_of_nothing(void **state)
{
    (void)state;
    assert_string_equal(hooks_with(""), KVFERRY_ENABLE_RCACHE ? "hooks" : "no hooks");
    assert_int_equal(a_cache_listens_with(""), KVFERRY_ENABLE_RCACHE);
}

static void engine_config_beats_our_defaults_and_the_environment_beats_both(void **state)
{
    (void)state;
    assert_string_equal(hooks_with("RCACHE_ENABLE=y"), "hooks");
    assert_false(a_cache_listens_with("RCACHE_ENABLE=n"));
    setenv("UCX_RCACHE_ENABLE", "y", 1);
    assert_true(a_cache_listens_with(""));
    assert_true(a_cache_listens_with("RCACHE_ENABLE=n"));
}

static const char *log_of_registering(void)
{
    static char memory[4096];
    kvf_agent *agent = make_agent("a", NULL, "UCX", NULL);
    capture_log();
    register_block(agent, memory, sizeof memory);
    const char *log = captured_log();
    kvf_agent_destroy(agent);
    return log;
}

static void a_slow_registration_logs_a_warning(void **state)
{
    (void)state;
    assert_string_equal(log_of_registering(), "");
    setenv("NIXL_UCX_WARNING_TIMEOUT", "0", 1);
    expect_text(log_of_registering(),
                "to register 4096 bytes, over NIXL_UCX_WARNING_TIMEOUT (0 ms)");
    setenv("NIXL_UCX_WARNING_TIMEOUT", "soon", 1);
    expect_error(try_ucx(&(struct kvf_param){"engine_config", ""}), KVF_ERR_INVALID,
                 "NIXL_UCX_WARNING_TIMEOUT");
}

static void device_list_beats_the_environment_which_beats_engine_config(void **state)
{
    (void)state;
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("UCX_TLS", "tcp", 1);
    expect_text(move_between(PARAMS({"engine_config", "NET_DEVICES=nonesuch"})).route_reason,
                "tcp on lo");
    setenv("UCX_NET_DEVICES", "nonesuch", 1);
    capture_log(); /* it starts, since KVFERRY_TCP_INTERFACES gives it loopback */
    kvf_status status = try_ucx(&(struct kvf_param){"engine_config", "NET_DEVICES=lo"});
    expect_text(captured_log(), "UCX_NET_DEVICES is 'nonesuch', which this host lacks");
    expect_ok(status);
    expect_text(move_between(PARAMS({"device_list", " lo, "})).route_reason, "tcp on lo");
}

static void excluding_shared_memory_turns_the_same_host_route_off(void **state)
{
    (void)state;
    const struct {
        const char *variable, *engine_config, *reason;
    } cases[] = {
        {NULL, "", "the peer is on this host"},
        {"tcp", "", "UCX_TLS excludes shared memory"},
        {"^sm", "", "UCX_TLS excludes shared memory"},
        {"tcp,posix", "", "the peer is on this host"},
        {"^cma", "", "the peer is on this host"},
        {NULL, "TLS=self,tcp, MAX_RMA_RAILS = 1", "engine_config excludes shared memory"},
        {NULL, "RCACHE_ENABLE=n,TLS=tcp,sm", "the peer is on this host"},
        {"tcp,sm", "TLS=tcp", "the peer is on this host"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        unsetenv("UCX_TLS");
        if (cases[i].variable)
            setenv("UCX_TLS", cases[i].variable, 1);
        struct kvf_xfer_info info = move_between(PARAMS({"engine_config", cases[i].engine_config}));
        expect_text(info.route_reason, cases[i].reason);
        assert_int_equal(info.route, strstr(cases[i].reason, "excludes") ? KVF_ROUTE_RELAY
                                                                         : KVF_ROUTE_SHARED_MEMORY);
    }
}

static void a_bad_setting_is_named(void **state)
{
    (void)state;
    const struct {
        struct kvf_param param;
        const char *naming;
    } cases[] = {
        {{"engine_config", "RCACHE_ENABLE"}, "KEY=VALUE where it has 'RCACHE_ENABLE'"},
        {{"engine_config", "MAX_RMA_RAILS=many"}, "MAX_RMA_RAILS=many"},
        {{"engine_config", "TCP_RX_SEG_SIZE=large"}, "TCP_RX_SEG_SIZE"},
        {{"device_list", "lo, nonesuch0"}, "'nonesuch0'"},
        {{"ucx_error_handling_mode", "some"}, "peer|none"},
        {{"num_workers", "0"}, "1 to 64"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_error(try_ucx(&cases[i].param), KVF_ERR_BACKEND, cases[i].naming);
}

static void agents_with_different_settings_work_together(void **state)
{
    (void)state;
    setenv("KVFERRY_SAME_HOST", "0", 1);
    const struct kvf_param *unusual =
        PARAMS({"ucx_error_handling_mode", "none"}, {"ucx_ep_close_force", "true"},
               {"engine_config", "TCP_TX_SEG_SIZE=16K,TCP_RX_SEG_SIZE=16K"});
    for (int round = 1; round < 4; round++) {
        struct neighbours both =
            neighbours_open(make_agent("a", NULL, "UCX", round & 1 ? unusual : NULL),
                            make_agent("b", NULL, "UCX", round & 2 ? unusual : NULL));
        assert_int_equal(neighbours_move(&both, NULL).route, KVF_ROUTE_RELAY);
        neighbours_close(&both);
    }
}

static void ucx_is_chosen_when_both_have_it_and_otherwise_tcp(void **state)
{
    (void)state;
    kvf_agent *usual = NULL;
    expect_ok(kvf_agent_create("usual", NULL, &usual));
    kvf_agent *tcp_first = make_agent("tcp first", NULL, "TCP", NULL);
    expect_ok(kvf_agent_add_backend(tcp_first, "ucx", NULL, 0));
    struct neighbours both = neighbours_open(tcp_first, usual);
    assert_string_equal(neighbours_move(&both, NULL).backend, "UCX");
    assert_string_equal(neighbours_move(&both, "TCP,UCX").backend, "TCP");
    neighbours_close(&both);

    expect_ok(kvf_agent_create("usual", NULL, &usual));
    both = neighbours_open(usual, make_agent("tcp alone", NULL, "TCP", NULL));
    assert_string_equal(neighbours_move(&both, NULL).backend, "TCP");
    neighbours_close(&both);
}

struct mover {
    struct neighbours *both;
    uint32_t worker;
};

static void *move_on_a_thread(void *argument)
{
    struct mover *mover = argument;
    mover->worker = neighbours_move(mover->both, NULL).worker;
    return NULL;
}

static void threads_are_dealt_to_workers_and_long_requests_to_the_pool(void **state)
{
    (void)state;
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_UCX_NUM_WORKERS", "3", 1);
    const struct kvf_param *pool = PARAMS({"num_threads", "3"}, {"split_batch_size", "1"});
    for (int pooled = 0; pooled < 2; pooled++) {
        struct neighbours both = neighbours_open(make_agent("a", NULL, "UCX", pooled ? pool : NULL),
                                                 make_agent("b", NULL, "UCX", NULL));
        unsigned used = 0;
        for (int i = 0; i < 3; i++) {
            struct mover mover = {.both = &both};
            pthread_t thread;
            require(pthread_create(&thread, NULL, move_on_a_thread, &mover) == 0);
            pthread_join(thread, NULL);
            used |= 1U << mover.worker;
        }
        assert_int_equal(used, pooled ? 0xE : 0x7);
        neighbours_close(&both);
    }
}

static struct kvf_xfer_info move_over_network(const struct kvf_param *ours,
                                              const struct kvf_param *theirs)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_UCX_OWN_TCP", "", 1);
    struct neighbours both =
        neighbours_open(make_agent("a", NULL, "UCX", ours), make_agent("b", NULL, "UCX", theirs));
    struct kvf_xfer_info info = neighbours_move(&both, NULL);
    neighbours_close(&both);
    unsetenv("KVFERRY_UCX_OWN_TCP");
    assert_string_equal(info.backend, "UCX");
    return info;
}

static void ucxs_tcp_carries_frames_only_where_both_sides_ask_for_it(void **state)
{
    (void)state;
    const struct kvf_param *asking = PARAMS({"own_tcp", "no"});
    const struct kvf_param *others[] = {NULL, PARAMS({"engine_config", "TCP_SNDBUF=1M"}),
                                        PARAMS({"engine_config", "TLS=tcp"}),
                                        PARAMS({"ucx_error_handling_mode", "none"})};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        expect_text(move_over_network(others[i], others[i]).route_reason, "in place of UCX");
    expect_text(move_over_network(asking, NULL).route_reason, "in place of UCX");
    expect_text(move_over_network(NULL, asking).route_reason, "in place of UCX");
    expect_text(move_over_network(asking, asking).route_reason, "UCX over tcp on lo");
}

#define UCX_TEST(test) cmocka_unit_test_setup(test, clear_environment)

int main(int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], HOOKS_FLAG) == 0)
        return report_hooks(argv[2]);
    const struct CMUnitTest tests[] = {
        UCX_TEST(memory_hooks_follow_the_build_option_and_ucx_warns_of_nothing),
        UCX_TEST(engine_config_beats_our_defaults_and_the_environment_beats_both),
        UCX_TEST(a_slow_registration_logs_a_warning),
        UCX_TEST(device_list_beats_the_environment_which_beats_engine_config),
        UCX_TEST(excluding_shared_memory_turns_the_same_host_route_off),
        UCX_TEST(a_bad_setting_is_named),
        UCX_TEST(agents_with_different_settings_work_together),
        UCX_TEST(ucx_is_chosen_when_both_have_it_and_otherwise_tcp),
        UCX_TEST(ucxs_tcp_carries_frames_only_where_both_sides_ask_for_it),
        UCX_TEST(threads_are_dealt_to_workers_and_long_requests_to_the_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
