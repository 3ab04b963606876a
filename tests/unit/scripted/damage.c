/* Damaged frames, in both directions. Only the middle of the target's pool is registered. */
#include "conn/frame.h"
#include "scripted/stage.h"

#include <sys/mman.h>

#define ROUNDS 2000
#define MARGIN (16 * KIB)
#define OPEN_BYTES (12 * KIB)
#define SECRET 0xA5

static uint64_t awkward_number(uint64_t *seed, uint64_t was)
{
    const uint64_t numbers[] = {0,          1,          was + 1,    was - 1,        was + SMALL,
                                2 * was,    OPEN_BYTES, UINT32_MAX, UINT64_MAX,     INT64_MAX,
                                -(was + 1), -SMALL,     1ULL << 28, OPEN_BYTES - 1, MARGIN};
    return numbers[random_below(seed, COUNT_OF(numbers))];
}

static void resize(struct script_frame *frame, size_t length)
{
    char *data = calloc(length, 1);
    require(data);
    memcpy(data, frame->data, min_u64(length, frame->length));
    free(frame->data);
    frame->data = data;
    frame->length = length;
}

/* Mostly in the header and the table, since any payload is a good one. */
static void damage(struct script_frame *frame, uint64_t *seed)
{
    size_t at = random_below(seed, min_u64(frame->length, HEADER_BYTES + 10 * ENTRY_BYTES));
    char *word = frame->data + at / 8 * 8;
    uint64_t how = random_below(seed, 8);
    if (how == 0) {
        resize(frame, 1 + random_below(seed, frame->length + 2 * HEADER_BYTES));
    } else if (how == 1) {
        store_u32(frame->data, (load_u32(frame->data) & ~0xFFU) | (uint32_t)random_below(seed, 7) |
                                   (uint32_t)random_below(seed, 2) * MESSAGE_WELCOME);
    } else if (how == 2) {
        store_u32(frame->data + 4, (uint32_t)awkward_number(seed, load_u32(frame->data + 4)));
    } else if (how == 3 || word + 8 > frame->data + frame->length) {
        ((unsigned char *)frame->data)[at] ^= (unsigned char)(1U << random_below(seed, 8));
    } else {
        store_u64(word, awkward_number(seed, load_u64(word)));
    }
}

static void deliver_with_damage(uint64_t *seed)
{
    for (int delivered = 0; script.frame_count && delivered < 60; delivered++) {
        struct script_frame frame = script_take(0);
        if (random_below(seed, 30) == 0) {
            struct script_frame twin = frame;
            twin.data = malloc(frame.length);
            require(twin.data);
            memcpy(twin.data, frame.data, frame.length);
            script_deliver(twin);
        }
        if (random_below(seed, 6) == 0)
            damage(&frame, seed);
        script_deliver(frame);
        stage_step();
    }
}

static void expect_margins(const unsigned char *pool, int value)
{
    assert_int_equal(count_bytes(pool, MARGIN, value), MARGIN);
    assert_int_equal(count_bytes(pool + MARGIN + OPEN_BYTES, MARGIN, value), MARGIN);
}

static void damaged_frames_reach_nothing_outside_the_request_or_the_region(void **state)
{
    (void)state;
    struct kvf_desc pool = block_at(stage.theirs, NEIGHBOUR_BYTES);
    expect_ok(kvf_memory_deregister(stage.target, KVF_MEM_DRAM, &pool, 1));
    register_block(stage.target, stage.theirs + MARGIN, OPEN_BYTES);
    memset(stage.theirs, SECRET, NEIGHBOUR_BYTES);

    size_t succeeded = 0;
    size_t refused = 0;
    size_t broken = 0;
    for (uint64_t round = 0, seed = 3; round <= ROUNDS; round++) {
        script_cut();
        stage_step();
        introduce(stage.target, stage.initiator);
        memset(stage.ours + MARGIN, OURS, OPEN_BYTES);
        memset(stage.theirs + MARGIN, THEIRS, OPEN_BYTES);
        kvf_xfer *xfer =
            stage_post(round % 2 ? KVF_WRITE : KVF_READ, MARGIN, OPEN_BYTES, SMALL, "done");
        if (round < ROUNDS)
            deliver_with_damage(&seed);
        else
            stage_deliver_all();
        kvf_status status = stage_finish(xfer);
        assert_true(round < ROUNDS || status == KVF_OK);
        succeeded += status == KVF_OK;
        refused += status == KVF_ERR_INVALID || status == KVF_ERR_NOT_FOUND;
        broken += status == KVF_ERR_MISMATCH;
        stage_count_notifications();

        expect_margins(stage.ours, OURS);
        expect_margins(stage.theirs, SECRET);
        assert_null(memmem(stage.ours + MARGIN, OPEN_BYTES, stage.theirs, 4));
    }
    assert_true(succeeded > ROUNDS / 50 && refused > ROUNDS / 50 && broken > ROUNDS / 50);
}

/* The initiator would refuse this itself, so it is a READ that is turned into a WRITE. */
static void the_target_refuses_a_write_to_read_only_memory(void **state)
{
    (void)state;
    char *zeros = mmap(NULL, SMALL, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(zeros != MAP_FAILED);
    register_block(stage.target, zeros, SMALL);
    introduce(stage.target, stage.initiator);
    kvf_xfer *xfer = make_xfer(stage.initiator, KVF_READ, block_at(stage.ours, SMALL), "target",
                               block_at(zeros, SMALL));
    post_xfer(xfer);
    stage_step();

    struct script_frame frame = script_take(0);
    struct header header = header_load(frame.data);
    header.kind = MESSAGE_WRITE;
    resize(&frame, payload_offset(header.count) + SMALL);
    header_store(frame.data, &header);
    script_deliver(frame);
    stage_deliver_all();
    expect_error(stage_finish(xfer), KVF_ERR_INVALID, "refused a block that is read-only");
    munmap(zeros, SMALL);
}

static void another_version_is_refused_by_name(void **state)
{
    (void)state;
    const enum message_kind kinds[] = {MESSAGE_HELLO, MESSAGE_WELCOME};
    for (size_t i = 0; i < 2 * COUNT_OF(kinds); i++) {
        script_cut();
        stage_step();
        kvf_xfer *xfer = stage_post(KVF_READ, 0, SMALL, SMALL, NULL);
        struct script_frame *frame = stage_advance_to(kinds[i / 2]);
        struct header header = header_load(frame->data);
        header.code = i % 2 ? WIRE_VERSION + 1 : WIRE_VERSION - 1;
        header_store(frame->data, &header);
        stage_deliver_all();
        expect_error(stage_finish(xfer), KVF_ERR_MISMATCH, i % 2 ? "too new" : "too old");
        expect_text(kvf_last_error(), i / 2 ? "peer's wire version" : "initiator's wire version");
    }
}

int test_damage(void)
{
    const struct CMUnitTest tests[] = {
        STAGE_TEST(damaged_frames_reach_nothing_outside_the_request_or_the_region),
        STAGE_TEST(the_target_refuses_a_write_to_read_only_memory),
        STAGE_TEST(another_version_is_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
