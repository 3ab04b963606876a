#include "scripted/stage.h"

static void expect_refused(const char *name, const struct kvf_backend_ops *ops, const char *why)
{
    offered_backend = ops;
    kvf_agent *agent = stage_agent("a", NULL);
    expect_error(kvf_agent_add_backend(agent, name, NULL, 0), KVF_ERR_BACKEND, why);
    expect_text(kvf_last_error(), name);
    kvf_agent_destroy(agent);
}

static struct kvf_backend_ops renamed(const char *name)
{
    struct kvf_backend_ops ops = script_backend;
    ops.name = name;
    return ops;
}

static kvf_status find_no_nic(const char **version_out)
{
    *version_out = "0.9";
    return KVF_FAIL(KVF_ERR_BACKEND, "there is no NIC");
}

static void a_plugin_that_cannot_work_is_refused_with_the_reason(void **state)
{
    (void)state;
    expect_refused("GARBAGE", NULL, "libkvferry_plugin_garbage.so");
    expect_refused("FOREIGN", NULL, "kvf_plugin_v1");
    expect_refused("EMPTY", NULL, "nothing to offer");
    expect_refused("MISNAMED", &script_backend, "named after another backend");

    struct kvf_backend_ops ops = renamed("INCOMPLETE");
    ops.carrier = NULL;
    expect_refused("INCOMPLETE", &ops, "lacks a required operation");

    struct {
        struct kvf_backend_ops ops;
        const void *future;
    } newer = {renamed("NEWER"), &ops};
    newer.ops.size = sizeof newer;
    expect_refused("NEWER", &newer.ops, "newer than this library");

    ops = renamed("UNWELL");
    ops.probe = find_no_nic;
    expect_refused("UNWELL", &ops, "there is no NIC");
}

static void a_plugin_may_be_older_than_the_library(void **state)
{
    (void)state;
    static char memory[64];
    struct kvf_backend_ops ops = renamed("OLDER");
    ops.size = offsetof(struct kvf_backend_ops, memory_register);
    offered_backend = &ops;
    script.registrations = 0;
    kvf_agent *agent = stage_agent("a", "OLDER");
    register_block(agent, memory, sizeof memory);
    assert_int_equal(script.registrations, 0);
    kvf_agent_destroy(agent);
}

static void a_threshold_without_put_and_get_leaves_blocks_to_frames(void **state)
{
    struct kvf_carrier_ops transport = *script_backend.carrier;
    struct kvf_backend_ops ops = renamed("PLAIN");
    transport.direct_post = NULL;
    ops.carrier = &transport;
    offered_backend = &ops;
    stage_close(state);
    stage = neighbours_open(stage_agent("initiator", "PLAIN"), stage_agent("target", "PLAIN"));

    kvf_xfer *xfer = stage_post(KVF_WRITE, 0, LARGE, LARGE, NULL);
    stage_deliver_all();
    assert_int_equal(describe_xfer(xfer).route, KVF_ROUTE_RELAY);
    expect_ok(stage_finish(xfer));
}

static void a_plugin_declares_options_and_describes_its_route(void **state)
{
    (void)state;
    struct kvf_option_info option = {.size = sizeof option};
    expect_ok(kvf_backend_option("script", 0, &option));
    assert_string_equal(option.name, "window");
    assert_string_equal(option.accepts, "1 to 64");

    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
    stage_deliver_all();
    struct kvf_xfer_info info = describe_xfer(xfer);
    assert_string_equal(info.backend, "SCRIPT");
    assert_string_equal(info.route_reason, "KVFERRY_SAME_HOST is off; by script");
    expect_ok(stage_finish(xfer));

    setenv("KVFERRY_SCRIPT_WINDOW", "5", 1);
    kvf_agent_destroy(stage_agent("a", "SCRIPT"));
    assert_int_equal(script.traits.window, 5);
    kvf_agent_destroy(make_agent("a", NULL, "SCRIPT", PARAMS({"window", "9"})));
    assert_int_equal(script.traits.window, 9);
    unsetenv("KVFERRY_SCRIPT_WINDOW");
}

int test_loading(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plugin_that_cannot_work_is_refused_with_the_reason),
        cmocka_unit_test(a_plugin_may_be_older_than_the_library),
        STAGE_TEST(a_threshold_without_put_and_get_leaves_blocks_to_frames),
        STAGE_TEST(a_plugin_declares_options_and_describes_its_route),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
