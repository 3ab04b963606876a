#undef _FORTIFY_SOURCE /* it defines ppoll() inline */

#include "support/fake_clock.h"

#include "base/util.h"
#include "sys/clock.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define MAX_TIMER_FD 4096
#define READ_NS 200 /* what each read adds to a stopped clock, so that spinning ends */

/* Advancing the clock wakes no futex, so a timed wait returns this often, as if spuriously. */
#define FUTEX_SLICE_NS (10 * MILLISECOND)

static struct {
    int (*clock_gettime)(clockid_t, struct timespec *);
    int (*nanosleep)(const struct timespec *, struct timespec *);
    int (*ppoll)(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *);
    int (*timerfd_settime)(int, int, const struct itimerspec *, struct itimerspec *);
    long (*syscall)(long, ...);
} real;

static _Atomic uint64_t offset_ns;
static _Atomic uint64_t stopped_ns; /* stands for the real clock, unless it is 0 */
static _Thread_local bool skips_sleeps;

/* Descriptors that were timerfds once. One that has been closed since fails timerfd_gettime(). */
static pthread_mutex_t timers_lock = PTHREAD_MUTEX_INITIALIZER;
static bool was_timer[MAX_TIMER_FD];
static int timers_end;

static void find_next(const char *name, void *function_out)
{
    void *address = dlsym(RTLD_NEXT, name);
    if (!address)
        abort();
    memcpy(function_out, &address, sizeof address);
}

/* Other libraries' constructors can call us before ours has run. */
#define REAL(name) (real.name ? (void)0 : find_next(#name, (void *)&real.name), real.name)

/* Once there are threads, `real` is only read. */
__attribute__((constructor)) static void find_all(void)
{
    (void)REAL(clock_gettime);
    (void)REAL(nanosleep);
    (void)REAL(ppoll);
    (void)REAL(timerfd_settime);
    (void)REAL(syscall);
}

static uint64_t to_ns(struct timespec time)
{
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

/* At least 1, since zero disarms a timerfd. */
static uint64_t subtract(uint64_t ns, uint64_t less)
{
    return ns > less ? ns - less : 1;
}

static bool read_armed_timer(int fd, struct itimerspec *timer_out)
{
    return was_timer[fd] && timerfd_gettime(fd, timer_out) == 0 && to_ns(timer_out->it_value);
}

static uint64_t ns_until_next_timer(void)
{
    uint64_t ns = NEVER;
    pthread_mutex_lock(&timers_lock);
    for (int fd = 0; fd < timers_end; fd++) {
        struct itimerspec timer;
        if (read_armed_timer(fd, &timer))
            ns = min_u64(ns, to_ns(timer.it_value));
    }
    pthread_mutex_unlock(&timers_lock);
    return ns;
}

void fake_clock_advance(uint64_t ns)
{
    pthread_mutex_lock(&timers_lock);
    offset_ns += ns;
    for (int fd = 0; fd < timers_end; fd++) {
        struct itimerspec timer;
        if (!read_armed_timer(fd, &timer))
            continue;
        uint64_t left_ns = subtract(to_ns(timer.it_value), ns);
        timer.it_value = to_timespec(left_ns);
        REAL(timerfd_settime)(fd, 0, &timer, NULL);
        /* The kernel expires it in an interrupt, and the caller must find it expired. */
        if (left_ns == 1)
            poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 1);
    }
    pthread_mutex_unlock(&timers_lock);
}

void fake_clock_skip_sleeps(bool skip)
{
    skips_sleeps = skip;
}

void fake_clock_stop(void)
{
    stopped_ns = clock_ns() - offset_ns;
}

/* The parameters below have the C library's names, which the linter requires. */

int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    int result = REAL(clock_gettime)(clock_id, tp);
    if (result == 0 && clock_id == CLOCK_MONOTONIC)
        *tp = to_timespec((stopped_ns ? stopped_ns += READ_NS : to_ns(*tp)) + offset_ns);
    return result;
}

int nanosleep(const struct timespec *requested_time, struct timespec *remaining)
{
    if (!skips_sleeps)
        return REAL(nanosleep)(requested_time, remaining);
    fake_clock_advance(to_ns(*requested_time));
    return 0;
}

int ppoll(struct pollfd *fds, nfds_t nfds, const struct timespec *timeout, const sigset_t *ss)
{
    if (!skips_sleeps || !timeout)
        return REAL(ppoll)(fds, nfds, timeout, ss);
    uint64_t deadline = clock_ns() + to_ns(*timeout);
    for (;;) {
        int ready = REAL(ppoll)(fds, nfds, &(struct timespec){0}, ss);
        uint64_t now = clock_ns();
        if (ready || now >= deadline)
            return ready;
        fake_clock_advance(min_u64(deadline - now, ns_until_next_timer()));
    }
}

int timerfd_settime(int fd, int flags, const struct itimerspec *utmr, struct itimerspec *otmr)
{
    if (fd >= MAX_TIMER_FD)
        abort();
    pthread_mutex_lock(&timers_lock);
    struct itimerspec timer = *utmr;
    if ((flags & TFD_TIMER_ABSTIME) && to_ns(timer.it_value))
        timer.it_value = to_timespec(subtract(to_ns(timer.it_value), offset_ns));
    int result = REAL(timerfd_settime)(fd, flags, &timer, otmr);
    if (result == 0) {
        was_timer[fd] = true;
        timers_end = fd < timers_end ? timers_end : fd + 1;
    }
    pthread_mutex_unlock(&timers_lock);
    return result;
}

/* Like the C library's, it passes on six arguments, however many it was given. */
__attribute__((no_sanitize("address"))) long syscall(long sysno, ...)
{
    long args[6];
    va_list list;
    va_start(list, sysno);
    for (size_t i = 0; i < COUNT_OF(args); i++)
        args[i] = va_arg(list, long);
    va_end(list);

    struct timespec deadline;
    if (sysno == SYS_futex && (int)args[1] == FUTEX_WAIT_BITSET_PRIVATE && args[3]) {
        uint64_t ns = min_u64(to_ns(*(struct timespec *)args[3]), clock_ns() + FUTEX_SLICE_NS);
        deadline = to_timespec(subtract(ns, offset_ns));
        args[3] = (long)&deadline;
    }
    return REAL(syscall)(sysno, args[0], args[1], args[2], args[3], args[4], args[5]);
}
