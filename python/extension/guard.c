#include "guard.h"

#include <time.h>

enum {
    PAUSE_NS = 20000
};

void guard_pause(void)
{
    nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS}, NULL);
}

bool guard_claim(struct guard *guard)
{
    int state = GUARD_OPEN;
    while (!atomic_compare_exchange_strong(&guard->state, &state, GUARD_CLAIMED)) {
        if (state == GUARD_DESTROYED) {
            return false;
        }
        PyThreadState *thread = PyEval_SaveThread();
        guard_pause();
        PyEval_RestoreThread(thread);
        state = GUARD_OPEN;
    }
    return true;
}
