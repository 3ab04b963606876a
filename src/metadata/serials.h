/* How a peer learns which of an agent's regions are gone. Each region has a serial, and no serial
 * is used twice. So that a serial is dead stays true, however late the blob that says so arrives.
 */
#ifndef KVF_METADATA_SERIALS_H
#define KVF_METADATA_SERIALS_H

#include "metadata/blob.h"

/* The owner's dead serials, as the fewest ranges, in order. Start with zeros, and free `ranges`. */
struct dead_serials {
    struct serial_range *ranges;
    size_t count, capacity;
    uint64_t deaths;
};

/* Makes room for any deaths among the serials up to that one. */
kvf_status dead_serials_reserve(struct dead_serials *dead, uint64_t last_serial);
void dead_serials_add(struct dead_serials *dead, uint64_t serial);
/* Writes all ranges, or `limit` of them, into a blob. */
void dead_serials_write(const struct dead_serials *dead, size_t limit, struct writer *writer);

/* A peer's regions by serial, and the ranges that it has declared dead. Start with zeros. The calls
 * need the write lock of `map`. */
struct known_serials {
    void *tree;
};

/* Records a region that is about to enter the map. *is_new_out is false, and nothing is recorded,
 * if its serial is dead or another region's. */
kvf_status known_serials_add(struct known_serials *known, const struct region *region,
                             bool *is_new_out);
/* Records a dead range, and removes its regions from the map and frees them. */
kvf_status known_serials_forget(struct known_serials *known, struct serial_range range,
                                struct region_map *map);
void known_serials_destroy(struct known_serials *known);

#endif
