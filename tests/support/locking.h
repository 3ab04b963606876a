/* A low `ulimit -l` that binds root too, for this thread and those that it starts. */
#ifndef KVF_TESTS_LOCKING_H
#define KVF_TESTS_LOCKING_H

#include "support/testing.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline void limit_locked_memory(rlim_t bytes)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    require(syscall(SYS_capget, &header, sets) == 0);
    sets[0].effective &= ~(1U << CAP_IPC_LOCK);
    require(syscall(SYS_capset, &header, sets) == 0);
    require(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, RLIM_INFINITY}) == 0);
}

#endif
