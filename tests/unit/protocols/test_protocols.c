/* A protocol and two filters that the library does not know: test_protocols PLUGIN_FILE */
#include "scripted/stage.h"
#include "toy.h"

#define BLOCKS 8
#define FILTERS (CAPABILITY_CHECKSUM | CAPABILITY_MASK)

/* Connects anew, with those bits taken out of HELLO, as if the initiator were an older build. */
static void reconnect_without(uint64_t capabilities)
{
    script_cut();
    stage_settle();
    expect_ok(kvf_peer_connect(stage.initiator, "target", NULL));
    char *offer = stage_advance_to(MESSAGE_HELLO)->data + HEADER_BYTES;
    store_u64(offer, load_u64(offer) & ~capabilities);
}

/* WRITEs blocks of those lengths, 4 KiB apart, of which the first `zero_count` hold zeros. */
static struct kvf_xfer_info write_blocks(const size_t lengths[BLOCKS], size_t zero_count)
{
    struct kvf_desc descs[2][BLOCKS];
    memset(stage.theirs, THEIRS, NEIGHBOUR_BYTES);
    memset(stage.ours, THEIRS, NEIGHBOUR_BYTES);
    for (size_t i = 0; i < BLOCKS; i++) {
        descs[0][i] = block_at(
            memset(stage.ours + i * 4 * KIB, i < zero_count ? 0 : OURS, lengths[i]), lengths[i]);
        descs[1][i] = block_at(stage.theirs + i * 4 * KIB, lengths[i]);
    }
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(stage.initiator, KVF_WRITE, KVF_MEM_DRAM, descs[0], "target",
                              KVF_MEM_DRAM, descs[1], BLOCKS, NULL, &xfer));
    expect_ok(kvf_xfer_set_notification(xfer, "done", 4));
    post_xfer(xfer);
    for (stage_step(); !stage_count_notifications(); stage_step()) {
        if (script.frame_count)
            script_deliver(script_take(0));
        else
            script_complete(KVF_OK);
    }
    assert_true(memcmp(stage.ours, stage.theirs, NEIGHBOUR_BYTES) == 0);
    stage_settle();
    struct kvf_xfer_info info = describe_xfer(xfer);
    expect_ok(stage_finish(xfer));
    return info;
}

static const size_t mixed[BLOCKS] = {SMALL, LARGE, SMALL, LARGE, SMALL, LARGE, SMALL, LARGE};

static void a_new_protocol_moves_a_whole_request(void **state)
{
    (void)state;
    assert_int_equal(toy_open_conns, 2);
    assert_int_equal(write_blocks(mixed, BLOCKS).operations, 0);
}

static void the_next_protocols_resume_where_one_declined(void **state)
{
    (void)state;
    for (size_t zero_count = 0; zero_count < BLOCKS; zero_count++) {
        struct kvf_xfer_info info = write_blocks(mixed, zero_count);
        assert_int_equal(info.route, KVF_ROUTE_DIRECT);
        assert_int_equal(info.direct_bytes, (BLOCKS / 2 - zero_count / 2) * LARGE);
        expect_text(info.route_reason, "by script; no toy: a block is not zeros");
    }
}

static void a_child_request_falls_back_by_itself(void **state)
{
    (void)state;
    toy_min_block = LARGE;
    assert_int_equal(write_blocks(mixed, 4).direct_bytes, 2 * LARGE);
    toy_min_block = 0;
}

static void a_protocol_that_one_side_lacks_is_not_used(void **state)
{
    (void)state;
    reconnect_without(CAPABILITY_TOY_PROTOCOL);
    assert_int_equal(write_blocks(mixed, BLOCKS).direct_bytes, BLOCKS / 2 * LARGE);
    assert_int_equal(toy_open_conns, 0);
    reconnect_without(CAPABILITY_TOY_PROTOCOL | CAPABILITY_RMA);
    assert_int_equal(write_blocks(mixed, BLOCKS).route, KVF_ROUTE_RELAY);
}

