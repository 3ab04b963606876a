/* Gathering and scattering at any length and alignment, against memcpy. */
#include "device/host/copy.h"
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

static void a_block_may_overlap_its_copy(void **state)
{
    (void)state;
    const size_t used = 64 * KIB;
    for (uint64_t round = 0, seed = 2; round < 1000; round++) {
        size_t length = random_length(&seed);
        size_t from = random_below(&seed, 2 * length);
        size_t to = random_below(&seed, 2 * length);
        fill_random(pool, used, round);
        memcpy(expected, pool, used);
        memmove(expected + to, expected + from, length);
        copy_block(pool + to, pool + from, length, round & 1);
        assert_true(memcmp(pool, expected, used) == 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gathering_and_scattering_change_what_memcpy_would),
        cmocka_unit_test(a_block_may_overlap_its_copy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
