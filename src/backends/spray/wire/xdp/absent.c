/* Stands in for the AF_XDP wire in a build without its headers. */
#include "backends/spray/wire.h"

#define CAUSE "this build has none; build again with libxdp-dev and libbpf-dev"

extern const struct spray_wire_ops xdp_wire;

static void list_devices(struct writer *lines)
{
    static const char line[] = "AF_XDP is unavailable: " CAUSE "\n";
    write_raw(lines, line, sizeof line - 1);
}

static kvf_status refuse(struct spray_backend *backend, const char **name)
{
    (void)backend, (void)name;
    return KVF_FAIL(KVF_ERR_BACKEND, CAUSE);
}

const struct spray_wire_ops xdp_wire = {
    .hardware = "AF_XDP socket",
    .only_when_named = true,
    .list_devices = list_devices,
    .open = refuse,
};
