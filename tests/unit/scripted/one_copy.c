/* The initiator's allocated memory, on a scripted transport that passes descriptors. Only the
 * initiator sends any, and the middle of the target's pool is all that is registered. */
#include "scripted/stage.h"

#include <unistd.h>

#define MARGIN (16 * KIB)
#define BYTES (64 * KIB)
#define TINY ((size_t)64) /* so that a COPY fills its frame */
#define SECRET 0xA5

static unsigned char *allocated;
static int passed[4];
static size_t passed_count;

static bool send_fd(void *channel, int fd)
{
    (void)channel;
    require(passed_count < COUNT_OF(passed));
    passed[passed_count++] = dup(fd);
    return true;
}

static int take_fd(void *channel)
{
    (void)channel;
    if (!passed_count)
        return -1;
    int fd = passed[0];
    memmove(passed, passed + 1, --passed_count * sizeof fd);
    return fd;
}

static bool is_this_process(void *channel)
{
    (void)channel;
    return true;
}

static int open_agents(void **state)
{
    (void)state;
    static struct kvf_carrier_ops transport;
    static struct kvf_backend_ops backend;
    transport = *script_backend.carrier;
    transport.send_fd = send_fd;
    transport.take_fd = take_fd;
    transport.is_this_process = is_this_process;
    backend = script_backend;
    backend.name = "PASSING";
    backend.carrier = &transport;
    offered_backend = &backend;
    script =
        (struct script){.traits = {.size = sizeof script.traits, .payload_bytes = KVF_MIN_PAYLOAD}};
    stage = neighbours_open(stage_agent("initiator", "PASSING"), stage_agent("target", "PASSING"));

    struct kvf_desc pool = block_at(stage.theirs, NEIGHBOUR_BYTES);
    expect_ok(kvf_memory_deregister(stage.target, KVF_MEM_DRAM, &pool, 1));
    register_block(stage.target, stage.theirs + MARGIN, BYTES);
    memset(stage.theirs, SECRET, NEIGHBOUR_BYTES);
    expect_ok(kvf_memory_allocate(BYTES, (void **)&allocated));
    register_block(stage.initiator, allocated, BYTES);
    return 0;
}

static int close_agents(void **state)
{
    expect_ok(kvf_memory_free(allocated));
    return stage_close(state);
}

static kvf_xfer *post_on_new_connection(kvf_op op)
{
    script_cut();
    stage_step();
    while (passed_count)
        close(take_fd(NULL));
    introduce(stage.target, stage.initiator);
    memset(allocated, OURS, BYTES);
    memset(stage.theirs + MARGIN, THEIRS, BYTES);
    kvf_xfer *xfer = make_split_xfer(stage.initiator, op, block_at(allocated, BYTES), "target",
                                     block_at(stage.theirs + MARGIN, BYTES), TINY);
    post_xfer(xfer);
    return xfer;
}

static void expect_both_ways_work(void)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        kvf_xfer *xfer = post_on_new_connection(op);
        stage_deliver_all();
        if (describe_xfer(xfer).route != KVF_ROUTE_MAPPED) {
            expect_text(describe_xfer(xfer).route_reason, "cannot map");
            expect_ok(stage_finish(xfer));
            skip(); /* this host has no guarded stores */
        }
        expect_ok(stage_finish(xfer));
        assert_memory_equal(allocated, stage.theirs + MARGIN, BYTES);
    }
}

/* Returns what the request came to, with that value added at that place of the first such message.
 * A value of zero instead cuts the message short there. */
static kvf_status run_damaged(kvf_op op, enum message_kind kind, size_t at, uint32_t value)
{
    kvf_xfer *xfer = post_on_new_connection(op);
    struct script_frame *frame = stage_advance_to(kind);
    if (at + sizeof value <= frame->length && value)
        store_u32(frame->data + at, load_u32(frame->data + at) + value);
    else if (at && at < frame->length)
        frame->length = at;
    /* A wrong epoch is rejected again and again, until a stall timeout. */
    for (int delivered = 0; script.frame_count && delivered < 200; delivered++) {
        script_deliver(script_take(0));
        stage_step();
    }
    assert_int_equal(count_bytes(stage.theirs, MARGIN, SECRET), MARGIN);
    assert_int_equal(count_bytes(stage.theirs + MARGIN + BYTES, MARGIN, SECRET), MARGIN);
    assert_int_equal(count_bytes(allocated, BYTES, SECRET), 0);
    return stage_finish(xfer);
}

static void a_damaged_message_reaches_nothing_outside_the_regions(void **state)
{
    (void)state;
    const enum message_kind kinds[] = {MESSAGE_OFFER, MESSAGE_MAPPED, MESSAGE_COPY};
    const uint32_t changes[] = {0, 1, UINT32_MAX, BYTES - 1, 1U << 18, 1U << 31};
    expect_both_ways_work();
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        size_t broken = 0;
        size_t end = HEADER_BYTES + (kinds[i] == MESSAGE_MAPPED ? 0 : 3 * COPY_ENTRY_BYTES);
        for (size_t at = 0; at < end; at += sizeof(uint32_t)) {
            for (size_t j = 0; j < 2 * COUNT_OF(changes); j++)
                broken += run_damaged(j % 2 ? KVF_WRITE : KVF_READ, kinds[i], at, changes[j / 2]) ==
                          KVF_ERR_MISMATCH;
        }
        assert_true(broken > 0);
    }
    expect_both_ways_work();
}

static void a_copy_beyond_either_region_is_refused(void **state)
{
    (void)state;
    const size_t first_block = HEADER_BYTES + COPY_ENTRY_BYTES;
    expect_both_ways_work();
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        assert_int_equal(run_damaged(op, MESSAGE_COPY, first_block, BYTES - 1), KVF_ERR_INVALID);
        assert_int_equal(run_damaged(op, MESSAGE_COPY, first_block + 8, BYTES - 1),
                         KVF_ERR_MISMATCH);
        assert_int_equal(run_damaged(op, MESSAGE_COPY, first_block, 0), KVF_ERR_MISMATCH);
    }
}

static void an_offer_of_another_length_leaves_the_request_to_frames(void **state)
{
    (void)state;
    assert_int_equal(run_damaged(KVF_READ, MESSAGE_OFFER, HEADER_BYTES + 8, BYTES), KVF_OK);
    assert_int_equal(count_bytes(allocated, BYTES, THEIRS), BYTES);
}

int test_one_copy(void)
{
#define ONE_COPY_TEST(test) cmocka_unit_test_setup_teardown(test, open_agents, close_agents)
    const struct CMUnitTest tests[] = {
        ONE_COPY_TEST(a_damaged_message_reaches_nothing_outside_the_regions),
        ONE_COPY_TEST(a_copy_beyond_either_region_is_refused),
        ONE_COPY_TEST(an_offer_of_another_length_leaves_the_request_to_frames),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
