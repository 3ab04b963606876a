/* Requests that wait for the application's stream or event. */
#include "groups.h"

#include <pthread.h>
#include <stdatomic.h>

#define LATE 9

/* A stream that will write LATE into our buffer, once it is let go, and a WRITE of that buffer. */
struct late_work {
    struct fixture fixture;
    struct buffer source;
    cuda_stream stream;
    atomic_bool released;
    kvf_xfer *xfer;
};

static void block_until_set(void *released)
{
    while (!atomic_load((atomic_bool *)released))
        sleep_ms(1);
}

static void begin(struct late_work *work, const char *route_name, bool on_default_stream)
{
    struct fixture *fixture = &work->fixture;
    fixture_open(fixture, route_name, PLAIN, PLAIN, MIB);
    /* A real driver may wait for the device when it first maps or pins memory. */
    expect_round_trip(fixture->ours, fixture->theirs, fixture->route);
    fill_pattern(fixture->ours, OURS);
    fill_pattern(fixture->theirs, THEIRS);
    work->source = make_buffer(&fixture->us, PLAIN, MIB, LATE);
    work->xfer = request(KVF_WRITE, fixture->ours, fixture->theirs, 4 * KIB);
    expect_ok(kvf_xfer_set_notification(work->xfer, "done", 4));

    atomic_init(&work->released, false);
    work->stream = NULL;
    expect_cuda(app.context_set(primary_context(0)));
    if (!on_default_stream)
        expect_cuda(app.stream_create_plain(&work->stream, STREAM_NON_BLOCKING));
    expect_cuda(app.launch_host_function(work->stream, block_until_set, &work->released));
    expect_cuda(app.copy(fixture->ours.desc.address, work->source.desc.address, MIB, work->stream));
}

static void post_behind_stream(const struct late_work *work)
{
    check_status(kvf_xfer_post_after_stream(work->xfer, work->stream), KVF_IN_PROGRESS, "",
                 __FILE__, __LINE__);
}

static void expect_late_data(struct late_work *work)
{
    assert_int_equal(kvf_xfer_wait(work->xfer, QUIET_MS), KVF_IN_PROGRESS);
    assert_false(process_is_notified(work->fixture.theirs.process, 0));
    for (int waited_ms = 0; strcmp(describe_xfer(work->xfer).bottleneck_kind, "gpu") != 0;
         waited_ms += 2, sleep_ms(2))
        require(waited_ms < TEST_TIMEOUT_MS);
    atomic_store(&work->released, true);
    /* The request itself gets no further call. */
    assert_true(process_is_notified(work->fixture.theirs.process, TEST_TIMEOUT_MS));
    assert_true(has_pattern(work->fixture.theirs, LATE));
    expect_ok(kvf_xfer_wait(work->xfer, TEST_TIMEOUT_MS));
}

static void end(struct late_work *work)
{
    expect_ok(kvf_xfer_destroy(work->xfer));
    fixture_close(&work->fixture);
    assert_int_equal(fake_cuda_count("context_synchronizes"), 0);
    assert_int_equal(fake_cuda_count("events"), 0);
}

static void expect_nothing_to_arrive(struct late_work *work)
{
    atomic_store(&work->released, true);
    expect_cuda(app.stream_synchronize(work->stream));
    assert_false(process_is_notified(&work->fixture.them, QUIET_MS));
    assert_true(has_pattern(work->fixture.theirs, THEIRS));
}

TEST(a_request_waits_for_a_stream)
{
    struct late_work work;
    begin(&work, *state, false);
    post_behind_stream(&work);
    expect_cuda(app.stream_destroy(work.stream));
    expect_error(kvf_xfer_post(work.xfer), KVF_ERR_ACTIVE, "still running");
    expect_late_data(&work);
    end(&work);
}

TEST(a_request_waits_for_the_default_stream_of_its_gpu)
{
    struct late_work work;
    begin(&work, "cuda_ipc", true);
    expect_cuda(app.context_set(NULL));
    post_behind_stream(&work);
    expect_late_data(&work);
    end(&work);
}

TEST(a_request_waits_for_an_event)
{
    struct late_work work;
    begin(&work, *state, false);
    cuda_event event;
    expect_cuda(app.event_create(&event, EVENT_NO_TIMING));
    expect_cuda(app.event_record(event, work.stream));
    assert_int_equal(kvf_xfer_post_after_event(work.xfer, event), KVF_IN_PROGRESS);
    expect_cuda(app.event_record(event, LEGACY_STREAM)); /* which is idle */
    expect_cuda(app.event_destroy(event));
    expect_late_data(&work);
    end(&work);
}

