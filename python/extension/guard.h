/* Keeps a library handle from being destroyed while another thread is inside a call on it.
 *
 * guard_enter() and guard_lock() need the GIL, which orders them. The others must not wait for
 * it: at exit, a daemon thread never gets it back. */
#ifndef KVFERRY_PYTHON_GUARD_H
#define KVFERRY_PYTHON_GUARD_H

#include "limited_api.h"

#include <stdatomic.h>

enum guard_state {
    GUARD_OPEN,
    GUARD_CLAIMED,
    GUARD_DESTROYED,
};

struct guard {
    atomic_int state;
    atomic_int users;
};

static inline void guard_init(struct guard *guard)
{
    atomic_init(&guard->state, GUARD_OPEN);
    atomic_init(&guard->users, 0);
}

/* False once destruction has begun. */
static inline bool guard_enter(struct guard *guard)
{
    if (atomic_load(&guard->state) != GUARD_OPEN) {
        return false;
    }
    atomic_fetch_add(&guard->users, 1);
    return true;
}

static inline void guard_leave(struct guard *guard)
{
    atomic_fetch_sub(&guard->users, 1);
}

static inline bool guard_in_use(struct guard *guard)
{
    return atomic_load(&guard->users) != 0;
}

/* Turns new users away and makes the caller the one to destroy the handle. False when it is
 * already destroyed. Waits while another thread holds the lock. */
bool guard_lock(struct guard *guard);

/* Ends guard_lock(). A handle that was not destroyed is open again. */
static inline void guard_unlock(struct guard *guard, bool destroyed)
{
    atomic_store(&guard->state, destroyed ? GUARD_DESTROYED : GUARD_OPEN);
}

/* Sleeps briefly, so that the handle's other users can leave. Call it without the GIL. */
void guard_backoff(void);

#endif
