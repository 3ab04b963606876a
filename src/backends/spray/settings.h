/* SPRAY's options, and the variables of UCCL that stand in for those that were not given. */
#ifndef KVF_BACKENDS_SPRAY_SETTINGS_H
#define KVF_BACKENDS_SPRAY_SETTINGS_H

#include "spray/controller.h"
#include "sys/interfaces.h"

#define ANY_GID 255

/* In rising order: two hosts take the lower of theirs. It travels in the metadata. */
enum wire {
    WIRE_UDP,
    WIRE_RC,
    WIRE_UC,
    WIRE_AUTO
};

struct spray_settings {
    const struct spray_controller *controller;
    enum wire wire;
    unsigned paths, mtu, workers;
    char devices[256]; /* a filter for name_passes() */
    uint32_t chunk_bytes;
    uint64_t direct_threshold;
    uint8_t gid_index, traffic_class, service_level;
    bool forbids_cuda_ipc;
};

extern const struct kvf_option_spec spray_options[];

kvf_status settings_read(const kvf_options *options, struct spray_settings *settings,
                         struct interfaces *interfaces);

/* The filter is a list of names, each with an optional ":port", as UCCL and NCCL take it: they are
 * prefixes, unless it starts with "=", and a first "^" turns it round. Empty passes all. */
bool name_passes(const char *filter, const char *name, unsigned port);

#endif
