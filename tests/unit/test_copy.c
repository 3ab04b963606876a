/* Gathering and scattering at any length and alignment, against memcpy. */
#include "device/host/guard.h"
#include "support/testing.h"

#define POOL (256 * KIB)
#define MAX_SPANS 12

static _Alignas(4096) char pool[POOL], frame[POOL], expected[POOL];

/* Mostly beside a size at which the copy changes its method. */
static size_t random_length(uint64_t *seed)
{
    static const size_t edges[] = {3, 64, 128, 256, 320, 2048, 4096, 4160, 8192, 16384};
    if (random_below(seed, 4) == 0)
        return 1 + random_below(seed, 16 * KIB);
    return edges[random_below(seed, COUNT_OF(edges))] - 2 + random_below(seed, 5);
}

static size_t random_spans(uint64_t *seed, struct span *spans)
{
    size_t count = random_below(seed, MAX_SPANS + 1);
    for (size_t i = 0, at = 0; i < count; at += spans[i++].length) {
        at += random_below(seed, 2 * CACHE_LINE);
        spans[i] = (struct span){pool + at, random_length(seed) + (count == 1 ? 90 * KIB : 0)};
    }
    return count;
}

static void check_copier(const struct copier *copier)
{
    for (uint64_t round = 0, seed = 1; round < 600; round++) {
        enum copy_kind kind = round % 4;
        bool gathering = kind == GATHER_CACHED || kind == GATHER_STREAMING;
        char *destination = gathering ? frame : pool;
        struct span spans[MAX_SPANS];
        size_t count = random_spans(&seed, spans);
        char *start = frame + random_below(&seed, 2 * CACHE_LINE);
        fill_random(gathering ? pool : frame, POOL, round);
        memset(destination, 0, POOL);
        memset(expected, 0, POOL);

        char *packed = start;
        for (size_t i = 0; i < count; packed += spans[i++].length)
            memcpy(expected + ((gathering ? packed : spans[i].data) - destination),
                   gathering ? spans[i].data : packed, spans[i].length);
        copier->copy(kind, start, spans, count);
        if (memcmp(destination, expected, POOL) != 0)
            fail_msg("%s differs in round %d", copier->name, (int)round);
    }
}

static void gathering_and_scattering_change_what_memcpy_would(void **state)
{
    (void)state;
    for (const struct copier *copier = copiers; copier->name; copier++) {
        if (copier->is_usable())
            check_copier(copier);
        else
            print_message("this processor lacks %s\n", copier->name);
    }
}

static void check_block_copier(const struct copier *copier, bool is_guarded)
{
    atomic_uint_least64_t word = 1;
    const struct thread_guard guard = {{&word, 1}, &(uint64_t){0}};
    for (uint64_t round = 0, seed = 2; round < 300; round++) {
        struct block_list blocks;
        blocks.count = random_spans(&seed, blocks.from);
        word = is_guarded && round % 3 == 0 ? 2 : 1;
        fill_random(pool, POOL, round);
        memset(frame, 0, POOL);
        memset(expected, 0, POOL);
        for (size_t i = blocks.count, at = 0; i--; at += blocks.from[i].length) {
            at += random_below(&seed, CACHE_LINE);
            blocks.to[i] = frame + at;
            if (word == 1)
                memcpy(expected + at, blocks.from[i].data, blocks.from[i].length);
        }
        copier->copy_blocks(&blocks, round & 1, is_guarded ? &guard : NULL);
        if (memcmp(frame, expected, POOL) != 0)
            fail_msg("%s differs in round %d", copier->name, (int)round);
    }
}

static void blocks_are_copied_unless_their_guard_has_changed(void **state)
{
    (void)state;
    for (const struct copier *copier = copiers; copier->name; copier++) {
        if (copier->is_usable())
            check_block_copier(copier, false);
        if (copier->is_usable() && copier->can_guard)
            check_block_copier(copier, true);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gathering_and_scattering_change_what_memcpy_would),
        cmocka_unit_test(blocks_are_copied_unless_their_guard_has_changed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
