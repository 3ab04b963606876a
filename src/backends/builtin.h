/* The backends that need nothing but the C library, and so live inside libkvferry. */
#ifndef KVF_BACKENDS_BUILTIN_H
#define KVF_BACKENDS_BUILTIN_H

#include "relay/relay.h"

extern const struct kvf_backend_ops tcp_backend, spray_backend;

/* No backend of its own: it runs beside the carrier of each network backend. */
extern const struct kvf_carrier_ops same_host_carrier;
extern const struct descriptor_ops same_host_descriptors;

#endif
