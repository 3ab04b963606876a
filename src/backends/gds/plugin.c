#include "backends/gds/gds.h"

static const struct kvf_option_spec options[] = {
    GDS_OPTIONS,
    {"batch_pool_size", "16", "1 to 256", "Batches in flight, each on a thread"},
    {"batch_limit", "128", "1 to 1024", "Operations in a batch; at most cuFile's io_batchsize"},
    {"max_request_size", "16777216", "4096 to 1099511627776", "Bytes in one operation"},
    {NULL, NULL, NULL, NULL},
};

static kvf_status open_batched(const kvf_options *values, void **backend_out)
{
    return gds_open(values, (unsigned)kvf_option_number(values, "batch_pool_size"),
                    (unsigned)kvf_option_number(values, "batch_limit"),
                    kvf_option_number(values, "max_request_size"), backend_out);
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static struct kvf_backend_ops ops = {
        .name = "GDS",
        .summary = "Files to and from GPU memory, in cuFile's batches",
        .options = options,
        .open = open_batched,
    };
    return gds_complete(&ops);
}
