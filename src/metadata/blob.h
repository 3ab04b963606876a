/* The metadata blob's format. docs/architecture.md lays it out. */
#ifndef KVF_METADATA_BLOB_H
#define KVF_METADATA_BLOB_H

#include "base/codec.h"
#include "memory/region.h"

#define MOST_BACKENDS 16
#define MOST_WORKERS 64

struct port_addresses {
    struct kvf_bytes network;
    struct kvf_bytes same_host; /* empty where that route is off */
};

struct blob_backend {
    struct kvf_bytes name;
    uint32_t port_count; /* zero in a blob without addresses */
    struct port_addresses ports[MOST_WORKERS];
};

/* Its bytes point into the encoded blob, or into the agent that is being described. */
struct blob {
    char name[KVF_MAX_NAME_BYTES + 1];
    uint64_t instance, host;
    uint64_t started_ns;  /* when the agent was made, since 1970 */
    uint64_t complete_to; /* every live region up to this serial is listed; 0 in a partial blob */
    uint32_t backend_count;
    struct blob_backend backends[MOST_BACKENDS];
    uint64_t region_count;
    struct reader regions;
};

struct blob_region {
    struct place start;
    uint64_t end, key, serial;
    uint32_t backends; /* bit N: the blob's backend N */
    bool read_only;
    uint16_t home;
    struct kvf_bytes hardware_keys[MOST_BACKENDS];
};

/* Write the head, then exactly region_count regions, then finish. */
void blob_write_head(struct writer *writer, const struct blob *blob);
void blob_write_region(struct writer *writer, const struct blob_region *region);
kvf_status blob_finish(struct writer *writer);

/* Checks all of it, so that region_count calls of blob_read_region() on `regions` succeed. */
kvf_status blob_parse(struct kvf_bytes encoded, struct blob *blob);
bool blob_read_region(struct reader *reader, struct blob_region *region);

#endif
