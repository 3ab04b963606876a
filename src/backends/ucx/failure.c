/* UCX reports a lack of descriptors as an I/O error or an unreachable peer, and while it makes a
 * worker it may abort over one. Nor do its errors name a lack of locked memory. */
#include "backends/ucx/ucx.h"

#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

/* More than a worker on a few devices takes, or than a failed call has since closed. */
#define DESCRIPTORS_TO_SPARE 32

static bool lacks_descriptors(void)
{
    int fds[DESCRIPTORS_TO_SPARE];
    size_t count = 0;
    while (count < COUNT_OF(fds) && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    bool lacks = count < COUNT_OF(fds) && errno == EMFILE;
    while (count)
        close(fds[--count]);
    return lacks;
}

kvf_status ucx_check_descriptors(void)
{
    if (lacks_descriptors())
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "UCX needs %d free descriptors to start; raise `ulimit -n`",
                        DESCRIPTORS_TO_SPARE);
    return KVF_OK;
}

static bool may_lack_locked_memory(ucs_status_t result)
{
    struct rlimit limit;
    return (result == UCS_ERR_IO_ERROR || result == UCS_ERR_NO_MEMORY ||
            result == UCS_ERR_NO_DEVICE || result == UCS_ERR_EXCEEDS_LIMIT) &&
           getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY &&
           host_has_rdma_device();
}

const char *ucx_failure_text(ucs_status_t result)
{
    static _Thread_local char text[160];
    const char *hint = "";
    if (result != UCS_ERR_CANCELED && lacks_descriptors())
        hint = ", with hardly any descriptors left; raise `ulimit -n`";
    else if (may_lack_locked_memory(result))
        hint = ", with a limit on locked memory; RDMA wants `ulimit -l unlimited`";
    snprintf(text, sizeof text, "%s%s", ucs_status_string(result), hint);
    return text;
}
