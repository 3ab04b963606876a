#include "backends/gds/gds.h"

static const struct kvf_option_spec options[] = {
    GDS_OPTIONS,
    {"thread_count", "0", "0 to 256", "The most threads; 0 means 16"},
    {NULL, NULL, NULL, NULL},
};

static kvf_status open_threaded(const kvf_options *values, void **backend_out)
{
    return gds_open(values, (unsigned)kvf_option_number(values, "thread_count"), 0, UINT64_MAX,
                    backend_out);
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static struct kvf_backend_ops ops = {
        .name = "GDS_MT",
        .summary = "Files to and from GPU memory, by cuFile's calls on many threads",
        .options = options,
        .open = open_threaded,
    };
    return gds_complete(&ops);
}
