/* Runs a command as if on a p5 host, where the fake CUDA's GPUs are that host's. LD_LIBRARY_PATH
 * must have the two fakes. */
#include "support/pci_hosts.h"

#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc < 2) {
        fputs("usage: on_p5 COMMAND...\n", stderr);
        return 2;
    }
    const struct pci_host *host = pci_host_p5();
    int failed = setenv("FAKE_CUDA_DEVICES", "8", 0) | setenv("FAKE_CUDA_DMA_BUF", "1", 0);
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        char link[PATH_MAX];
        snprintf(link, sizeof link, "%s/bus/pci/devices/0000:%02x:00.0", getenv("KVFERRY_SYSFS"),
                 gpu + 1);
        failed |= symlink(host->gpus[gpu], link);
    }
    pid_t child;
    int ending = 0;
    failed = failed || posix_spawnp(&child, argv[1], NULL, NULL, argv + 1, environ) ||
             waitpid(child, &ending, 0) != child;
    pci_host_remove();
    if (failed)
        fprintf(stderr, "on_p5 cannot run %s\n", argv[1]);
    return failed || !WIFEXITED(ending) ? 1 : WEXITSTATUS(ending);
}
