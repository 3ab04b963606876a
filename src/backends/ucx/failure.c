/* UCX reports a lack of descriptors as an I/O error or an unreachable peer, and while it makes a
 * worker it may abort over one. Its errors do not name a lack of locked memory either, and while it
 * makes a worker it tries for ever to get some, as it does a port of an exhausted range. */
#include "backends/ucx/ucx.h"

#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* More than a worker on a few devices takes, or than a failed call has since closed. */
#define DESCRIPTORS_TO_SPARE 32
/* A NIC's two datagram transports take some 20 MiB each. */
#define RECEIVE_POOL_BYTES (48 * MIB)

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

static bool is_taken(unsigned port)
{
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    int fd = kvf_socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0)
        return false;
    bool taken = bind(fd, (struct sockaddr *)&any, sizeof any) && errno == EADDRINUSE;
    close(fd);
    return taken;
}

kvf_status ucx_check_ports(const struct ucx_backend *backend)
{
    unsigned port = backend->first_port;
    while (port && port <= backend->last_port && is_taken(port))
        port++;
    if (port <= backend->last_port)
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_LIMIT,
                    "all ports from %u to %u are taken, and with own_tcp=no each worker of UCX "
                    "needs one. Widen %s",
                    backend->first_port, backend->last_port, backend->range_setting);
}

static bool locking_is_limited(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

/* Only the kernel knows what is pinned already, and whether the limit binds this process. */
kvf_status ucx_check_locked_memory(const struct ucx_backend *backend)
{
    if (!backend->caps.domains[TRANSPORT_RDMA] || !locking_is_limited())
        return KVF_OK;
    void *trial =
        mmap(NULL, RECEIVE_POOL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (trial == MAP_FAILED)
        return FAIL_NO_MEMORY("a UCX worker");
    ucp_mem_h handle;
    ucs_status_t result = ucx_map_host(backend, trial, RECEIVE_POOL_BYTES, true, &handle);
    if (result == UCS_OK)
        ucp_mem_unmap(backend->context, handle);
    munmap(trial, RECEIVE_POOL_BYTES);
    if (result != UCS_OK)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "UCX needs %zu MiB of locked memory for each worker and RDMA NIC; raise "
                        "`ulimit -l`, or set UCX_TLS=tcp",
                        RECEIVE_POOL_BYTES / MIB);
    return KVF_OK;
}

static bool may_lack_locked_memory(ucs_status_t result)
{
    return (result == UCS_ERR_IO_ERROR || result == UCS_ERR_NO_MEMORY ||
            result == UCS_ERR_NO_DEVICE || result == UCS_ERR_EXCEEDS_LIMIT) &&
           locking_is_limited() && host_has_rdma_device();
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
