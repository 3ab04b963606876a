/* SPRAY's options, and the variables of UCCL that stand in for those that were not given. */
#ifndef KVF_BACKENDS_SPRAY_SETTINGS_H
#define KVF_BACKENDS_SPRAY_SETTINGS_H

#include "spray/controller.h"
#include "sys/interfaces.h"

#define ANY_GID 255

struct qos {
    uint8_t traffic_class, service_level;
};

struct spray_settings {
    const struct spray_controller *controller;
    const struct spray_wire *wire; /* NULL: auto */
    const char *provider;          /* libfabric's */
    unsigned paths, mtu, workers;
    char devices[512]; /* names, each with an optional ":port", in the syntax of UCCL_IB_HCA */
    bool devices_are_forced; /* they are UCCL_P2P_RDMA_DEV's instead: whole names, and indices */
    uint32_t chunk_bytes;
    uint64_t direct_threshold;
    uint8_t gid_index;
    uint8_t traffic_class; /* of UDP */
    struct qos roce, infiniband;
    bool pcie_affinity, relaxed_ordering, forbids_cuda_ipc;
};

extern const struct kvf_option_spec spray_options[];

kvf_status settings_read(const kvf_options *options, struct spray_settings *settings,
                         struct interfaces *interfaces);

/* Returns NULL for an unknown name. */
const struct spray_wire *wire_named(const char *name);

#endif
