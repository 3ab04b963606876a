/* The limits of the process and the kernel that transfers run into. */
#include <errno.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "doctor/checks.h"
#include "doctor/findings.h"
#include "doctor/kernel.h"

#define MIB (1LL << 20)
#define USUAL_FILES 1024
#define AMPLE_FILES 8192

static void check_locked_memory(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    unsigned long long kib = limit.rlim_cur >> 10;
    if (limit.rlim_cur == RLIM_INFINITY || has_capability(CAP_IPC_LOCK)) {
        report(FINE, "locked memory is unlimited");
    } else if (!count_active_nics()) {
        report(FINE, "locked memory is limited to %llu KiB, which only RDMA would mind", kib);
    } else {
        report(WARNING,
               "locked memory is limited to %llu KiB, and RDMA locks all the host memory "
               "that is registered",
               kib);
        advise("Set `ulimit -l unlimited`: `--ulimit memlock=-1` in Docker, CAP_IPC_LOCK in "
               "Kubernetes, LimitMEMLOCK=infinity in systemd");
    }
}

static void check_open_files(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    enum verdict verdict = limit.rlim_cur < USUAL_FILES ? WARNING : NOTE;
    bool is_ample = limit.rlim_cur >= AMPLE_FILES;
    report(is_ample ? FINE : verdict, "open files are limited to %llu",
           (unsigned long long)limit.rlim_cur);
    if (!is_ample)
        advise("Set `ulimit -n 65536`. Each peer takes several, and SPRAY one for each path");
}

static void check_tcp_buffer(const char *name)
{
    /* The minimum, the default and the maximum. */
    struct line sizes = read_line("/proc/sys/net/ipv4/%s", name);
    const char *last = strrchr(sizes.text, '\t');
    if (!last)
        return;
    long long largest = strtoll(last, NULL, 10);
    bool is_small = largest < 2 * MIB;
    report(is_small ? WARNING : FINE, "net.ipv4.%s lets a TCP buffer grow to %lld KiB", name,
           largest >> 10);
    if (is_small)
        advise("Run `sysctl -w net.ipv4.%s='4096 131072 16777216'`", name);
}

static void check_sysctls(void)
{
    check_tcp_buffer("tcp_rmem");
    check_tcp_buffer("tcp_wmem");

    long long receiving = read_number("/proc/sys/net/core/rmem_max");
    if (receiving >= 0 && receiving < 8 * MIB && !has_capability(CAP_NET_ADMIN)) {
        report(NOTE, "net.core.rmem_max caps SPRAY's bytes in flight over UDP at %lld KiB",
               receiving >> 10);
        advise("For SPRAY on a fast network, run `sysctl -w net.core.rmem_max=8388608`");
    }
    long long backlog = read_number("/proc/sys/net/core/somaxconn");
    if (backlog >= 0 && backlog < 1024) {
        report(NOTE, "net.core.somaxconn is %lld, so peers that connect at once may wait", backlog);
        advise("Run `sysctl -w net.core.somaxconn=4096`");
    }
}

static void check_io_uring(void)
{
    char *engines;
    if (kvf_backend_devices("POSIX", &engines) != KVF_OK)
        return;
    engines[strcspn(engines, "\n")] = '\0';
    bool has_ring = strncmp(engines, "io_uring", strlen("io_uring")) == 0;
    report(has_ring ? FINE : NOTE, "files go through: %s", engines);
    if (!has_ring)
        advise("For fast storage, allow io_uring in the seccomp profile and in "
               "kernel.io_uring_disabled, in a build with liburing");
    kvf_free(engines);
}

/* The same-host route uses a memfd, and needs nothing here. */
static void check_dev_shm(void)
{
    struct statvfs space;
    if (statvfs("/dev/shm", &space) != 0 || access("/dev/shm", W_OK) != 0) {
        report(WARNING, "/dev/shm cannot be written: %s", strerror(errno));
    } else {
        unsigned long long free_mib = space.f_bavail * space.f_frsize / MIB;
        report(free_mib < 32 ? WARNING : FINE, "/dev/shm has %llu MiB free", free_mib);
        if (free_mib >= 32)
            return;
    }
    advise("UCX and the prometheus exporter keep files there. Give it room: `--shm-size 1g` in "
           "Docker, an emptyDir in memory in Kubernetes");
}

void check_limits(void)
{
    check_locked_memory();
    check_open_files();
    check_sysctls();
    check_io_uring();
    check_dev_shm();
}
