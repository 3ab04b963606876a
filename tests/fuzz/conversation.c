#include "conversation.h"

#include "sys/clock.h"

#include <sys/types.h>

#define BLOCKS 8
#define ROUNDS 60
#define SENT 0x5A

static uint64_t now_ns, step_ns, random_state;
static size_t block_bytes, pool_bytes;

int __real_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
ssize_t __wrap_getrandom(void *to, size_t length, unsigned flags);

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    if (clock != CLOCK_MONOTONIC)
        return __real_clock_gettime(clock, time);
    now_ns += step_ns;
    *time = to_timespec(now_ns);
    return 0;
}

ssize_t __wrap_getrandom(void *to, size_t length, unsigned flags)
{
    (void)flags;
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)to)[i] = (uint8_t)mix_u64(++random_state);
    return (ssize_t)length;
}

struct talk {
    kvf_agent *initiator, *target;
    uint8_t *source, *destination, *theirs;
};

static uint8_t *make_pool(kvf_agent *agent, int value)
{
    uint8_t *pool = malloc(pool_bytes);
    require(pool);
    memset(pool, value, pool_bytes);
    const struct kvf_desc region = {(uintptr_t)pool, pool_bytes, 0};
    require(kvf_memory_register(agent, KVF_MEM_DRAM, &region, 1, NULL) == KVF_OK);
    return pool;
}

/* The last block ends with its pool, so that one byte too many is caught. */
static kvf_xfer *start(const struct talk *talk, kvf_op op)
{
    const uint8_t *ours = op == KVF_WRITE ? talk->source : talk->destination;
    struct kvf_desc local[BLOCKS];
    struct kvf_desc remote[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        size_t offset = (i + 1) * pool_bytes / BLOCKS - block_bytes;
        local[i] = (struct kvf_desc){(uintptr_t)ours + offset, block_bytes, 0};
        remote[i] = (struct kvf_desc){(uintptr_t)talk->theirs + offset, block_bytes, 0};
    }
    kvf_xfer *xfer = NULL;
    if (went_well(kvf_xfer_create(talk->initiator, op, KVF_MEM_DRAM, local, "target", KVF_MEM_DRAM,
                                  remote, BLOCKS, NULL, &xfer))) {
        require(kvf_xfer_set_notification(xfer, "done", 4) == KVF_OK);
        went_well(kvf_xfer_post(xfer));
    }
    return xfer;
}

/* Time passes ever faster, so that retries and the stall timeout have their turn. */
static bool finish(const struct talk *talk, kvf_xfer *xfer)
{
    kvf_status status = xfer ? KVF_IN_PROGRESS : KVF_ERR_NOT_FOUND;
    for (unsigned round = 0; status == KVF_IN_PROGRESS && round < ROUNDS; round++) {
        now_ns += MICROSECOND << round / 2;
        kvf_agent_progress(talk->target);
        kvf_agent_progress(talk->initiator);
        status = kvf_xfer_test(xfer);
    }
    bool succeeded = went_well(status);
    require(kvf_xfer_destroy(xfer) == KVF_OK);
    return succeeded;
}

static size_t take_notifications(kvf_agent *agent)
{
    size_t count = 0;
    for (struct kvf_notification *one; kvf_notification_receive(agent, 0, &one) == KVF_OK;
         count++) {
        require(strlen(one->sender) <= KVF_MAX_NAME_BYTES);
        checksum(one->message, one->length); /* reads every byte */
        kvf_free(one);
    }
    return count;
}

static bool run(const struct talk *talk, bool may_cancel)
{
    bool succeeded = finish(talk, start(talk, KVF_WRITE));
    succeeded &= went_well(kvf_notification_send(talk->initiator, "target", "hello", 5, NULL));
    if (may_cancel)
        require(kvf_xfer_destroy(start(talk, KVF_WRITE)) == KVF_OK);
    succeeded &= finish(talk, start(talk, KVF_READ));
    succeeded &= take_notifications(talk->target) >= 2;
    take_notifications(talk->initiator);
    require(talk->source[0] == SENT && !memcmp(talk->source, talk->source + 1, pool_bytes - 1));
    require(talk->destination[0] == 0);
    return succeeded && talk->destination[pool_bytes - 1] == SENT;
}

bool converse(const char *backend, const struct kvf_param *params, size_t count, bool may_cancel,
              bool has_long_blocks)
{
    block_bytes = has_long_blocks ? 4500 : 700;
    pool_bytes = has_long_blocks ? 48 * KIB : 16 * KIB;
    now_ns = SECOND;
    step_ns = MICROSECOND;
    random_state = 0;
    struct talk talk = {.initiator = make_agent("initiator", backend, params, count),
                        .target = make_agent("target", backend, params, count)};
    talk.source = make_pool(talk.initiator, SENT);
    talk.destination = make_pool(talk.initiator, 0);
    talk.theirs = make_pool(talk.target, 0);
    void *blob = NULL;
    size_t length = 0;
    require(kvf_metadata_export(talk.target, NULL, &blob, &length) == KVF_OK);
    require(kvf_peer_add(talk.initiator, blob, length, NULL) == KVF_OK);
    kvf_free(blob);

    bool succeeded = run(&talk, may_cancel);

    step_ns = SECOND; /* closing would wait for the other side, which is not running */
    kvf_agent_destroy(talk.initiator);
    kvf_agent_destroy(talk.target);
    free(talk.source);
    free(talk.destination);
    free(talk.theirs);
    return succeeded;
}
