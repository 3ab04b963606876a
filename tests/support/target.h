/* An agent in a process of its own, steered over a socket. The test maps the view of the target's
 * pool too, so it can look at host memory even while the target is frozen or dead. */
#ifndef KVF_TESTS_TARGET_H
#define KVF_TESTS_TARGET_H

#include "support/setup.h"

#include <sys/types.h>

struct target {
    const char *name;
    struct pool pool; /* its own address, and our view */
    pid_t pid;
    int socket;
    kvf_agent *agent; /* instead of a process, where the target is the initiator itself */
};

/* Call it first in main(). It never returns in a process that target_start() made. */
void target_serve_if_asked(int argc, char **argv);

/* The new target's pool is not registered yet. */
struct target target_start(const struct setup *setup, const char *name);
struct target target_self(const struct setup *setup, kvf_agent *agent, const char *name);
void target_stop(struct target *target); /* in good order, unless it was killed */
void target_kill(struct target *target);
void target_freeze(const struct target *target);
void target_thaw(const struct target *target);

/* pool_fetch() and pool_store(). For GPU memory the target must be running. */
void target_fetch(const struct target *target, size_t offset, size_t length);
void target_store(const struct target *target, size_t offset, size_t length);

kvf_status target_register(const struct target *target, size_t offset, size_t length);
/* `driver` is kept going meanwhile, in case it has no threads. It may be NULL. */
kvf_status target_deregister(const struct target *target, kvf_agent *driver, size_t offset,
                             size_t length);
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

struct message target_receive(const struct target *target, kvf_agent *driver, int timeout_ms);

#endif
