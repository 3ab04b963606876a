/* The usual fixture: an initiator here, a target elsewhere, and a registered pool on each. */
#ifndef KVF_TESTS_PAIR_H
#define KVF_TESTS_PAIR_H

#include "support/target.h"

/* Blocks that go in frames, and blocks that hardware would take. */
#define SMALL 512
#define LARGE (64 * KIB)

struct pair {
    const struct setup *setup;
    kvf_agent *agent;
    unsigned char *memory;
    struct target target;
};

extern const struct setup *pair_setup; /* set by main() */

int pair_open(void **state);
int pair_close(void **state);
#define PAIR_TEST(test) cmocka_unit_test_setup_teardown(test, pair_open, pair_close)

/* Skips the test where the target is the initiator itself. */
struct pair *pair_of_processes(void **state);

void pair_refill(struct pair *pair);
struct target pair_add_target(struct pair *pair, const char *name);

/* `length` bytes at the same offset on both sides, as unmerged blocks of `block` bytes. */
kvf_xfer *pair_xfer(struct pair *pair, kvf_op op, size_t offset, size_t length, size_t block);
kvf_status pair_move(struct pair *pair, kvf_op op, size_t offset, size_t length, size_t block);
void expect_route(const struct pair *pair, kvf_xfer *xfer, size_t longest_block);

/* Lets the initiator work for a while, even without threads. It must receive nothing. */
void pair_idle(struct pair *pair, int milliseconds);

void expect_message(struct pair *pair, const void *message, size_t length);
void expect_no_message(struct pair *pair);

#endif
