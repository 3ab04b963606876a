#include "base/util.h"

#include <kvferry/kvferry.h>

#include <stdlib.h>

const char *kvf_version(void)
{
    return KVFERRY_VERSION;
}

const char *kvf_route_name(kvf_route route)
{
    static const char *const names[] = {"none",   "self",     "shared_memory", "relay",
                                        "direct", "cuda_ipc", "storage"};
    return (size_t)route < COUNT_OF(names) ? names[route] : "unknown";
}

void kvf_free(void *output)
{
    free(output);
}
