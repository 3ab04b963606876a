/* splice() and libcurl's TLS raise SIGPIPE when the other side has hung up. Our own threads block
 * all signals, and these calls keep SIGPIPE from the application's threads. */
#ifndef KVF_SYS_PIPE_SIGNAL_H
#define KVF_SYS_PIPE_SIGNAL_H

#include <signal.h>
#include <stdbool.h>
#include <time.h>

static inline sigset_t pipe_signal_alone(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

/* Blocks SIGPIPE. Returns whether it was blocked already; pass that to pipe_signal_discard(). */
static inline bool pipe_signal_hold(void)
{
    sigset_t set = pipe_signal_alone();
    sigset_t before;
    pthread_sigmask(SIG_BLOCK, &set, &before);
    return sigismember(&before, SIGPIPE);
}

static inline void pipe_signal_discard(bool was_blocked)
{
    if (was_blocked)
        return;
    sigset_t set = pipe_signal_alone();
    sigtimedwait(&set, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

#endif
