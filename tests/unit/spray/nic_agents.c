#include "nic_agents.h"

#include "sys/clock.h"

#define STALL_MS 10000

kvf_agent *initiator, *target;
static uint64_t now_ns = SECOND, step_ns;
static struct kvf_xfer_info last_info;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage):
 * the linker chooses these names. */
__typeof__(clock_gettime) __real_clock_gettime, __wrap_clock_gettime;

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    if (clock != CLOCK_MONOTONIC)
        return __real_clock_gettime(clock, time);
    now_ns += step_ns;
    *time = to_timespec(now_ns);
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage) */

kvf_agent *open_agent(const char *name, const struct kvf_param *params)
{
    const struct kvf_agent_opts opts = {.flags = KVF_AGENT_NO_THREADS,
                                        .stall_timeout_ms = STALL_MS};
    struct kvf_param all[7] = {{"direct_threshold", "512"}, {"ip_version", "4"}};
    for (size_t i = 0; params && params[i].name; i++)
        all[2 + i] = params[i];
    step_ns = 10;
    setenv("KVFERRY_SAME_HOST", "0", 1);
    return make_agent(name, &opts, "SPRAY", all);
}

int close_agents(void **state)
{
    (void)state;
    step_ns = SECOND; /* closing would wait for the other side, which is not running */
    kvf_agent_destroy(initiator);
    kvf_agent_destroy(target);
    initiator = target = NULL;
    return 0;
}

void register_pool(kvf_agent *agent, struct pool *pool)
{
    register_block(agent, pool, sizeof *pool);
}

kvf_xfer *start_between(kvf_op op, struct pool *ours, struct pool *theirs)
{
    kvf_xfer *xfer = make_split_xfer(initiator, op, block_at(ours->bytes, POOL), "target",
                                     block_at(theirs->bytes, POOL), BLOCK);
    post_xfer(xfer);
    return xfer;
}

/* Time passes ever faster, so that retries and the stall timeout have their turn. */
kvf_status finish(kvf_xfer *xfer, bool target_runs)
{
    uint64_t began_ns = now_ns;
    kvf_status status;
    while ((status = kvf_xfer_test(xfer)) == KVF_IN_PROGRESS) {
        assert_true(now_ns - began_ns < 3 * STALL_MS * MILLISECOND);
        now_ns += MICROSECOND + (now_ns - began_ns) / 1024;
        if (target_runs)
            kvf_agent_progress(target);
        kvf_agent_progress(initiator);
    }
    if (!status)
        last_info = describe_xfer(xfer);
    expect_ok(kvf_xfer_destroy(xfer));
    return status;
}

void expect_move_between(kvf_op op, struct pool *ours, struct pool *theirs)
{
    fill_random(op == KVF_WRITE ? ours->bytes : theirs->bytes, POOL, now_ns);
    expect_ok(finish(start_between(op, ours, theirs), true));
    assert_true(memcmp(ours->bytes, theirs->bytes, POOL) == 0);
}

const char *last_route_reason(void)
{
    return last_info.route_reason;
}
