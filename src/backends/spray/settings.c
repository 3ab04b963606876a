/* Reads SPRAY's options and UCCL's variables. */
#include "base/settings.h"
#include "backends/spray/wire.h"
#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define SERVICE_LEVELS 16

const struct kvf_option_spec spray_options[] = {
    {"cc", "swift", CONTROLLER_NAMES,
     "Congestion control of the connections that this agent opens"},
    {"wire", "auto", spray_wire_choices,
     "What carries the packets; auto takes queue pairs if both hosts have them, or else UDP"},
    {"provider", "efa", "text", "libfabric's provider, with wire=libfabric"},
    {"paths", "64", KVF_TUNING "1 to 256",
     "Source ports or queue pairs to each peer, for each worker"},
    {"interfaces", "", "text", "Names or addresses for UDP, with commas, or all"},
    {"ip_version", "any", "any|4|6", "Which kind of address to use"},
    {"mtu", "65535", KVF_TUNING "1280 to 65535", "The largest IP packet to try"},
    {"devices", "", "text", "RDMA NICs, as mlx5_0 or mlx5_0:1, with commas; empty for all"},
    {"pcie_affinity", "true", "boolean", "Of those NICs, use the nearest to the memory"},
    {"gid_index", "255", "0 to 255", "The NICs' GID to use; 255 prefers RoCE v2 on IPv4"},
    {"traffic_class", "104", "0 to 255", "DSCP and ECN bits on RoCE"},
    {"service_level", "3", "0 to 15", "The priority on RoCE"},
    {"ib_service_level", "0", "0 to 15", "The service level on InfiniBand"},
    {"udp_traffic_class", "0", "0 to 255", "DSCP and ECN bits on UDP"},
    {"relaxed_ordering", "true", "boolean", "Let the NICs' PCIe writes overtake each other"},
    {"chunk_kib", "64", KVF_TUNING "4 to 1024", "The size of one RDMA write"},
    {"direct_threshold", "16384", KVF_TUNING "1 to 4294967295",
     "Blocks from this size go by RDMA write"},
    {"num_cpus", "1", KVF_TUNING "1 to 64", "UCCL's name for num_workers"},
    {"in_python", "true", "boolean", "UCCL's; no effect"},
    {NULL, NULL, NULL, NULL},
};

/* NULL where the option was given, or the variable is not set. */
static const char *variable_for(const kvf_options *options, const char *option,
                                const char *variable)
{
    const char *text = getenv(variable);
    return text && *text && !option_was_given(options, option) ? text : NULL;
}

/* Where two variables stand for one option, the later row wins. */
static const struct {
    const char *option, *name;
    const char *accepts; /* NULL: what the option does */
} number_variables[] = {
    {"paths", "UCCL_PORT_ENTROPY", NULL},
    {"chunk_kib", "UCCL_CHUNK_SIZE_KB", NULL},
    {"gid_index", "UCCL_P2P_RDMA_GID_INDEX", NULL},
    {"traffic_class", "UCCL_ROCE_TRAFFIC_CLASS", NULL},
    {"traffic_class", "UCCL_P2P_RDMA_TC", NULL},
    {"service_level", "UCCL_ROCE_SERVICE_LEVEL", "0 to 255"}, /* UCCL's own default is 135 */
    {"service_level", "UCCL_P2P_RDMA_SL", NULL},
    {"ib_service_level", "UCCL_IB_SERVICE_LEVEL", NULL},
    {"relaxed_ordering", "UCCL_IB_PCI_RELAXED_ORDERING", "0 to 2"}, /* 2: where possible */
};

static uint64_t number(const kvf_options *options, const char *option, kvf_status *status)
{
    const struct kvf_option_spec *spec = spray_options;
    while (strcmp(spec->name, option) != 0)
        spec++;
    uint64_t value = kvf_option_number(options, option);
    for (size_t i = 0; i < COUNT_OF(number_variables); i++) {
        const char *variable = number_variables[i].name;
        const char *accepts =
            number_variables[i].accepts ? number_variables[i].accepts : option_accepts(spec);
        const char *text = variable_for(options, option, variable);
        if (!text || strcmp(number_variables[i].option, option) != 0 ||
            (options_are_clamped(options) && option_clamp(spec, variable, text, &value)))
            continue;
        if (!parse_value(accepts, text, &(struct word){0}, &value))
            *status =
                KVF_FAIL(KVF_ERR_BACKEND, "%s is '%s'; SPRAY takes %s", variable, text, accepts);
    }
    return value;
}

