/* When a thread moves, on a made-up machine where an address is the number of its node. */
#include "support/testing.h"
#include "sys/clock.h"
#include "sys/cpus.h"
#include "worker/placement.h"

static int nodes[] = {0, 1, NO_NODE};
static int moved_to;
static unsigned moves, looks;
static uint64_t now_ns;

int node_of_memory(const void *address)
{
    looks++;
    return *(const int *)address;
}

bool move_to_node(int node)
{
    moves++;
    moved_to = node;
    return true;
}

static struct placement begin(bool is_wanted, int devices_node)
{
    moves = looks = 0;
    struct placement placement = placement_for(is_wanted, devices_node);
    placement_begin(&placement);
    return placement;
}

/* For a second, from `count` of the nodes in turn. */
static void copy_from(struct placement *placement, size_t first, size_t count)
{
    for (size_t i = 0; i < 1000; i++, now_ns += MILLISECOND)
        placement_follow(placement, &nodes[first + i / 10 % count], now_ns);
}

static void a_thread_starts_near_its_devices_and_follows_its_memory(void **state)
{
    (void)state;
    struct placement placement = begin(true, 1);
    assert_int_equal(moved_to, 1);
    copy_from(&placement, 1, 1);
    assert_int_equal(moves, 1);
    assert_in_range(looks, 1, 200);
    copy_from(&placement, 0, 1);
    assert_int_equal(moves, 2);
    assert_int_equal(moved_to, 0);
}

static void interleaved_or_unknown_memory_moves_no_thread(void **state)
{
    (void)state;
    struct placement placement = begin(true, NO_NODE);
    copy_from(&placement, 0, 2);
    copy_from(&placement, 2, 1);
    assert_int_equal(moves, 0);
}

static void unwanted_it_neither_looks_nor_moves(void **state)
{
    (void)state;
    struct placement placement = begin(false, 1);
    copy_from(&placement, 0, 1);
    assert_int_equal(moves + looks, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_thread_starts_near_its_devices_and_follows_its_memory),
        cmocka_unit_test(interleaved_or_unknown_memory_moves_no_thread),
        cmocka_unit_test(unwanted_it_neither_looks_nor_moves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
