/* Preloaded into the command, to watch its requests and, on demand, to spoil them. */
#include <dlfcn.h>
#include <kvferry/kvferry.h>
#include <stdio.h>
#include <stdlib.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

kvf_status kvf_xfer_create(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                           const struct kvf_desc *local, const char *peer, kvf_mem_type remote_type,
                           const struct kvf_desc *remote, size_t count,
                           const struct kvf_xfer_opts *opts, kvf_xfer **xfer_out)
{
    size_t kept = getenv("SPY_DROP_LAST_BLOCK") ? count - 1 : count;
    fputs("spy: create\n", stderr);
    for (size_t i = 0; getenv("SPY_LIST_BLOCKS") && i < count; i++)
        fprintf(stderr, "spy: block %llu %llu\n", (unsigned long long)local[i].address,
                (unsigned long long)remote[i].address);
    return REAL(kvf_xfer_create)(agent, op, local_type, local, peer, remote_type, remote, kept,
                                 opts, xfer_out);
}

kvf_status kvf_xfer_post(kvf_xfer *xfer)
{
    struct kvf_xfer_info info = {.size = sizeof info};
    if (kvf_xfer_describe(xfer, &info) != KVF_OK)
        abort();
    fprintf(stderr, "spy: post %llu bytes in %llu\n", (unsigned long long)info.bytes,
            (unsigned long long)info.descriptors);
    if (getenv("SPY_FORGE_NOTIFICATION") && kvf_xfer_set_notification(xfer, "forged", 6) != KVF_OK)
        abort();
    return REAL(kvf_xfer_post)(xfer);
}
