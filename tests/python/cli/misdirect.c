/* Preloaded into the command, it makes every READ of several blocks swap two of them. */
#include <kvferry/kvferry.h>

#include <dlfcn.h>

kvf_status kvf_xfer_create(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                           const struct kvf_desc *local, const char *peer, kvf_mem_type remote_type,
                           const struct kvf_desc *remote, size_t count,
                           const struct kvf_xfer_opts *opts, kvf_xfer **xfer_out)
{
    if (op == KVF_READ && count > 1) {
        struct kvf_desc *blocks = (struct kvf_desc *)remote;
        struct kvf_desc first = blocks[0];
        blocks[0] = blocks[count - 1];
        blocks[count - 1] = first;
    }
    __typeof__(kvf_xfer_create) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "kvf_xfer_create");
    return real(agent, op, local_type, local, peer, remote_type, remote, count, opts, xfer_out);
}
