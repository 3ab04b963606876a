/* Stands in for the wire in a build that lacked its headers, so that asking for it says why. */
#include "backends/spray/wire.h"

extern const struct spray_wire_ops libfabric_wire;

static kvf_status explain(struct spray_backend *backend, const char **name)
{
    (void)backend, (void)name;
    return KVF_FAIL(KVF_ERR_NOT_FOUND,
                    "kvferry was built without libfabric's headers (on Debian, libfabric-dev)");
}

const struct spray_wire_ops libfabric_wire = {
    .hardware = "libfabric datagram endpoint",
    .only_when_named = true,
    .open = explain,
};
