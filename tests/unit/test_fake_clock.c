/* The library's waits follow the fake clock. One that did not would outlast the test's timeout. */
#include "support/fake_clock.h"
#include "support/testing.h"
#include "sys/clock.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define DAY_MS (INT64_C(24) * 3600 * 1000)
#define DAY_NS (DAY_MS * MILLISECOND)

static int start_timer(int flags, uint64_t ns)
{
    int fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    require(timerfd_settime(fd, flags, &(struct itimerspec){.it_value = to_timespec(ns)}, NULL) ==
            0);
    return fd;
}

static bool has_expired(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}

static void relative_and_absolute_timers_expire_when_it_passes_them(void **state)
{
    (void)state;
    fake_clock_advance(10 * DAY_NS);
    int relative = start_timer(0, 2 * DAY_NS);
    int absolute = start_timer(TFD_TIMER_ABSTIME, clock_ns() + 2 * DAY_NS);
    fake_clock_advance(DAY_NS);
    assert_false(has_expired(relative) || has_expired(absolute));
    fake_clock_advance(DAY_NS);
    assert_true(has_expired(relative) && has_expired(absolute));
    close(relative);
    close(absolute);
}

static void a_skipped_sleep_ends_at_the_first_timer(void **state)
{
    (void)state;
    uint64_t start = clock_ns();
    struct pollfd timer = {.fd = start_timer(0, 2 * DAY_NS), .events = POLLIN};
    struct timespec timeout = to_timespec(10 * DAY_NS);
    fake_clock_skip_sleeps(true);
    sleep_ms(DAY_MS);
    assert_int_equal(ppoll(&timer, 1, &timeout, NULL), 1);
    fake_clock_skip_sleeps(false);
    assert_int_equal((clock_ns() - start) / DAY_NS, 2);
    close(timer.fd);
}

static atomic_bool has_returned;

static void *advance_until_returned(void *unused)
{
    for (; !has_returned; sleep_ms(1))
        fake_clock_advance(DAY_NS / 20);
    return unused;
}

static void a_sleeping_call_times_out_when_another_thread_advances_it(void **state)
{
    (void)state;
    kvf_agent *agent = make_agent("sleeper", NULL, "TCP", NULL);
    pthread_t thread;
    require(pthread_create(&thread, NULL, advance_until_returned, NULL) == 0);
    uint64_t start = clock_ns();
    struct kvf_notification *none = NULL;
    kvf_status status = kvf_notification_receive(agent, DAY_MS, &none);
    has_returned = true;
    pthread_join(thread, NULL);
    assert_int_equal(status, KVF_IN_PROGRESS);
    assert_true(clock_ns() - start >= DAY_NS);
    kvf_agent_destroy(agent);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(relative_and_absolute_timers_expire_when_it_passes_them),
        cmocka_unit_test(a_skipped_sleep_ends_at_the_first_timer),
        cmocka_unit_test(a_sleeping_call_times_out_when_another_thread_advances_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
