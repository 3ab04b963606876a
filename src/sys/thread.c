#include "sys/thread.h"

#include "base/error.h"
#include "sys/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static cpu_set_t cpus_at_load;

/* Callers often pin themselves later, the main thread included. */
__attribute__((constructor)) static void remember_cpus(void)
{
    sched_getaffinity(0, sizeof cpus_at_load, &cpus_at_load);
}

static void process_cpus(cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    sched_getaffinity(getpid(), sizeof *cpus, cpus);
    CPU_OR(cpus, cpus, &cpus_at_load);
    /* A single CPU is a pin, not a budget. The kernel still applies the cpuset. */
    if (CPU_COUNT(cpus) <= 1)
        memset(cpus, 0xFF, sizeof *cpus);
}

unsigned thread_cpu_count(void)
{
    cpu_set_t cpus;
    process_cpus(&cpus);
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return (unsigned)(online > 0 && online < CPU_COUNT(&cpus) ? online : CPU_COUNT(&cpus));
}

kvf_status thread_start(const char *name, void *(*run)(void *), void *argument,
                        pthread_t *thread_out)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread_out, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot start a progress thread: %s", errno_text(error));

    cpu_set_t cpus;
    process_cpus(&cpus);
    error = pthread_setaffinity_np(*thread_out, sizeof cpus, &cpus);
    if (error)
        kvf_log(KVF_LOG_WARN, "a progress thread keeps its creator's CPUs: %s", errno_text(error));
    pthread_setname_np(*thread_out, name);
    return KVF_OK;
}

void futex_wait(atomic_uint *word, unsigned expected, uint64_t deadline_ns)
{
    struct timespec deadline = to_timespec(deadline_ns);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected,
            deadline_ns == NEVER ? NULL : &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
}

void futex_wake(atomic_uint *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}
