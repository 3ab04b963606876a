/* The totals that an initiator sends to a target with an exporter. */
#include "scripted/stage.h"

#include <sys/socket.h>
#include <unistd.h>

static char directory[64];
static int port;

static int open_with_exporter(void **state)
{
    close(bind_loopback(&port));
    char text[8];
    snprintf(text, sizeof text, "%d", port);
    snprintf(directory, sizeof directory, "/tmp/kvferry-totals-XXXXXX");
    require(mkdtemp(directory));
    setenv("NIXL_TELEMETRY_ENABLE", "y", 1);
    setenv("NIXL_TELEMETRY_EXPORTER", "prometheus_mp", 1);
    setenv("NIXL_TELEMETRY_MULTIPROC_DIR", directory, 1);
    setenv("NIXL_TELEMETRY_PROMETHEUS_LOCAL", "y", 1);
    setenv("NIXL_TELEMETRY_PROMETHEUS_PORT", text, 1);
    stage_open(state);
    unsetenv("NIXL_TELEMETRY_ENABLE");
    return 0;
}

static int close_with_exporter(void **state)
{
    stage_close(state);
    empty_folder(directory);
    return rmdir(directory);
}

static const char *scrape(void)
{
    static char response[256 * KIB];
    static const char request[] = "GET /metrics HTTP/1.0\n\n";
    int fd = connect_loopback(port);
    send(fd, request, strlen(request), MSG_NOSIGNAL);
    ssize_t length = recv(fd, response, sizeof response - 1, MSG_WAITALL);
    close(fd);
    response[length > 0 ? length : 0] = '\0';
    return response;
}

static void move_and_tick(kvf_op op, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        kvf_xfer *xfer = stage_post(op, 0, 4 * LARGE, LARGE, NULL);
        stage_settle();
        assert_int_equal(describe_xfer(xfer).route, KVF_ROUTE_DIRECT);
        expect_ok(stage_finish(xfer));
    }
    sleep_ms(60);
    stage_step();
}

static void puts_and_gets_are_told_in_one_message_for_each_tick(void **state)
{
    (void)state;
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        move_and_tick(op, 2 + op);
        assert_int_equal(script.frame_count, 1);
        stage_deliver_all();
    }
    const char *page = scrape();
    expect_text(page, "peer=\"initiator\",route=\"direct\",direction=\"tx\"} 16384\n");
    expect_text(page, "peer=\"initiator\",route=\"direct\",direction=\"rx\"} 24576\n");
    move_and_tick(KVF_READ, 0);
    assert_int_equal(script.frame_count, 0);
}

static void a_request_that_is_split_by_block_size_counts_on_both_routes(void **state)
{
    (void)state;
    struct kvf_desc ours[] = {block_at(stage.ours, SMALL), block_at(stage.ours + LARGE, LARGE)};
    struct kvf_desc theirs[] = {block_at(stage.theirs, SMALL),
                                block_at(stage.theirs + LARGE, LARGE)};
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(stage.initiator, KVF_READ, KVF_MEM_DRAM, ours, "target", KVF_MEM_DRAM,
                              theirs, 2, NULL, &xfer));
    post_xfer(xfer);
    stage_settle();
    expect_ok(stage_finish(xfer));
    move_and_tick(KVF_READ, 0);
    stage_deliver_all();
    const char *page = scrape();
    expect_text(page, "peer=\"initiator\",route=\"direct\",direction=\"tx\"} 2048\n");
    expect_text(page, "peer=\"initiator\",route=\"relay\",direction=\"tx\"} 512\n");
    expect_text(page, "direction=\"tx\"} 1\n");
}

static void a_target_without_an_exporter_is_told_nothing_and_takes_nothing(void **state)
{
    (void)state;
    move_and_tick(KVF_READ, 1);
    assert_int_equal(script.frame_count, 0);

    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
    struct script_frame *frame = stage_advance_to(MESSAGE_READ);
    header_store(frame->data, &(struct header){.kind = MESSAGE_TOTALS});
    stage_settle();
    expect_error(kvf_xfer_test(xfer), KVF_ERR_MISMATCH, "totals were not asked for");
    stage_finish(xfer);
}

static void totals_of_an_unknown_route_or_operation_end_the_connection(void **state)
{
    (void)state;
    const struct header bad[] = {{.kind = MESSAGE_TOTALS, .code = KVF_ROUTE_MAPPED + 1},
                                 {.kind = MESSAGE_TOTALS, .count = KVF_WRITE + 1}};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
        header_store(stage_advance_to(MESSAGE_READ)->data, &bad[i]);
        stage_settle();
        expect_error(kvf_xfer_test(xfer), KVF_ERR_MISMATCH, "no known route or operation");
        stage_finish(xfer);
    }
}

#define EXPORTER_TEST(test)                                                                        \
    cmocka_unit_test_setup_teardown(test, open_with_exporter, close_with_exporter)

int test_totals(void)
{
    const struct CMUnitTest tests[] = {
        EXPORTER_TEST(puts_and_gets_are_told_in_one_message_for_each_tick),
        EXPORTER_TEST(a_request_that_is_split_by_block_size_counts_on_both_routes),
        STAGE_TEST(a_target_without_an_exporter_is_told_nothing_and_takes_nothing),
        EXPORTER_TEST(totals_of_an_unknown_route_or_operation_end_the_connection),
    };
    return cmocka_run_group_tests_name("totals", tests, NULL, NULL);
}
