/* The metadata blob's format. docs/protocol.md lays it out. */
#ifndef KVF_METADATA_BLOB_H
#define KVF_METADATA_BLOB_H

#include "base/codec.h"
#include "memory/region.h"

#define MAX_BACKENDS 16
#define MAX_WORKERS 64

struct port_addresses {
    struct kvf_bytes network;
    struct kvf_bytes same_host; /* empty where that route is off */
};

struct blob_backend {
    struct kvf_bytes name;
    uint32_t port_count; /* zero in a blob without addresses */
    struct reader ports;
};

struct serial_range {
    uint64_t first, last;
};

/* A parsed blob points into the encoded one. */
struct blob {
    char name[KVF_MAX_NAME_BYTES + 1];
    uint64_t instance, host;
    uint64_t started_ns; /* when the agent was made, since 1970 */
    uint32_t backend_count;
    struct blob_backend backends[MAX_BACKENDS];
    uint64_t region_count;
    struct reader regions;
    uint64_t dead_count;
    struct reader dead;
};

/* Write the head, then each backend followed by its ports, the number of dead ranges and each of
 * those, and then finish with the regions. */
void blob_write_head(struct writer *writer, const struct blob *blob);
void blob_write_backend(struct writer *writer, const char *name, uint32_t port_count);
/* `own_tcp` is NULL, or a second address that shares the field of the network address. */
void blob_write_port(struct writer *writer, struct port_addresses port,
                     const struct kvf_bytes *own_tcp);
void blob_write_dead(struct writer *writer, struct serial_range range);
/* The blob's backend N is the agent's backend order[N]. */
void blob_write_region(struct writer *regions, const struct region *region, const uint8_t *order,
                       unsigned backend_count);
kvf_status blob_finish(struct writer *writer, const struct writer *regions, uint64_t region_count);

/* Checks all of it, so that region_count calls of blob_read_region() on `regions` succeed. */
kvf_status blob_parse(struct kvf_bytes encoded, struct blob *blob);
struct port_addresses blob_port(const struct blob_backend *backend, uint32_t index);
struct serial_range blob_read_dead(struct reader *reader);
/* Sets only the fields that an entry has. region->backends and rkeys go by the blob's backends. */
bool blob_read_region(struct reader *reader, struct region *region,
                      struct kvf_bytes rkeys[MAX_BACKENDS]);

#endif
