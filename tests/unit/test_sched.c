/* The scheduler and the timer queue, which do no I/O. */
#include "support/testing.h"
#include "worker/sched.h"
#include "worker/timer.h"

#define BULK_BYTES UINT64_MAX

struct flow {
    struct sched_entry entry;
    uint64_t step_bytes, moved;
};

static void add_flow(struct sched *sched, struct flow *flow, kvf_priority priority, uint64_t size,
                     uint64_t step_bytes)
{
    *flow = (struct flow){.step_bytes = step_bytes};
    list_init(&flow->entry.node);
    sched_add(sched, &flow->entry, priority, size);
}

static struct flow *serve_one(struct sched *sched)
{
    struct sched_entry *entry = sched_next(sched, NULL);
    require(entry);
    struct flow *flow = CONTAINER_OF(entry, struct flow, entry);
    flow->moved += flow->step_bytes;
    sched_charge(sched, entry, flow->step_bytes);
    return flow;
}

static void serve(struct sched *sched, uint64_t bytes)
{
    for (uint64_t moved = 0; moved < bytes;)
        moved += serve_one(sched)->step_bytes;
}

static void equal_priorities_get_equal_bytes_whatever_their_step(void **state)
{
    (void)state;
    const uint64_t steps[] = {4 * KIB, 100 * KIB, 240 * KIB, 16 * MIB};
    struct flow flows[COUNT_OF(steps)];
    struct sched sched;
    sched_init(&sched);
    for (size_t i = 0; i < COUNT_OF(flows); i++)
        add_flow(&sched, &flows[i], KVF_PRIORITY_NORMAL, BULK_BYTES, steps[i]);
    serve(&sched, 4000 * MIB);
    for (size_t i = 0; i < COUNT_OF(flows); i++)
        assert_in_range(flows[i].moved, 984 * MIB, 1016 * MIB);
}

static void each_lower_priority_gets_about_a_sixteenth(void **state)
{
    (void)state;
    for (uint64_t step = 64 * KIB; step <= 16 * MIB; step *= 16) {
        struct flow high;
        struct flow normal;
        struct flow low;
        struct sched sched;
        sched_init(&sched);
        add_flow(&sched, &low, KVF_PRIORITY_LOW, BULK_BYTES, step);
        add_flow(&sched, &normal, KVF_PRIORITY_NORMAL, BULK_BYTES, step);
        add_flow(&sched, &high, KVF_PRIORITY_HIGH, BULK_BYTES, step);
        assert_ptr_equal(serve_one(&sched), &high);
        serve(&sched, 16000 * MIB);
        assert_in_range(normal.moved, 900 * MIB, 1100 * MIB);
        assert_in_range(low.moved, 900 * MIB, 1100 * MIB);
    }
}

static void tiny_steps_of_a_higher_priority_hold_up_a_lower_one_no_longer_than_frames(void **state)
{
    (void)state;
    struct flow high;
    struct flow low;
    struct sched sched;
    sched_init(&sched);
    add_flow(&sched, &low, KVF_PRIORITY_LOW, KIB, KIB);
    add_flow(&sched, &high, KVF_PRIORITY_HIGH, 256, 256);
    size_t steps = 0;
    while (serve_one(&sched) == &high)
        steps++;
    assert_in_range(steps, 15, 240);
}

static void short_requests_keep_their_order_and_alternate_with_bulk_ones(void **state)
{
    (void)state;
    static struct flow bulk[1000];
    struct flow shorts[3];
    struct sched sched;
    sched_init(&sched);
    for (size_t i = 0; i < COUNT_OF(bulk); i++)
        add_flow(&sched, &bulk[i], KVF_PRIORITY_NORMAL, BULK_BYTES, 256 * KIB);
    serve(&sched, 10 * MIB);
    for (size_t i = 0; i < COUNT_OF(shorts); i++)
        add_flow(&sched, &shorts[i], KVF_PRIORITY_NORMAL, 4 * KIB, 4 * KIB);
    for (size_t i = 0; i < COUNT_OF(shorts); i++) {
        assert_ptr_equal(serve_one(&sched), &shorts[i]);
        list_remove(&shorts[i].entry.node);
        assert_true(serve_one(&sched)->entry.is_bulk);
    }
}

static void passing_blocked_entries_visits_each_once(void **state)
{
    (void)state;
    uint64_t seed = 1;
    struct flow flows[40];
    struct sched sched;
    sched_init(&sched);
    assert_true(sched_is_empty(&sched));
    for (size_t i = 0; i < COUNT_OF(flows); i++)
        add_flow(&sched, &flows[i], (kvf_priority)((int)random_below(&seed, 3) - 1),
                 random_below(&seed, 2 * MIB), MIB);
    for (int round = 0; round < 200; round++) {
        uint64_t seen = 0;
        size_t visits = 0;
        for (struct sched_entry *entry = NULL; (entry = sched_next(&sched, entry)); visits++)
            seen |= UINT64_C(1) << (CONTAINER_OF(entry, struct flow, entry) - flows);
        assert_int_equal(visits, COUNT_OF(flows));
        assert_int_equal(seen, (UINT64_C(1) << COUNT_OF(flows)) - 1);
        serve_one(&sched);
    }
}

static struct timer timers[200];
static uint64_t due_ns[COUNT_OF(timers)]; /* 0: not set */
static uint64_t last_expired_ns;

static void expire(struct timer *timer)
{
    uint64_t *due = &due_ns[timer - timers];
    assert_in_range(*due, max_u64(last_expired_ns, 1), NEVER);
    last_expired_ns = *due;
    *due = 0;
}

static void timers_expire_in_order_however_they_are_set_and_cancelled(void **state)
{
    (void)state;
    struct timer_queue queue = {0};
    uint64_t seed = 2;
    uint64_t now_ns = 0;
    for (int round = 0; round < 20000; round++) {
        size_t index = random_below(&seed, COUNT_OF(timers));
        timers[index].expire = expire;
        due_ns[index] = random_below(&seed, 4) ? now_ns + 1 + random_below(&seed, 1000) : 0;
        if (due_ns[index])
            timer_set(&queue, &timers[index], due_ns[index]);
        else
            timer_cancel(&timers[index]);
        now_ns += random_below(&seed, 8);
        timer_queue_run(&queue, now_ns);

        uint64_t next_ns = NEVER;
        for (size_t i = 0; i < COUNT_OF(timers); i++) {
            require(timer_is_set(&timers[i]) == (due_ns[i] != 0));
            next_ns = min_u64(next_ns, due_ns[i] ? due_ns[i] : NEVER);
        }
        assert_int_equal(timer_queue_next_ns(&queue), next_ns);
        assert_true(next_ns > now_ns && last_expired_ns <= now_ns);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equal_priorities_get_equal_bytes_whatever_their_step),
        cmocka_unit_test(each_lower_priority_gets_about_a_sixteenth),
        cmocka_unit_test(tiny_steps_of_a_higher_priority_hold_up_a_lower_one_no_longer_than_frames),
        cmocka_unit_test(short_requests_keep_their_order_and_alternate_with_bulk_ones),
        cmocka_unit_test(passing_blocked_entries_visits_each_once),
        cmocka_unit_test(timers_expire_in_order_however_they_are_set_and_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
