/* Events in a mapped file, in the layout that NIXL's readers know. One thread at a time. */
#ifndef KVF_TELEMETRY_RING_FILE_H
#define KVF_TELEMETRY_RING_FILE_H

#include "telemetry/config.h"

struct ring_file {
    struct ring_layout *memory; /* NULL while closed */
    uint64_t capacity, written;
    uint64_t dropped; /* since that was last reported */
    bool reports_drops;
};

kvf_status ring_file_open(struct ring_file *ring, const struct telemetry_config *config,
                          const char *agent_name);
void ring_file_add(struct ring_file *ring, enum event event, uint64_t value);
void ring_file_close(struct ring_file *ring);

#endif
