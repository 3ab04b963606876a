#include "fleet.h"

#include <malloc.h>

const struct setup *route;

kvf_agent *agent_with(const char *name, const char *variable, const char *value)
{
    if (value)
        setenv(variable, value, 1);
    kvf_agent *agent = plain_agent(name);
    unsetenv(variable);
    return agent;
}

kvf_agent *plain_agent(const char *name)
{
    return setup_agent(route, name, TEST_TIMEOUT_MS);
}

kvf_agent *threadless_agent(const char *name)
{
    struct setup threadless = *route;
    threadless.agent_flags |= KVF_AGENT_NO_THREADS;
    return setup_agent(&threadless, name, TEST_TIMEOUT_MS);
}

kvf_xfer *make_pool_xfer(const struct neighbours *both, kvf_op op)
{
    return make_xfer(both->initiator, op, block_at(both->ours, NEIGHBOUR_BYTES),
                     kvf_agent_name(both->target), block_at(both->theirs, NEIGHBOUR_BYTES));
}

kvf_status move_and_notify(const struct neighbours *both, kvf_op op)
{
    kvf_xfer *xfer = make_pool_xfer(both, op);
    expect_ok(kvf_xfer_set_notification(xfer, "moved", 5));
    kvf_status status = run_xfer(xfer);
    assert_int_equal(kvf_xfer_destroy(xfer), KVF_OK);
    return status;
}

void expect_notification(kvf_agent *agent, const char *sender, const void *message, size_t length)
{
    struct kvf_notification *got = NULL;
    expect_ok(kvf_notification_receive(agent, TEST_TIMEOUT_MS, &got));
    assert_string_equal(got->sender, sender);
    assert_int_equal(got->length, length);
    assert_true(memcmp(got->message, message, length) == 0);
    kvf_free(got);
}

void expect_no_notification(kvf_agent *agent)
{
    struct kvf_notification *got = NULL;
    assert_int_equal(kvf_notification_receive(agent, 20, &got), KVF_IN_PROGRESS);
}

/* NOLINTNEXTLINE: the sanitizer's, which has a heap of its own. */
extern size_t __sanitizer_get_current_allocated_bytes(void) __attribute__((weak));

size_t heap_bytes(void)
{
    if (__sanitizer_get_current_allocated_bytes)
        return __sanitizer_get_current_allocated_bytes();
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}
