#include "backends/ucx/reach.h"

#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

unsigned transports_named(const char *name)
{
    static const struct {
        const char *prefix;
        unsigned transports;
    } known[] = {
        {"tcp", 1U << TRANSPORT_TCP},
        {"rc_verbs", 1U << TRANSPORT_RDMA | 1U << TRANSPORT_RC},
        {"rc_mlx5", 1U << TRANSPORT_RDMA | 1U << TRANSPORT_RC},
        {"dc_mlx5", 1U << TRANSPORT_RDMA | 1U << TRANSPORT_RC},
        {"srd", 1U << TRANSPORT_RDMA | 1U << TRANSPORT_SRD},
        {"cuda_copy", 1U << TRANSPORT_CUDA_COPY},
        {"gdr_copy", 1U << TRANSPORT_GDR_COPY},
        {"rocm_copy", 1U << TRANSPORT_ROCM_COPY},
    };
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (strncmp(name, known[i].prefix, strlen(known[i].prefix)) == 0)
            return known[i].transports;
    }
    return 0;
}

/* `resource` is a name such as "tcp/eth0". */
static void classify_resource(struct capabilities *caps, const char *resource)
{
    static const char *const within_host[] = {"self/", "posix/", "sysv/", "knem/"};
    bool is_known = transports_named(resource);
    for (size_t i = 0; i < COUNT_OF(within_host); i++)
        is_known |= strncmp(resource, within_host[i], strlen(within_host[i])) == 0;
    caps->has_other_network |= !is_known;

    caps->tcp_leaves_host |= strncmp(resource, "tcp/", 4) == 0 && strcmp(resource, "tcp/lo") != 0;
}

/* A resource's line reads "#      resource 2  :  md 1  dev 1  flags -- rc_mlx5/mlx5_0:1". */
void capabilities_parse(const char *text, struct capabilities *caps)
{
    memset(caps->domains, 0, sizeof caps->domains);
    caps->tcp_leaves_host = false;
    for (; (text = strstr(text, " resource ")); text++) {
        char number[8];
        char name[32];
        if (sscanf(text, " resource %*s : md %7[0-9] dev %*s flags -%*c %31s", number, name) != 2)
            continue;
        classify_resource(caps, name);
        unsigned long domain = strtoul(number, NULL, 10);
        unsigned transports = domain < MAX_DOMAINS ? transports_named(name) : 0;
        for (unsigned i = 0; i < TRANSPORTS; i++) {
            if (transports & (1U << i))
                caps->domains[i] |= UINT64_C(1) << domain;
        }
    }
}

bool has_nics(const struct capabilities *caps)
{
    return caps->domains[TRANSPORT_RDMA] || caps->has_other_network;
}

const char *why_no_gpu_is_reached(const struct capabilities *caps)
{
    const uint64_t *domains = caps->domains;
    if (!domains[TRANSPORT_CUDA_COPY] && !domains[TRANSPORT_ROCM_COPY])
        return "UCX has neither cuda_copy nor rocm_copy, so it cannot tell GPU memory. Allow one "
               "in UCX_TLS, and use a UCX that was built for this GPU (KVFERRY_UCX)";
    if (!domains[TRANSPORT_RDMA])
        return "UCX uses no RDMA NIC. Check UCX_TLS, UCX_NET_DEVICES and `kvferry info`";
    return NULL;
}

/* Peers of different versions read a packed key, so its start is fixed: the map of its domains. */
uint64_t key_domains(struct kvf_bytes key)
{
    uint64_t domains = 0;
    if (key.length >= sizeof domains)
        memcpy(&domains, key.data, sizeof domains);
    return domains;
}

static const char *why_no_nic_reaches(ucs_memory_type_t type)
{
    if (type == UCS_MEMORY_TYPE_CUDA)
        return "no RDMA NIC can reach it. Load nvidia-peermem, or use NVIDIA's open kernel "
               "modules, which have dma-buf";
    if (type == UCS_MEMORY_TYPE_ROCM)
        return "no RDMA NIC can reach it. Use a kernel that has dma-buf or peer memory for amdgpu";
    return "no RDMA NIC can reach managed memory. Allocate device memory";
}

const char *why_not_reached(const struct capabilities *caps, const struct mapping *mapping)
{
    if (mapping->type != UCS_MEMORY_TYPE_CUDA && mapping->type != UCS_MEMORY_TYPE_CUDA_MANAGED &&
        mapping->type != UCS_MEMORY_TYPE_ROCM && mapping->type != UCS_MEMORY_TYPE_ROCM_MANAGED)
        return "UCX does not take it for GPU memory. Unset UCX_MEMTYPE_CACHE, and use a UCX that "
               "was built for this GPU (KVFERRY_UCX)";

    /* One is enough. Whether it has a lane to a peer is asked for each batch. */
    bool has_nic = key_domains(mapping->key) & caps->domains[TRANSPORT_RDMA];
    return has_nic ? NULL : why_no_nic_reaches(mapping->type);
}

/* A lane's line reads "# lane[1]:  2:rc_mlx5/mlx5_1:1.0 md[1] -> md[3]/ib/sysdev[4] rma_bw#0". */
void lanes_parse(const char *text, struct lanes *lanes_out)
{
    *lanes_out = (struct lanes){0};
    bool found = false;
    for (; (text = strstr(text, " lane[")); text++) {
        char ours[4];
        char theirs[4];
        char uses[128];
        if (sscanf(text, " lane[%*[0-9]]: %*s md[%3[0-9]] -> md[%3[0-9]]%127[^\n]", ours, theirs,
                   uses) != 3 ||
            !strstr(uses, " rma_bw#"))
            continue;
        unsigned long near = strtoul(ours, NULL, 10);
        unsigned long far = strtoul(theirs, NULL, 10);
        if (near < MAX_DOMAINS && far < MAX_DOMAINS) {
            lanes_out->far_ends[near] |= UINT64_C(1) << far;
            found = true;
        }
    }
    /* A UCX that prints otherwise must not lose all its puts and gets. */
    if (!found)
        memset(lanes_out, 0xFF, sizeof *lanes_out);
}

bool lanes_join(const struct lanes *lanes, uint64_t our_domains, uint64_t their_domains)
{
    for (; our_domains; our_domains &= our_domains - 1) {
        if (lanes->far_ends[__builtin_ctzll(our_domains)] & their_domains)
            return true;
    }
    return false;
}
