/* The shared-memory ring, against a queue of lengths. */
#include "backends/same_host/ring.h"
#include "support/testing.h"

#include <sys/mman.h>

#define MAX_FRAME_BYTES KVF_FRAME_BYTES(RING_PAYLOAD)
#define MAX_QUEUED (RING_BYTES / CACHE_LINE)

static struct ring_memory memory;
static struct ring_writer writer;
static struct ring_reader reader;
static size_t lengths[MAX_QUEUED];
static size_t sent, received;
static size_t furthest; /* how far into the ring any frame has reached */

static int reset(void **state)
{
    (void)state;
    memset(&memory, 0, sizeof memory);
    writer = (struct ring_writer){.memory = &memory};
    reader = (struct ring_reader){.memory = &memory};
    sent = received = furthest = 0;
    return 0;
}

static int filler_of(size_t number)
{
    return (int)(number % 255) + 1;
}

/* A length of zero leaves the room unused, and scribbled on. */
static bool send_frame(size_t capacity, size_t length)
{
    char *frame = ring_reserve(&writer, capacity);
    if (!frame)
        return false;
    const char *records = writer.memory->records;
    require((uintptr_t)frame % CACHE_LINE == 0 && frame + capacity <= records + RING_BYTES);
    frame[capacity - 1] = 0;
    if (length) {
        furthest = max_u64(furthest, (size_t)(frame - records) + length);
        memset(frame, filler_of(sent), length);
        lengths[sent++ % MAX_QUEUED] = length;
        ring_commit(&writer, length);
    }
    return true;
}

static void receive_frame(void)
{
    struct kvf_bytes frame = {NULL, 0};
    assert_int_equal(ring_has_frames(&reader), received < sent);
    assert_int_equal(ring_peek(&reader, &frame), received < sent ? RING_FRAME : RING_EMPTY);
    if (received == sent)
        return;
    assert_int_equal(frame.length, lengths[received % MAX_QUEUED]);
    assert_int_equal(count_bytes(frame.data, frame.length, filler_of(received++)), frame.length);
    ring_release(&reader);
}

static void frames_come_out_as_they_went_in(void **state)
{
    (void)state;
    size_t times_full = 0;
    for (uint64_t phase = 0, seed = 1; phase < 60; phase++) {
        size_t longest = phase % 3 ? MAX_FRAME_BYTES : 20 * KIB;
        uint64_t writers_share = 2 + random_below(&seed, 7);
        for (int step = 0; step < 400; step++) {
            size_t length = random_below(&seed, 20) ? 1 + random_below(&seed, longest) : 0;
            if (random_below(&seed, 10) >= writers_share) {
                if (step % 2)
                    ring_time_poll(&reader);
                receive_frame();
            } else if (!send_frame(length && step % 2 ? length : MAX_FRAME_BYTES, length)) {
                times_full++;
                assert_false(ring_was_drained(&writer));
                require(received < sent);
                receive_frame();
                assert_true(ring_was_drained(&writer));
            }
        }
    }
    while (received < sent)
        receive_frame();
    assert_true(times_full > 100 && writer.written > 100 * RING_BYTES);
}

static void short_frames_keep_to_the_beginning_while_the_reader_keeps_up(void **state)
{
    (void)state;
    for (uint64_t round = 0, seed = 2; round < 5000; round++) {
        for (int i = 0; i < 3; i++)
            require(send_frame(MAX_FRAME_BYTES, 1 + random_below(&seed, 4 * KIB)));
        while (received < sent)
            receive_frame();
    }
    assert_in_range(furthest, 1, RING_BYTES / 4);

    while (send_frame(4 * KIB, 4 * KIB)) {
    }
    while (received < sent)
        receive_frame();
    while (send_frame(MAX_FRAME_BYTES, RING_PAYLOAD)) {
    }
    assert_true(sent - received >= RING_WINDOW);
}

static void whatever_the_other_side_writes_a_frame_lies_within_the_ring(void **state)
{
    const uint32_t values[] = {
        0,         1, 64, RING_BYTES - 64, RING_BYTES - 63, RING_BYTES, INT32_MAX, UINT32_MAX - 1,
        UINT32_MAX};
    size_t damaged = 0;
    reset(state);
    for (uint64_t round = 0, seed = 3; round < 20000; round++) {
        uint64_t position = random_below(&seed, 3 * RING_BYTES / CACHE_LINE) * CACHE_LINE;
        reader = (struct ring_reader){&memory, position, position, 0};
        memory.written = position + values[random_below(&seed, COUNT_OF(values))];
        memcpy(memory.records, &values[random_below(&seed, COUNT_OF(values))], sizeof values[0]);
        memcpy(memory.records + position % RING_BYTES,
               &values[random_below(&seed, COUNT_OF(values))], sizeof values[0]);
        struct kvf_bytes frame = {memory.records, 0};
        damaged += ring_peek(&reader, &frame) == RING_DAMAGED;
        size_t start = (size_t)((const char *)frame.data - memory.records);
        assert_true(start <= RING_BYTES && frame.length <= RING_BYTES - start);
    }
    assert_in_range(damaged, 1000, 19000);
}

static void freeing_pages_keeps_every_unread_frame(void **state)
{
    reset(state);
    struct ring_memory *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED);
    writer.memory = reader.memory = shared;
    for (uint64_t step = 0, seed = 4; step < 2000; step++) {
        size_t length = 1 + random_below(&seed, step % 400 < 200 ? MAX_FRAME_BYTES : 6 * KIB);
        if (random_below(&seed, 2) || !send_frame(length, length))
            receive_frame();
        if (step % 3 == 0)
            ring_free_pages(&writer);
        if (step % 5 == 0)
            ring_unmap_pages(&reader);
    }
    while (received < sent)
        receive_frame();

    /* A reader that lies frees no more than the records. */
    memset(shared->records, 1, RING_BYTES);
    shared->read = writer.written + 1;
    ring_free_pages(&writer);
    assert_int_equal(shared->written, writer.written);
    assert_true(count_bytes(shared->records, RING_BYTES, 0) > RING_BYTES - 256 * KIB);
    munmap(shared, sizeof *shared);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(frames_come_out_as_they_went_in, reset),
        cmocka_unit_test_setup(short_frames_keep_to_the_beginning_while_the_reader_keeps_up, reset),
        cmocka_unit_test(freeing_pages_keeps_every_unread_frame),
        cmocka_unit_test(whatever_the_other_side_writes_a_frame_lies_within_the_ring),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
