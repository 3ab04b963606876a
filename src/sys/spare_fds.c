#include "sys/spare_fds.h"

#include "base/error.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

static atomic_uint taken;

/* The kernel hands out the lowest free number, so all below that one are in use. */
static bool has_free_fd_below(rlim_t bound, int open_fd)
{
    int lowest = fcntl(open_fd, F_DUPFD_CLOEXEC, 0);
    if (lowest < 0)
        return false;
    close(lowest);
    return (rlim_t)lowest < bound;
}

uint64_t descriptor_limit(void)
{
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur;
}

kvf_status spare_fds_take(unsigned count, int open_fd)
{
    uint64_t limit = descriptor_limit();
    if (atomic_fetch_add(&taken, count) + count <= limit / 4 &&
        has_free_fd_below(limit - limit / 8, open_fd))
        return KVF_OK;
    spare_fds_return(count);
    return KVF_FAIL(KVF_ERR_LIMIT, "no descriptor to spare under `ulimit -n` %llu",
                    (unsigned long long)limit);
}

void spare_fds_return(unsigned count)
{
    atomic_fetch_sub(&taken, count);
}
