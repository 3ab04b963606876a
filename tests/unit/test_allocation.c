/* Posting and polling allocate nothing, on any of the initiator's threads. */
#include "support/pair.h"

#include <stdatomic.h>

#define ROUNDS 100

static atomic_size_t allocations;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): theirs, not ours */
#ifdef __SANITIZE_ADDRESS__
void __sanitizer_malloc_hook(const volatile void *memory, size_t bytes);
void __sanitizer_malloc_hook(const volatile void *memory, size_t bytes)
{
    (void)memory;
    (void)bytes;
    allocations++;
}
#endif
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static size_t count_over_rounds(kvf_xfer *const *xfers, size_t count, int rounds)
{
    size_t before = allocations;
    for (int round = 0; round < rounds; round++) {
        for (size_t i = 0; i < count; i++) {
            post_xfer(xfers[i]);
            while (round % 2 && kvf_xfer_test(xfers[i]) == KVF_IN_PROGRESS) {
            }
            expect_ok(kvf_xfer_wait(xfers[i], TEST_TIMEOUT_MS));
        }
    }
    return allocations - before;
}

static void posting_and_polling_allocate_nothing(void **state)
{
    struct pair *pair = *state;
    if (!allocations)
        skip(); /* only AddressSanitizer counts */
    kvf_xfer *xfers[] = {pair_xfer(pair, KVF_READ, 0, SMALL, SMALL),
                         pair_xfer(pair, KVF_WRITE, 0, SMALL, SMALL),
                         pair_xfer(pair, KVF_READ, 0, 2 * MIB, SMALL),
                         pair_xfer(pair, KVF_WRITE, 0, 2 * MIB, LARGE)};
    expect_ok(kvf_xfer_set_notification(xfers[1], "done", 4));
    count_over_rounds(xfers, COUNT_OF(xfers), 2);
    /* A network's frame buffers are made on first need, and kept. */
    size_t most = pair->setup->small_route == KVF_ROUTE_RELAY ? ROUNDS / 4 : 0;
    assert_in_range(count_over_rounds(xfers, COUNT_OF(xfers), ROUNDS), 0, most);
    for (size_t i = 0; i < COUNT_OF(xfers); i++)
        expect_ok(kvf_xfer_destroy(xfers[i]));
}

int main(int argc, char **argv)
{
    target_serve_if_asked(argc, argv);
    const struct CMUnitTest tests[] = {PAIR_TEST(posting_and_polling_allocate_nothing)};
    int failed = argc < 2;
    for (int i = 1; i < argc; i++) {
        pair_setup = setup_named(argv[i]);
        require(pair_setup);
        failed += cmocka_run_group_tests_name(argv[i], tests, NULL, NULL);
    }
    return failed != 0;
}
