/* Registered regions, ours or a peer's, found by address or by key. */
#ifndef KVF_MEMORY_REGION_H
#define KVF_MEMORY_REGION_H

#include "device/device.h"

#include <pthread.h>
#include <stdatomic.h>

/* A region's registration with one backend. A peer's regions have no handle. */
struct memory_handle {
    void *handle;
    struct kvf_bytes rkey;
};

struct place {
    kvf_mem_type type;
    uint64_t device;
    uint64_t address;
};

/* Regions of one agent in the same memory domain can share a frame. Devices count from 1. */
#define DOMAIN_HOST 0

struct region {
    struct place start;
    uint64_t end;
    uint64_t key;      /* random; a frame must name it */
    uint64_t serial;   /* the order of registration at the owner */
    uint32_t backends; /* bit N: the local agent's backend N may use it */
    bool read_only;
    bool crosses_hosts; /* other hosts of an NVLink cluster can map it */
    bool is_mappable;   /* host memory that a peer on its host can map */
    uint16_t domain;
    struct device *device;           /* the owner of our own device memory */
    struct device_context pinned_by; /* of our own host memory, where kernels can reach it */
    struct allocation *allocation;   /* of our own memory that is mappable */
    uint64_t registrations;
    atomic_uint users;  /* RMA and storage operations in flight */
    atomic_uint leases; /* connections whose peers may have it mapped */
    bool is_recalled;   /* so that no more leases are granted */
    _Atomic(const struct device *)
        seen_by; /* another device that was found to reach pinned memory */

    /* The count of the map's insertions when it first had this registration. A region that stands
     * for the same registration as another is given that one's stamp before it is inserted. */
    uint64_t stamp;

    /* Private to the map. */
    uint64_t order; /* of its first insertion */
    bool is_hidden;
    struct region *left, *right, *next_in_bucket;
    const struct region *furthest; /* the one in this subtree that ends last */

    unsigned handle_count;
    struct memory_handle handles[]; /* by backend */
};

/* Copying to or from a region happens under the read lock, so that whoever takes the write lock
 * knows that no copy is under way. Callers lock; the counters can be read without. */
struct region_map {
    pthread_rwlock_t lock;
    atomic_uint_least64_t insertions, removals;
    atomic_bool had_mappable;
    struct region *root;
    struct region **buckets;
    size_t bucket_count, count;
};

/* The regions that a request may use: its backend's, and none that entered the map after it or its
 * list was made, since those may be other memory at the same address. */
struct region_filter {
    uint32_t backends;
    uint64_t last_stamp;
};

/* Ends the error for memory that a request's filter no longer finds. */
#define DEREGISTERED_SINCE "has been deregistered; once it is registered, prepare again"

/* `extra_bytes` follow the handles. Free it with free(). NULL when out of memory. */
struct region *region_new(unsigned handle_count, size_t extra_bytes);

static inline bool region_is_pinned(const struct region *region)
{
    return region->pinned_by.ops;
}

/* Bit N: backend N has an rkey for it. */
static inline uint32_t region_keyed_backends(const struct region *region)
{
    uint32_t backends = 0;
    for (unsigned i = 0; i < region->handle_count; i++)
        backends |= region->handles[i].rkey.length ? 1U << i : 0;
    return backends;
}

static inline bool region_holds(const struct region *region, uint64_t device, uint64_t address)
{
    return region && address >= region->start.address && address < region->end &&
           device == region->start.device;
}

void region_map_init(struct region_map *map);
void region_map_destroy(struct region_map *map); /* frees its regions */

/* Makes room for `more` insertions, which then cannot fail. */
kvf_status region_map_reserve(struct region_map *map, size_t more);
void region_map_insert(struct region_map *map, struct region *region);
void region_map_remove(struct region_map *map, struct region *region);
/* Keeps a region whose key the peer has rejected from region_map_at(). It stays in the map, since a
 * deregistration may yet be refused. Takes the lock itself. Returns whether there was one to hide.
 */
bool region_map_hide(struct region_map *map, uint64_t key);

/* The lookups return NULL if no region matches, and the newest if several do. */
struct region *region_map_at(const struct region_map *map, struct place place,
                             struct region_filter filter);
struct region *region_map_by_key(const struct region_map *map, uint64_t key);
/* Finds a registered region with exactly this range, and exactly these backends unless zero. */
struct region *region_map_exact(const struct region_map *map, struct place start, uint64_t end,
                                uint32_t backends);
/* Finds the oldest registered region with exactly this range. */
struct region *region_map_oldest(const struct region_map *map, struct place start, uint64_t end);
/* Finds any region of that type and device number. */
struct region *region_map_on_device(const struct region_map *map, kvf_mem_type type,
                                    uint64_t device);

/* Visits all regions in no order, starting from NULL. Fetch the next before removing one. */
struct region *region_map_next(const struct region_map *map, const struct region *region);

/* Whether regions cover every byte of a range that does not wrap. *hint carries the last region
 * from call to call, and starts as NULL. */
bool region_map_covers(const struct region_map *map, struct place start, uint64_t length,
                       struct region_filter filter, const struct region **hint);

const char *mem_type_name(kvf_mem_type type);

#endif