TEST(later_work_on_the_stream_is_not_waited_for)
{
    struct late_work work;
    atomic_bool later_released = false;
    begin(&work, "cuda_ipc", false);
    post_behind_stream(&work);
    expect_cuda(app.launch_host_function(work.stream, block_until_set, &later_released));
    expect_late_data(&work);
    atomic_store(&later_released, true);
    expect_cuda(app.stream_synchronize(work.stream));
    end(&work);
}

TEST(other_requests_overtake)
{
    struct late_work work;
    begin(&work, *state, false);
    post_behind_stream(&work);
    expect_done(&work.fixture.us,
                transfer(KVF_WRITE, work.fixture.ours, work.fixture.theirs, NULL));
    assert_true(has_pattern(work.fixture.theirs, OURS));
    expect_late_data(&work);
    end(&work);
}

TEST(a_waiting_request_is_cancelled_and_posted_again)
{
    struct late_work work;
    begin(&work, "cuda_ipc", false);
    post_behind_stream(&work);
    expect_ok(kvf_xfer_cancel(work.xfer));
    expect_error(kvf_xfer_test(work.xfer), KVF_ERR_CANCELED, "before it started");
    assert_true(describe_xfer(work.xfer).fenced);
    expect_nothing_to_arrive(&work);
    expect_ok(run_xfer(work.xfer));
    assert_true(has_pattern(work.fixture.theirs, LATE));
    end(&work);
}

TEST(a_waiting_request_passes_its_deadline)
{
    struct late_work work;
    begin(&work, "cuda_ipc", false);
    expect_ok(kvf_xfer_set_deadline(work.xfer, 20));
    kvf_xfer_post_after_stream(work.xfer, work.stream);
    expect_error(kvf_xfer_wait(work.xfer, TEST_TIMEOUT_MS), KVF_ERR_STALLED, "deadline");
    expect_nothing_to_arrive(&work);
    end(&work);
}

TEST(the_peer_is_removed_meanwhile)
{
    struct late_work work;
    begin(&work, "relay", false);
    post_behind_stream(&work);
    expect_ok(kvf_peer_remove(work.fixture.us.agent, "them"));
    expect_error(kvf_xfer_wait(work.xfer, TEST_TIMEOUT_MS), KVF_ERR_NOT_FOUND, "them");
    expect_nothing_to_arrive(&work);
    end(&work);
}

static void *release_once_ended(void *argument)
{
    struct late_work *work = argument;
    kvf_xfer_wait(work->xfer, TEST_TIMEOUT_MS);
    atomic_store(&work->released, true);
    return NULL;
}

TEST(the_agent_closes_meanwhile)
{
    struct late_work work;
    begin(&work, "cuda_ipc", false);
    post_behind_stream(&work);
    /* A real driver waits for the stream when closing frees pinned memory. */
    pthread_t thread;
    require(pthread_create(&thread, NULL, release_once_ended, &work) == 0);
    kvf_agent_close(work.fixture.us.agent);
    pthread_join(thread, NULL);
    expect_error(kvf_xfer_wait(work.xfer, 0), KVF_ERR_CLOSED, "closed");
    expect_nothing_to_arrive(&work);
    end(&work);
}

TEST(the_memory_is_deregistered_meanwhile)
{
    struct late_work work;
    begin(&work, "cuda_ipc", false);
    post_behind_stream(&work);
    expect_done(&work.fixture.us, deregister_buffer(work.fixture.ours));
    expect_nothing_to_arrive(&work);
    expect_error(kvf_xfer_wait(work.xfer, TEST_TIMEOUT_MS), KVF_ERR_NOT_FOUND, "deregistered");
    end(&work);
}

TEST(the_awaited_work_fails)
{
    need_fake_cuda();
    struct late_work work;
    begin(&work, "cuda_ipc", false);
    fake_cuda_set("fail_copy", 1);
    post_behind_stream(&work);
    atomic_store(&work.released, true);
    expect_error(kvf_xfer_wait(work.xfer, TEST_TIMEOUT_MS), KVF_ERR_BACKEND, "LAUNCH_FAILED");
    assert_true(has_pattern(work.fixture.theirs, THEIRS));
    expect_ok(kvf_xfer_destroy(work.xfer));
    fixture_close(&work.fixture);
}

TEST(a_capturing_stream_is_refused_and_unharmed)
{
    struct fixture fixture;
    fixture_open(&fixture, "self", PLAIN, PLAIN, MIB);
    kvf_xfer *xfer = request(KVF_WRITE, fixture.ours, fixture.theirs, MIB);
    cuda_stream stream;
    cuda_graph graph;
    expect_cuda(app.context_set(primary_context(0)));
    expect_cuda(app.stream_create_plain(&stream, STREAM_NON_BLOCKING));
    expect_cuda(app.begin_capture(stream, CAPTURE_GLOBAL));
    expect_error(kvf_xfer_post_after_stream(xfer, stream), KVF_ERR_INVALID, "being captured");
    expect_cuda(app.end_capture(stream, &graph));
    expect_cuda(app.graph_destroy(graph));
    assert_int_equal(kvf_xfer_test(xfer), KVF_ERR_NOT_POSTED);
    expect_ok(kvf_xfer_destroy(xfer));
    fixture_close(&fixture);
}

