/* Stands between the chaos test and the library, and does the wrong that CHAOS_FAULT names. */
#include "member.h"

#include <kvferry/backend.h>
#include <signal.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage):
 * the linker chooses these names. */
#define WRAP(name) extern __typeof__(name) __real_##name, __wrap_##name
WRAP(kvf_notification_send);
WRAP(kvf_peer_revoke);
WRAP(kvf_xfer_create);
WRAP(kvf_xfer_set_notification);
WRAP(kvf_xfer_test);

static bool is_planted(const char *fault)
{
    const char *planted = getenv("CHAOS_FAULT");
    return planted && strcmp(planted, fault) == 0;
}

static const char *last_peer;

kvf_status __wrap_kvf_xfer_create(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                                  const struct kvf_desc *local, const char *peer,
                                  kvf_mem_type remote_type, const struct kvf_desc *remote,
                                  size_t count, const struct kvf_xfer_opts *opts,
                                  kvf_xfer **xfer_out)
{
    last_peer = peer;
    if (is_planted("wrong byte") && op == KVF_WRITE)
        *(unsigned char *)(uintptr_t)local[count - 1].address ^= 1;
    if (is_planted("crash") && !draw(50))
        raise(SIGUSR1);
    return __real_kvf_xfer_create(agent, op, local_type, local, peer, remote_type, remote, count,
                                  opts, xfer_out);
}

kvf_status __wrap_kvf_peer_revoke(kvf_agent *agent, const char *peer, int64_t timeout_ms)
{
    return is_planted("late write") ? KVF_OK : __real_kvf_peer_revoke(agent, peer, timeout_ms);
}

kvf_status __wrap_kvf_notification_send(kvf_agent *agent, const char *peer, const void *message,
                                        size_t length, const char *backends)
{
    if (is_planted("duplicate"))
        __real_kvf_notification_send(agent, peer, message, length, backends);
    return __real_kvf_notification_send(agent, peer, message, length, backends);
}

kvf_status __wrap_kvf_xfer_set_notification(kvf_xfer *xfer, const void *message, size_t length)
{
    struct notice early = *(const struct notice *)message;
    early.serial = ~early.serial; /* so that it is not taken for a duplicate */
    if (is_planted("early notification"))
        __real_kvf_notification_send(me.agent, last_peer, &early, sizeof early, NULL);
    return __real_kvf_xfer_set_notification(xfer, message, length);
}

kvf_status __wrap_kvf_xfer_test(kvf_xfer *xfer)
{
    kvf_status status = __real_kvf_xfer_test(xfer);
    if (status == KVF_OK && is_planted("hang"))
        return KVF_IN_PROGRESS;
    if (status == KVF_OK && is_planted("error on a healthy pair") && !draw(20))
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "member0, member1, member2 or member3 is unwell");
    return status;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage) */
