#include "host.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct efa_host *efa_host_open(pid_t pid)
{
    char path[PATH_MAX];
    const char *folder = getenv("KVFERRY_SYSFS");
    snprintf(path, sizeof path, "%s/efa-host-%d", folder ? folder : "", pid);
    int fd = folder ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    struct efa_host *host = MAP_FAILED;
    if (fd >= 0 && ftruncate(fd, sizeof *host) == 0)
        host = mmap(NULL, sizeof *host, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (host == MAP_FAILED) {
        perror(path);
        abort();
    }
    close(fd);
    return host;
}

void efa_host_close(struct efa_host *host)
{
    munmap(host, sizeof *host);
}

unsigned efa_bus(const char *nic_name)
{
    return (unsigned)strtoul(nic_name + strlen("rdmap"), NULL, 10) % EFA_BUSES;
}