TEST(a_request_waits_for_each_of_several_streams)
{
    struct late_work work;
    begin(&work, "self", true);
    struct buffer elsewhere = allocate_in(&work.fixture.us, PLAIN, MIB, 0, NULL);
    cuda_stream idle;
    cuda_graph graph;
    expect_cuda(app.stream_create_plain(&idle, STREAM_NON_BLOCKING));
    const struct kvf_stream streams[] = {
        {.stream = LEGACY_STREAM, .address = work.fixture.ours.desc.address},
        {.stream = idle},
        {.address = elsewhere.desc.address},
        {.stream = idle},
    };
    expect_cuda(app.begin_capture(idle, CAPTURE_RELAXED));
    expect_error(kvf_xfer_post_after_streams(work.xfer, streams, 2), KVF_ERR_INVALID, "captured");
    expect_cuda(app.end_capture(idle, &graph));
    expect_cuda(app.graph_destroy(graph));
    expect_error(kvf_xfer_post_after_streams(work.xfer, NULL, 1), KVF_ERR_INVALID, "streams");

    assert_int_equal(kvf_xfer_post_after_streams(work.xfer, streams + 1, 3), KVF_IN_PROGRESS);
    expect_late_data(&work);
    end(&work);
}

TEST(a_dependency_that_names_nothing_is_refused)
{
    struct fixture fixture;
    fixture_open(&fixture, "self", PAGEABLE, PAGEABLE, MIB);
    kvf_xfer *xfer = request(KVF_WRITE, fixture.ours, fixture.theirs, MIB);
    expect_error(kvf_xfer_post_after_event(xfer, NULL), KVF_ERR_INVALID, "event");
    expect_error(kvf_xfer_post_after_stream(xfer, NULL), KVF_ERR_INVALID, "no CUDA context");
    expect_ok(kvf_xfer_destroy(xfer));
    fixture_close(&fixture);
}

static void sleep_on_stream(void *unused)
{
    (void)unused;
    sleep_ms(QUIET_MS);
}

static void expect_no_dependency_is_needed_after_a_blocking_copy(enum memory memory)
{
    struct fixture fixture;
    fixture_open(&fixture, "self", memory, PLAIN, CHUNK);
    struct buffer source = make_buffer(&fixture.us, PLAIN, CHUNK, LATE);
    expect_cuda(app.context_set(primary_context(0)));
    expect_cuda(app.launch_host_function(NULL, sleep_on_stream, NULL));
    expect_cuda(app.copy_now(fixture.ours.desc.address, source.desc.address, CHUNK));
    expect_ok(transfer(KVF_WRITE, fixture.ours, fixture.theirs, NULL));
    assert_true(has_pattern(fixture.theirs, LATE));
    fixture_close(&fixture);
}

static void a_blocking_copy_into_registered_memory_needs_no_dependency(void **state)
{
    (void)state;
    expect_no_dependency_is_needed_after_a_blocking_copy(PLAIN);
}

static void a_blocking_copy_into_virtual_memory_needs_no_dependency(void **state)
{
    (void)state;
    expect_no_dependency_is_needed_after_a_blocking_copy(VIRTUAL);
}

const struct CMUnitTest dependency_tests[] = {
    EVERY_ROUTE(a_request_waits_for_a_stream),
    cmocka_unit_test(a_request_waits_for_the_default_stream_of_its_gpu),
    cmocka_unit_test(a_request_waits_for_each_of_several_streams),
    EVERY_ROUTE(a_request_waits_for_an_event),
    cmocka_unit_test(later_work_on_the_stream_is_not_waited_for),
    EVERY_ROUTE(other_requests_overtake),
    cmocka_unit_test(a_waiting_request_is_cancelled_and_posted_again),
    cmocka_unit_test(a_waiting_request_passes_its_deadline),
    cmocka_unit_test(the_peer_is_removed_meanwhile),
    cmocka_unit_test(the_agent_closes_meanwhile),
    cmocka_unit_test(the_memory_is_deregistered_meanwhile),
    cmocka_unit_test(the_awaited_work_fails),
    cmocka_unit_test(a_capturing_stream_is_refused_and_unharmed),
    cmocka_unit_test(a_dependency_that_names_nothing_is_refused),
    cmocka_unit_test(a_blocking_copy_into_registered_memory_needs_no_dependency),
    cmocka_unit_test(a_blocking_copy_into_virtual_memory_needs_no_dependency),
    {0},
};
