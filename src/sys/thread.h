#ifndef KVF_SYS_THREAD_H
#define KVF_SYS_THREAD_H

#include <kvferry/kvferry.h>

#include <pthread.h>
#include <stdatomic.h>

/* The thread takes no signals, and runs on the process's CPUs rather than the caller's. */
kvf_status thread_start(const char *name, void *(*run)(void *), void *argument,
                        pthread_t *thread_out);

/* Sleeps while *word is `expected`, until the deadline at most. It may return early. */
void futex_wait(atomic_uint *word, unsigned expected, uint64_t deadline_ns);

/* Only the address is used, so the word may have been freed. */
void futex_wake(atomic_uint *word);

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
