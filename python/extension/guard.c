#include "guard.h"

#include <time.h>

enum {
    BACKOFF_NS = 20000
};

void guard_backoff(void)
{
    nanosleep(&(struct timespec){.tv_nsec = BACKOFF_NS}, NULL);
}

bool guard_lock(struct guard *guard)
{
    int state = GUARD_OPEN;
    while (!atomic_compare_exchange_strong(&guard->state, &state, GUARD_CLAIMED)) {
        if (state == GUARD_DESTROYED) {
            return false;
        }
        PyThreadState *thread = PyEval_SaveThread();
        guard_backoff();
        PyEval_RestoreThread(thread);
        state = GUARD_OPEN;
    }
    return true;
}
