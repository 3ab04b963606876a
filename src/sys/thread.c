#include "sys/thread.h"

#include "base/error.h"
#include "sys/clock.h"
#include "sys/cpus.h"

#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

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