const struct spray_wire *wire_named(const char *name)
{
    const struct spray_wire *wire = spray_wires;
    while (strcmp(wire->name, name) != 0) {
        if (wire++->ops->control)
            return NULL;
    }
    return wire;
}

static kvf_status read_wire(const kvf_options *options, struct spray_settings *settings)
{
    bool rc_mode = false;
    kvf_status status = variable_for(options, "wire", "UCCL_RCMODE")
                            ? setting_boolean("UCCL_RCMODE", &rc_mode)
                            : KVF_OK;
    settings->wire = wire_named(rc_mode ? "rc" : kvf_option_text(options, "wire"));
    const char *transport = variable_for(options, "wire", "UCCL_P2P_TRANSPORT");
    if (status || !transport)
        return status;
    if (strcasecmp(transport, "tcp") == 0 || strcasecmp(transport, "nccl") == 0)
        settings->wire = wire_named("udp");
    else if (strcasecmp(transport, "ib") == 0 || strcasecmp(transport, "rdma") == 0)
        settings->wire = wire_named(rc_mode ? "rc" : "uc");
    else if (strcasecmp(transport, "efa") == 0)
        settings->wire = wire_named("libfabric");
    else
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "UCCL_P2P_TRANSPORT is '%s', a wire that SPRAY does not have; it takes ib "
                        "for queue pairs, efa for libfabric, and tcp for its UDP wire",
                        transport);
    return KVF_OK;
}

static kvf_status read_devices(const kvf_options *options, struct spray_settings *settings)
{
    const char *filter = variable_for(options, "devices", "UCCL_P2P_RDMA_DEV");
    settings->devices_are_forced = filter != NULL;
    if (!filter)
        filter = variable_for(options, "devices", "UCCL_IB_HCA");
    int length = snprintf(settings->devices, sizeof settings->devices, "%s%s", filter ? "" : "=",
                          filter ? filter : kvf_option_text(options, "devices"));
    if ((size_t)length >= sizeof settings->devices)
        return KVF_FAIL(KVF_ERR_LIMIT, "SPRAY's list of devices is over %zu bytes long",
                        sizeof settings->devices - 2);
    return KVF_OK;
}

static kvf_status read_interfaces(const kvf_options *options, struct interfaces *interfaces)
{
    const struct interface_filter filters[] = {
        {"option interfaces", kvf_option_text(options, "interfaces"), FILTER_OPTION},
        {"UCCL_SOCKET_IFNAME", variable_for(options, "interfaces", "UCCL_SOCKET_IFNAME"),
         FILTER_UCCL},
    };
    return interfaces_choose("SPRAY", kvf_option_text(options, "ip_version"), filters,
                             COUNT_OF(filters), interfaces);
}

kvf_status settings_read(const kvf_options *options, struct spray_settings *settings,
                         struct interfaces *interfaces)
{
    kvf_status status = KVF_OK;
    *settings =
        (struct spray_settings){.mtu = (unsigned)kvf_option_number(options, "mtu"),
                                .direct_threshold = kvf_option_number(options, "direct_threshold")};
    settings->provider = kvf_option_text(options, "provider");
    settings->workers = (unsigned)kvf_option_number(options, "num_workers");
    settings->paths = (unsigned)number(options, "paths", &status);
    settings->chunk_bytes = (uint32_t)(number(options, "chunk_kib", &status) * KIB);
    settings->gid_index = (uint8_t)number(options, "gid_index", &status);
    settings->traffic_class = (uint8_t)kvf_option_number(options, "udp_traffic_class");
    settings->roce.traffic_class = (uint8_t)number(options, "traffic_class", &status);
    settings->roce.service_level = number(options, "service_level", &status) % SERVICE_LEVELS;
    settings->infiniband.service_level = (uint8_t)number(options, "ib_service_level", &status);
    settings->relaxed_ordering = number(options, "relaxed_ordering", &status) != 0;
    settings->pcie_affinity = kvf_option_number(options, "pcie_affinity") != 0;
    const char *cc = variable_for(options, "cc", "UCCL_P2P_RDMA_CC");
    settings->controller = spray_controller_named(cc ? cc : kvf_option_text(options, "cc"));
    if (!settings->controller)
        status = KVF_FAIL(KVF_ERR_BACKEND,
                          "UCCL_P2P_RDMA_CC is '%s'; SPRAY takes " CONTROLLER_NAMES, cc);
    if (!status)
        status = read_wire(options, settings);
    if (!status)
        status = read_devices(options, settings);
    if (!status)
        status = setting_boolean("UCCL_P2P_DISABLE_IPC", &settings->forbids_cuda_ipc);
    return status ? status : read_interfaces(options, interfaces);
}
