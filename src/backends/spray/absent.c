/* Stands in for the backend in a build that lacked its headers, so that asking for it says why. */
#include "backends/builtin.h"

static kvf_status explain(const char **version_out)
{
    (void)version_out;
    return KVF_FAIL(KVF_ERR_BACKEND,
                    "kvferry was built without the headers of xxHash or libibverbs "
                    "(on Debian, libxxhash-dev and libibverbs-dev)");
}

const struct interface_ops spray_interface_ops = {NULL, NULL};

const struct kvf_backend_ops spray_backend = {
    .size = sizeof spray_backend,
    .name = "SPRAY",
    .probe = explain,
};
