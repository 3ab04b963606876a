/* UCX reports a lack of descriptors as an I/O error or an unreachable peer, and while it makes a
 * worker it may abort over one. */
#include "backends/ucx/ucx.h"

#include <stdio.h>
#include <sys/eventfd.h>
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

const char *ucx_failure_text(ucs_status_t result)
{
    static _Thread_local char text[160];
    if (result == UCS_ERR_CANCELED || !lacks_descriptors())
        return ucs_status_string(result);
    snprintf(text, sizeof text, "%s, with hardly any descriptors left; raise `ulimit -n`",
             ucs_status_string(result));
    return text;
}
