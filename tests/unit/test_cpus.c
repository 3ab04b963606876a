/* What this machine's kernel says of its CPUs and nodes. */
#include "support/testing.h"
#include "sys/cpus.h"

#include <unistd.h>

static void a_pinned_thread_counts_the_whole_process(void **state)
{
    (void)state;
    unsigned before = process_cpu_count();
    assert_in_range(before, 1, sysconf(_SC_NPROCESSORS_ONLN));
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    require(sched_setaffinity(0, sizeof one, &one) == 0);
    assert_int_equal(process_cpu_count(), before);
}

static void a_thread_moves_to_the_node_of_its_memory(void **state)
{
    (void)state;
    assert_int_equal(node_of_memory(NULL), NO_NODE);
    assert_int_equal(node_of_devices("lo,no-such-nic:1,10.0.0.1"), NO_NODE);
    assert_false(move_to_node(100000));

    int node = node_of_memory(&state);
    if (node == NO_NODE)
        skip(); /* containers deny move_pages() */
    assert_true(move_to_node(node));
    unsigned running_on = 0;
    require(getcpu(NULL, &running_on) == 0);
    assert_int_equal(running_on, node);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pinned_thread_counts_the_whole_process),
        cmocka_unit_test(a_thread_moves_to_the_node_of_its_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
