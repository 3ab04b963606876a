#include "scripted/stage.h"

#include <limits.h>
#include <time.h>
#include <unistd.h>

#define LONGER_THAN_A_REPLY_WAITS_NS 250000

struct neighbours stage;

static char plugin_folder[] = "/tmp/kvferry-plugins-XXXXXX";
static char plugin_link[PATH_MAX];

void stage_install_plugin(const char *file)
{
    char plugin[PATH_MAX];
    require(realpath(file, plugin) && mkdtemp(plugin_folder));
    snprintf(plugin_link, sizeof plugin_link, "%s/libkvferry_plugin_script.so", plugin_folder);
    require(symlink(plugin, plugin_link) == 0);
    setenv("KVFERRY_PLUGIN_DIR", plugin_folder, 1);
}

void stage_remove_plugin(void)
{
    unlink(plugin_link);
    rmdir(plugin_folder);
}

kvf_agent *stage_agent(const char *name, const char *backend)
{
    struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS, .stall_timeout_ms = -1};
    return make_agent(name, &opts, backend, NULL);
}

int stage_open(void **state)
{
    (void)state;
    offered_backend = &script_backend;
    script = (struct script){.traits = {.size = sizeof script.traits,
                                        .payload_bytes = KVF_MIN_PAYLOAD,
                                        .direct_threshold = LARGE,
                                        .description = "by script"}};
    stage = neighbours_open(stage_agent("initiator", "SCRIPT"), stage_agent("target", "SCRIPT"));
    expect_ok(kvf_peer_connect(stage.initiator, "target", NULL));
    stage_settle();
    return 0;
}

void stage_use_stall_timeout(int64_t timeout_ms)
{
    stage_close(NULL);
    struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS, .stall_timeout_ms = timeout_ms};
    stage = neighbours_open(make_agent("initiator", &opts, "SCRIPT", NULL),
                            stage_agent("target", "SCRIPT"));
}

int stage_close(void **state)
{
    (void)state;
    script_cut();
    stage_settle();
    neighbours_close(&stage);
    assert_int_equal(script.channels, 0);
    assert_int_equal(script.registrations, 0);
    return 0;
}

/* A round sends a frame or a batch at most, and some rounds send nothing. */
void stage_step(void)
{
    nanosleep(&(struct timespec){.tv_nsec = LONGER_THAN_A_REPLY_WAITS_NS}, NULL);
    for (size_t quiet = 0, seen = 0; quiet < 3; quiet++) {
        kvf_agent_progress(stage.initiator);
        kvf_agent_progress(stage.target);
        if (seen != script.frame_count + script.posts)
            quiet = 0;
        seen = script.frame_count + script.posts;
    }
}

void stage_deliver_all(void)
{
    stage_step();
    for (size_t delivered = 0; script.frame_count; delivered++) {
        require(delivered < 10000);
        script_deliver(script_take(0));
        stage_step();
    }
}

struct script_frame *stage_advance_to(enum message_kind kind)
{
    for (stage_step(); script.frame_count; stage_step()) {
        if (header_load(script.frames[0].data).kind == kind)
            break;
        script_deliver(script_take(0));
    }
    require(script.frame_count);
    return &script.frames[0];
}

void stage_settle(void)
{
    stage_deliver_all();
    while (script.batch_count) {
        script_complete(KVF_OK);
        stage_deliver_all();
    }
}

kvf_xfer *stage_post(kvf_op op, size_t offset, size_t length, size_t block, const char *message)
{
    kvf_xfer *xfer = make_split_xfer(stage.initiator, op, block_at(stage.ours + offset, length),
                                     "target", block_at(stage.theirs + offset, length), block);
    if (message)
        expect_ok(kvf_xfer_set_notification(xfer, message, strlen(message)));
    post_xfer(xfer);
    stage_step();
    return xfer;
}

kvf_status stage_finish(kvf_xfer *xfer)
{
    kvf_status status = kvf_xfer_test(xfer);
    assert_int_equal(kvf_xfer_destroy(xfer), KVF_OK);
    return status;
}

struct kvf_notification *stage_await_notification(void)
{
    struct kvf_notification *got = NULL;
    for (int waited_ms = 0; kvf_notification_receive(stage.target, 10, &got); waited_ms += 10) {
        assert_true(waited_ms < TEST_TIMEOUT_MS);
        stage_deliver_all();
    }
    return got;
}

size_t stage_count_notifications(void)
{
    size_t count = 0;
    for (struct kvf_notification *one; kvf_notification_receive(stage.target, 0, &one) == KVF_OK;
         count++)
        kvf_free(one);
    return count;
}
