#include "fuzz.h"

#include "base/error.h"

#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define SKIPPED 77

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length);

void give_up(const char *why, const char *file, int line)
{
    fprintf(stderr, "%s:%d: %s does not hold; last error: %s\n", file, line, why, kvf_last_error());
    abort();
}

bool went_well(kvf_status status)
{
    require(strncmp(kvf_status_name(status), "KVF_", 4) == 0);
    require(status >= 0 || *kvf_last_error());
    return status == KVF_OK;
}

kvf_agent *make_agent(const char *name, const char *backend, const struct kvf_param *params,
                      size_t count)
{
    const struct kvf_agent_opts opts = {.size = sizeof opts,
                                        .flags = KVF_AGENT_NO_THREADS | KVF_AGENT_NO_BACKENDS};
    kvf_agent *agent = NULL;
    require(kvf_agent_create(name, &opts, &agent) == KVF_OK);
    require(!backend || kvf_agent_add_backend(agent, backend, params, count) == KVF_OK);
    return agent;
}

void reseal_metadata(struct writer *blob)
{
    if (blob->length < 3 * sizeof(uint64_t))
        return;
    size_t checked = blob->length - sizeof(uint64_t);
    store_u64(blob->data + sizeof(uint64_t), blob->length);
    store_u64(blob->data + checked, checksum(blob->data, checked));
}

static void leave_the_network(void)
{
    if (unshare(CLONE_NEWNET) && unshare(CLONE_NEWUSER | CLONE_NEWNET)) {
        printf("cannot make a network namespace: %s\n", errno_text(errno));
        exit(SKIPPED);
    }
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    require(fd >= 0 && ioctl(fd, SIOCSIFFLAGS, &loopback) == 0);
    close(fd);

    /* Connections in TIME_WAIT would soon hold every port. */
    FILE *limit = fopen("/proc/sys/net/ipv4/tcp_max_tw_buckets", "w");
    if (limit) {
        fputs("0", limit);
        fclose(limit);
    }
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc;
    (void)argv;
    leave_the_network();
    setenv("KVFERRY_LOG_LEVEL", "ERROR", 0);
    fuzz_prepare();
    require(fuzz_succeeds((struct kvf_bytes){"", 0}));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length)
{
    kvf_set_error("%s", "");
    fuzz_succeeds((struct kvf_bytes){data, length});
    return 0;
}
