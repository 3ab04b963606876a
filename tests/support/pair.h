/* The usual fixture: an initiator here, a target elsewhere, and a registered pool on each. */
#ifndef KVF_TESTS_PAIR_H
#define KVF_TESTS_PAIR_H

#include "support/target.h"

/* Blocks that go in frames, and blocks that RMA would take. */
#define SMALL 512
#define LARGE (64 * KIB)

struct pair {
    const struct setup *setup;
    kvf_agent *agent;
    struct pool pool;
    struct target target;
};

extern const struct setup *pair_setup; /* set by main() */

int pair_open(void **state);
int pair_close(void **state);
#define PAIR_TEST(test) cmocka_unit_test_setup_teardown(test, pair_open, pair_close)

/* Skips the test where the target is the initiator itself. */
struct pair *pair_of_processes(void **state);

/* Whether the operation works on any block of the pool. An object is only written whole. */
static inline bool pair_can(const struct pair *pair, kvf_op op)
{
    return op == KVF_READ || pair->setup->memory[THERE] != POOL_OBJECT;
}

/* Skips the test where a WRITE of a part of the pool is impossible. */
struct pair *pair_that_writes_anywhere(void **state);

const struct pool *pair_pool(const struct pair *pair, enum end end);
struct kvf_desc pair_block(const struct pair *pair, enum end end, size_t offset, size_t length);
void pair_register(struct pair *pair, enum end end, size_t offset, size_t length);
kvf_status pair_deregister(struct pair *pair, enum end end, size_t offset, size_t length);

static inline enum end source_of(kvf_op op)
{
    return op == KVF_READ ? THERE : HERE;
}

static inline enum end destination_of(kvf_op op)
{
    return op == KVF_READ ? HERE : THERE;
}

/* Returns the view at `offset`, with `length` bytes of it up to date. */
const unsigned char *pair_look(const struct pair *pair, enum end end, size_t offset, size_t length);
size_t pair_count(const struct pair *pair, enum end end, size_t offset, size_t length, int value);
void expect_same_start(const struct pair *pair, size_t length);

/* Puts into the pool what was written into its view. */
void pair_store(const struct pair *pair, enum end end, size_t offset, size_t length);
void pair_fill(const struct pair *pair, enum end end, size_t offset, size_t length, int value);
void pair_fill_random(const struct pair *pair, enum end end, size_t length, uint64_t seed);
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
