/* The backends that need nothing but the C library, and so live inside libkvferry. */
#ifndef KVF_BACKENDS_BUILTIN_H
#define KVF_BACKENDS_BUILTIN_H

#include "relay/relay.h"
#include "sys/interfaces.h"

extern const struct kvf_backend_ops tcp_backend, spray_backend;

/* Lets the library narrow a backend's interfaces to those that another backend was given. */
struct interface_ops {
    struct interfaces *(*of_backend)(void *backend);
    /* Closes what listens on any other, and returns the port's address as it is then. */
    struct kvf_bytes (*confine_port)(void *state);
};
extern const struct interface_ops tcp_interface_ops, spray_interface_ops;

/* Opens TCP for a backend that has it carry its frames. `devices` narrows the interfaces, and
 * `port_range` stands for UCX_TCP_PORT_RANGE. tcp_backend.close() ends it. */
kvf_status tcp_open_for(const char *backend, const struct interface_filter *devices,
                        const char *port_range, void **state_out);

/* No backend of its own: it runs beside the carrier of each network backend. */
extern const struct kvf_carrier_ops same_host_carrier;
extern const struct descriptor_ops same_host_descriptors;

#endif
