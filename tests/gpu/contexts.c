/* Devices, contexts, and graphs that the application is capturing. */
#include "groups.h"

#include <pthread.h>

TEST(device_ids_are_only_labels)
{
    struct party them = party_spawn("them", NULL);
    struct party us = party_here("us");
    struct buffer ours = allocate_in(&us, PLAIN, MIB, 0, NULL);
    struct buffer theirs = allocate_in(&them, PLAIN, MIB, 0, NULL);
    ours.desc.device = 77;
    theirs.desc.device = 1;
    expect_done(&us, enrol(ours));
    expect_done(&them, enrol(theirs));
    party_introduce(&them, &us);
    expect_round_trip(ours, theirs, KVF_ROUTE_CUDA_IPC);
    theirs.desc.device = 0;
    assert_int_equal(transfer(KVF_READ, ours, theirs, NULL), KVF_ERR_NOT_FOUND);
    party_end(&us);
    party_end(&them);
}

/* One request whose blocks go between all four pairs of GPUs. Ours alternate throughout. */
static void mix_gpus(const char *way)
{
    enum {
        BLOCKS = 600, /* in one frame, they change GPU more often than there are batches */
        BLOCK = 100
    };
    need_two_gpus();
    struct scene scene;
    scene_open(&scene, way, PLAIN, PLAIN, MIB);
    struct party *owner = scene.theirs.party;
    struct buffer ours[] = {scene.ours, allocate_in(&scene.us, PLAIN, MIB, 1, NULL)};
    struct buffer theirs[] = {scene.theirs, allocate_in(owner, PLAIN, MIB, 1, NULL)};
    expect_done(&scene.us, enrol(ours[1]));
    expect_done(owner, enrol(theirs[1]));
    if (owner != &scene.us)
        party_introduce(owner, &scene.us);

    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        struct kvf_desc local[BLOCKS];
        struct kvf_desc remote[BLOCKS];
        struct buffer destinations[BLOCKS];
        for (size_t i = 0; i < BLOCKS; i++) {
            struct buffer here = slice(ours[i % 2], i * BLOCK, BLOCK);
            struct buffer there = slice(theirs[i < 40 && i / 2 % 2], i * BLOCK, BLOCK);
            local[i] = here.desc;
            remote[i] = there.desc;
            paint(op == KVF_READ ? there : here, 10 + 2 * i + op);
            destinations[i] = op == KVF_READ ? here : there;
        }
        kvf_xfer *xfer = NULL;
        expect_ok(kvf_xfer_create(scene.us.agent, op, KVF_MEM_VRAM, local, owner->name,
                                  KVF_MEM_VRAM, remote, BLOCKS, NULL, &xfer));
        expect_ok(run_xfer(xfer));
        assert_int_equal(describe_xfer(xfer).route, scene.route);
        expect_ok(kvf_xfer_destroy(xfer));
        for (size_t i = 0; i < BLOCKS; i++)
            assert_true(shows(destinations[i], 10 + 2 * i + op));
    }
    scene_close(&scene);
}

TEST(two_gpus_in_one_request)
{
    mix_gpus(*state);
}

TEST(two_gpus_without_peer_access)
{
    need_standin();
    setenv("STANDIN_PEER_ACCESS", "0", 1);
    mix_gpus(*state);
}

TEST(memory_pinned_for_another_gpu)
{
    need_two_gpus();
    int reachable = 0;
    expect_cuda(app.can_access_peer(&reachable, 1, 0));
    if (!reachable)
        skip();
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, MIB);
    struct buffer pinned = allocate_in(&scene.us, PINNED, MIB, 1, NULL);
    expect_done(&scene.us, enrol(pinned));
    expect_round_trip(pinned, scene.theirs, scene.route);
    scene_close(&scene);
}

static void expect_thread_state(cuda_context context, unsigned capture_mode)
{
    cuda_context current;
    expect_cuda(app.context_current(&current));
    assert_ptr_equal(current, context);
    unsigned mode = capture_mode;
    expect_cuda(app.exchange_capture_mode(&mode));
    assert_int_equal(mode, capture_mode);
}

static void live_a_life(const char *way, cuda_context current, unsigned capture_mode)
{
    struct scene scene;
    scene_open(&scene, way, PLAIN, PLAIN, 16 * KIB); /* so short that the caller does the work */
    for (int round = 0; round < 2; round++) {
        expect_round_trip(scene.ours, scene.theirs, scene.route);
        expect_thread_state(current, capture_mode);
    }
    kvf_xfer *xfer = request(KVF_WRITE, scene.ours, scene.theirs, KIB);
    require(kvf_xfer_post_after_stream(xfer, NULL) >= KVF_OK);
    expect_ok(kvf_xfer_wait(xfer, PATIENCE_MS));
    expect_ok(kvf_xfer_destroy(xfer));
    expect_refusal(&scene.us, enrol(slice(scene.ours, 0, 1024 * MIB)), KVF_ERR_INVALID, "past");
    expect_done(&scene.us, withdraw(scene.ours));
    scene_close(&scene);
    expect_thread_state(current, capture_mode);
}

TEST(a_caller_without_a_context_is_left_without)
{
    live_a_life(*state, NULL, CAPTURE_GLOBAL);
}

