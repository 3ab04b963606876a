#include "core/watch.h"

#include "core/xfer.h"

#include <stdlib.h>

void watches_init(struct watches *watches)
{
    *watches = (struct watches){.lock = PTHREAD_MUTEX_INITIALIZER};
}

void watches_destroy(struct watches *watches)
{
    free(watches->tags);
    pthread_mutex_destroy(&watches->lock);
}

static uint64_t *tag_at(const struct watches *watches, size_t position)
{
    return &watches->tags[(watches->first + position) & (watches->capacity - 1)];
}

static kvf_status reserve(struct watches *watches)
{
    if (watches->reserved == watches->capacity) {
        size_t capacity = max_u64(2 * watches->capacity, 64);
        uint64_t *tags = calloc(capacity, sizeof *tags);
        if (!tags)
            return FAIL_NO_MEMORY("a watch");
        for (size_t i = 0; i < watches->ended; i++)
            tags[i] = *tag_at(watches, i);
        free(watches->tags);
        watches->tags = tags;
        watches->capacity = capacity;
        watches->first = 0;
    }
    watches->reserved++;
    return KVF_OK;
}

void watches_report(struct watches *watches, uint64_t tag)
{
    pthread_mutex_lock(&watches->lock);
    assert(watches->ended < watches->reserved);
    *tag_at(watches, watches->ended++) = tag;
    pthread_mutex_unlock(&watches->lock);
}

/* Returns false if the request is not running. */
static bool mark_watched(kvf_xfer *xfer, uint64_t tag)
{
    atomic_store(&xfer->tag, tag);
    unsigned state = atomic_load(&xfer->state);
    while (state_is_running(state) &&
           !atomic_compare_exchange_weak(&xfer->state, &state, state | STATE_WATCHED)) {
    }
    return state_is_running(state);
}

kvf_status kvf_xfer_watch(kvf_xfer *xfer, uint64_t tag)
{
    kvf_status status = xfer ? agent_check_ours(xfer->agent) : FAIL_NULL(xfer);
    if (status)
        return status;
    struct watches *watches = &xfer->agent->watches;
    bool has_ended = false;
    pthread_mutex_lock(&watches->lock);
    if (!(atomic_load(&xfer->state) & STATE_WATCHED)) {
        status = reserve(watches);
        has_ended = !status && !mark_watched(xfer, tag);
    }
    pthread_mutex_unlock(&watches->lock);
    if (xfer->request.io)
        io_request_hand_over(&xfer->request);
    if (has_ended) {
        watches_report(watches, tag);
        inbox_raise_event(&xfer->agent->shared.inbox);
    }
    return status;
}

size_t kvf_agent_take_ended(kvf_agent *agent, uint64_t *tags, size_t capacity)
{
    if (!agent || !tags || agent_is_inherited(agent))
        return 0;
    struct watches *watches = &agent->watches;
    pthread_mutex_lock(&watches->lock);
    size_t count = min_u64(capacity, watches->ended);
    for (size_t i = 0; i < count; i++)
        tags[i] = *tag_at(watches, i);
    watches->first += count;
    watches->ended -= count;
    watches->reserved -= count;
    pthread_mutex_unlock(&watches->lock);
    return count;
}
