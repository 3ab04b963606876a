/* An agent in a process of its own, steered over a socket. The test maps the target's memory too,
 * so it can look at it even while the target is frozen or dead. */
#ifndef KVF_TESTS_TARGET_H
#define KVF_TESTS_TARGET_H

#include "support/testing.h"

#include <sys/types.h>

#define POOL_BYTES (8 * MIB)

/* One way to connect two agents. */
struct setup {
    const char *name;
    const char *backend;
    kvf_route small_route, large_route;
    const char *reason; /* part of the route's reason */
    uint32_t agent_flags;
    struct kvf_param params[3];
};

struct target {
    const char *name;
    unsigned char *memory; /* our view of its pool */
    uint64_t address;      /* its own */
    pid_t pid;
    int socket;
    kvf_agent *agent; /* instead of a process, where the target is the initiator itself */
};

/* Call it first in main(). It never returns in a process that target_start() made. */
void target_serve_if_asked(int argc, char **argv);

const struct setup *setup_named(const char *name);
kvf_agent *setup_agent(const struct setup *setup, const char *name, int64_t stall_timeout_ms);
unsigned char *pool_new(void);
void pool_free(unsigned char *pool);

/* Its pool is not registered yet. */
struct target target_start(const struct setup *setup, const char *name);
struct target target_self(kvf_agent *agent, const char *name);
void target_stop(struct target *target); /* in good order, unless it was killed */
void target_kill(struct target *target);
void target_freeze(const struct target *target);
void target_thaw(const struct target *target);

static inline struct kvf_desc target_block(const struct target *target, size_t offset,
                                           size_t length)
{
    return (struct kvf_desc){target->address + offset, length, 0};
}

kvf_status target_register(const struct target *target, size_t offset, size_t length);
kvf_status target_deregister(const struct target *target, size_t offset, size_t length);
void target_introduce(const struct target *target, kvf_agent *to);
/* Has the target read all of `from` into the start of its pool, as peer `name` of this metadata. */
kvf_status target_pull(const struct target *target, kvf_agent *owner, const char *name,
                       struct kvf_desc from);

struct message {
    kvf_status status;
    size_t length;
    char *data; /* the caller frees it */
    char sender[KVF_MAX_NAME_BYTES + 1];
};

/* `driver` is kept going meanwhile, in case it has no threads. It may be NULL. */
struct message target_receive(const struct target *target, kvf_agent *driver, int timeout_ms);

#endif