/* Moves frames of full size, newest first. Returns whether the payload could be seen in one. */
static bool shows_payload(kvf_op op)
{
    unsigned char *source = op == KVF_READ ? stage.theirs : stage.ours;
    bool shows = false;
    fill_random(source, 64 * KIB, 1 + op);
    stage_settle();
    kvf_xfer *xfer = stage_post(op, 0, 64 * KIB, SMALL, NULL);
    for (; script.frame_count; stage_step()) {
        struct script_frame frame = script_take(script.frame_count - 1);
        shows |= memmem(frame.data, frame.length, source, 16) != NULL;
        script_deliver(frame);
    }
    expect_ok(stage_finish(xfer));
    assert_true(memcmp(stage.ours, stage.theirs, 64 * KIB) == 0);
    return shows;
}

static void frames_pass_the_filters_that_both_sides_have_in_any_order(void **state)
{
    (void)state;
    const uint64_t lacking[] = {0, CAPABILITY_CHECKSUM, CAPABILITY_MASK, FILTERS};
    for (size_t i = 0; i < COUNT_OF(lacking); i++) {
        reconnect_without(lacking[i]);
        assert_int_equal(shows_payload(KVF_READ), (lacking[i] & CAPABILITY_MASK) != 0);
        assert_int_equal(shows_payload(KVF_WRITE), (lacking[i] & CAPABILITY_MASK) != 0);
    }
}

static void a_frame_that_a_filter_refuses_ends_the_connection_and_moves_nothing(void **state)
{
    (void)state;
    for (int is_cut_short = 0; is_cut_short < 2; is_cut_short++) {
        reconnect_without(0);
        stage_settle();
        kvf_xfer *xfer = stage_post(KVF_WRITE, 0, SMALL, SMALL, NULL);
        if (is_cut_short)
            script.frames[0].length = 7;
        else
            script.frames[0].data[script.frames[0].length / 2] ^= 1;
        stage_deliver_all();
        expect_error(stage_finish(xfer), KVF_ERR_MISMATCH, is_cut_short ? "cut short" : "checksum");
        expect_nothing_moved(&stage);
    }
}

static void with_a_secret_no_capability_can_be_removed_on_the_way(void **state)
{
    stage_close(state);
    setenv("KVFERRY_SECRET", "0123456789abcdef0123456789abcdef", 1);
    stage_open(state);
    unsetenv("KVFERRY_SECRET");
    assert_false(shows_payload(KVF_READ));
    reconnect_without(CAPABILITY_MASK);
    kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
    stage_deliver_all();
    expect_error(stage_finish(xfer), KVF_ERR_MISMATCH, "KVFERRY_SECRET");
}

static void filters_work_over_real_transports(void **state)
{
    (void)state;
    for (int same_host = 0; same_host < 2; same_host++) {
        setenv("KVFERRY_SAME_HOST", same_host ? "1" : "0", 1);
        struct neighbours both = neighbours_open(make_agent("initiator", NULL, "TCP", NULL),
                                                 make_agent("target", NULL, "TCP", NULL));
        assert_int_equal(neighbours_move(&both, NULL).route,
                         same_host ? KVF_ROUTE_SHARED_MEMORY : KVF_ROUTE_RELAY);
        neighbours_close(&both);
    }
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: test_protocols PLUGIN_FILE\n");
        return 2;
    }
    stage_install_plugin(argv[1]);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_LOG_LEVEL", "ERROR", 1);
    const struct CMUnitTest tests[] = {
        STAGE_TEST(a_new_protocol_moves_a_whole_request),
        STAGE_TEST(the_next_protocols_resume_where_one_declined),
        STAGE_TEST(a_child_request_falls_back_by_itself),
        STAGE_TEST(a_protocol_that_one_side_lacks_is_not_used),
        STAGE_TEST(frames_pass_the_filters_that_both_sides_have_in_any_order),
        STAGE_TEST(a_frame_that_a_filter_refuses_ends_the_connection_and_moves_nothing),
        STAGE_TEST(with_a_secret_no_capability_can_be_removed_on_the_way),
        cmocka_unit_test(filters_work_over_real_transports),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    stage_remove_plugin();
    return failed != 0;
}