TEST(a_callers_context_and_capture_mode_are_kept)
{
    cuda_context context;
    expect_cuda(app.init(0));
    expect_cuda(app.context_create(&context, 0, 0));
    expect_cuda(app.exchange_capture_mode(&(unsigned){CAPTURE_THREAD_LOCAL}));
    live_a_life(*state, context, CAPTURE_THREAD_LOCAL);
    expect_cuda(app.context_destroy(context));
}

TEST(memory_of_the_applications_own_context)
{
    struct scene scene;
    scene_open(&scene, *state, PLAIN, PLAIN, MIB);
    cuda_context context;
    expect_cuda(app.context_create(&context, 0, 0));
    expect_cuda(app.context_pop(&context));
    struct buffer own = allocate_in(&scene.us, PLAIN, MIB, 0, context);
    expect_done(&scene.us, enrol(own));
    expect_round_trip(own, scene.theirs, scene.route);
    expect_round_trip(own, scene.ours, KVF_ROUTE_SELF);
    scene_close(&scene);
    expect_cuda(app.context_destroy(context));
}

struct life {
    struct scene scene;
    struct buffer source, echo;
    cuda_stream idle_stream;
};

/* Everything from registration to closing, with no CUDA call of the test's own. */
static void *use_the_library(void *argument)
{
    struct life *life = argument;
    struct scene *scene = &life->scene;
    expect_done(&scene->us, enrol(life->source));
    expect_done(&scene->us, enrol(life->echo));
    expect_done(&scene->us, transfer(KVF_WRITE, life->source, scene->theirs, NULL));
    kvf_xfer *xfer = request(KVF_READ, life->echo, scene->theirs, 4 * KIB);
    require(kvf_xfer_post_after_stream(xfer, life->idle_stream) >= KVF_OK);
    expect_ok(kvf_xfer_wait(xfer, PATIENCE_MS));
    assert_int_equal(describe_xfer(xfer).route, scene->route);
    expect_ok(kvf_xfer_destroy(xfer));
    expect_done(scene->theirs.party, withdraw(scene->theirs));
    expect_done(&scene->us, withdraw(life->source));
    scene_close(scene);
    return NULL;
}

static void capture_meanwhile(const char *way, bool on_another_thread)
{
    struct life life;
    scene_open(&life.scene, way, PAGEABLE, PLAIN, CHUNK);
    life.source = allocate_in(&life.scene.us, PLAIN, CHUNK, 0, NULL);
    life.echo = allocate_in(&life.scene.us, VIRTUAL, CHUNK, 0, NULL);
    paint(life.source, 7);

    cuda_stream stream;
    expect_cuda(app.context_set(primary_context(0)));
    expect_cuda(app.stream_create_plain(&life.idle_stream, STREAM_NON_BLOCKING));
    /* A blocking stream's capture is also spoilt by any use of the legacy stream. */
    expect_cuda(app.stream_create_plain(&stream, 0));
    expect_cuda(app.begin_capture(stream, CAPTURE_GLOBAL));
    expect_cuda(app.fill_async(life.source.desc.address, 0, 16, stream));
    if (on_another_thread) {
        pthread_t thread;
        require(pthread_create(&thread, NULL, use_the_library, &life) == 0);
        pthread_join(thread, NULL);
    } else {
        use_the_library(&life);
    }
    cuda_graph graph;
    expect_cuda(app.end_capture(stream, &graph));
    expect_cuda(app.graph_destroy(graph));
    assert_true(shows(life.echo, 7));
}

TEST(a_capture_on_the_posting_thread_survives)
{
    capture_meanwhile(*state, false);
}

TEST(a_capture_on_another_thread_survives)
{
    capture_meanwhile(*state, true);
}

TEST(a_capture_at_the_target_survives)
{
    struct scene scene;
    scene_open(&scene, *state, VIRTUAL, PLAIN, CHUNK);
    party_introduce(&scene.us, &scene.them);
    cuda_stream stream;
    cuda_graph graph;
    expect_cuda(app.context_set(primary_context(0)));
    expect_cuda(app.stream_create_plain(&stream, 0));
    expect_cuda(app.begin_capture(stream, CAPTURE_GLOBAL));
    expect_done(&scene.them, transfer(KVF_READ, scene.theirs, scene.ours, NULL));
    assert_true(shows(scene.theirs, OURS));
    paint(scene.theirs, 7);
    expect_done(&scene.them, transfer(KVF_WRITE, scene.theirs, scene.ours, NULL));
    expect_cuda(app.end_capture(stream, &graph));
    expect_cuda(app.graph_destroy(graph));
    assert_true(shows(scene.ours, 7));
    scene_close(&scene);
}

const struct CMUnitTest context_tests[] = {
    cmocka_unit_test(device_ids_are_only_labels),
    EVERY_WAY(two_gpus_in_one_request),
    VARIANT(two_gpus_without_peer_access, "self"),
    VARIANT(two_gpus_without_peer_access, "cuda_ipc"),
    VARIANT(two_gpus_without_peer_access, "relay"),
    VARIANT(memory_pinned_for_another_gpu, "self"),
    VARIANT(memory_pinned_for_another_gpu, "cuda_ipc"),
    EVERY_WAY(a_caller_without_a_context_is_left_without),
    EVERY_WAY(a_callers_context_and_capture_mode_are_kept),
    EVERY_WAY(memory_of_the_applications_own_context),
    EVERY_WAY(a_capture_on_the_posting_thread_survives),
    EVERY_WAY(a_capture_on_another_thread_survives),
    PEER_WAYS(a_capture_at_the_target_survives),
    {0},
};
