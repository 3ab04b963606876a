/* Preloaded in place of the two calls that create a request. Each prints its priority, and fails.
 */
#include <kvferry/kvferry.h>
#include <stdio.h>

static kvf_status print_priority(const struct kvf_xfer_opts *opts)
{
    printf("%d\n", (int)opts->priority);
    return KVF_ERR_UNSUPPORTED;
}

kvf_status kvf_xfer_pick(kvf_op op, const kvf_list *local, const int64_t *local_indices,
                         const kvf_list *remote, const int64_t *remote_indices, size_t count,
                         const struct kvf_xfer_opts *opts, kvf_xfer **xfer_out)
{
    (void)op, (void)local, (void)local_indices, (void)remote, (void)remote_indices;
    (void)count, (void)xfer_out;
    return print_priority(opts);
}

kvf_status kvf_xfer_create(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                           const struct kvf_desc *local, const char *peer, kvf_mem_type remote_type,
                           const struct kvf_desc *remote, size_t count,
                           const struct kvf_xfer_opts *opts, kvf_xfer **xfer_out)
{
    (void)agent, (void)op, (void)local_type, (void)local, (void)peer, (void)remote_type;
    (void)remote, (void)count, (void)xfer_out;
    return print_priority(opts);
}
