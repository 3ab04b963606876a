#include "metadata/serials.h"

#include "base/error.h"

#include <search.h>
#include <stdlib.h>

kvf_status dead_serials_reserve(struct dead_serials *dead, uint64_t last_serial)
{
    size_t live = last_serial - dead->deaths;
    /* A live region lies between any two ranges. */
    if (dead->capacity > live)
        return KVF_OK;
    size_t capacity = 2 * live + 16;
    struct serial_range *ranges = reallocarray(dead->ranges, capacity, sizeof *ranges);
    if (!ranges)
        return FAIL_NO_MEMORY("the table of regions");
    dead->ranges = ranges;
    dead->capacity = capacity;
    return KVF_OK;
}

static size_t count_before(const struct dead_serials *dead, uint64_t serial)
{
    size_t low = 0;
    for (size_t high = dead->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (dead->ranges[middle].last < serial)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void dead_serials_add(struct dead_serials *dead, uint64_t serial)
{
    struct serial_range joined = {serial, serial};
    size_t first = count_before(dead, serial);
    size_t end = first;
    if (first && dead->ranges[first - 1].last + 1 == serial)
        joined.first = dead->ranges[--first].first;
    if (end < dead->count && dead->ranges[end].first == serial + 1)
        joined.last = dead->ranges[end++].last;
    size_t later = dead->count - end;
    dead->count = first + 1 + later;
    assert(dead->count <= dead->capacity);
    if (end != first + 1)
        memmove(dead->ranges + first + 1, dead->ranges + end, later * sizeof joined);
    dead->ranges[first] = joined;
    dead->deaths++;
}

/* Half are the newest ranges, where short-lived buffers die. The others start at a random place,
 * so that a peer soon sees every range, whichever of the blobs it gets. */
void dead_serials_write(const struct dead_serials *dead, size_t limit, struct writer *writer)
{
    size_t count = min_u64(dead->count, limit);
    size_t newest = count / 2;
    size_t older = dead->count - newest;
    uint64_t start = count < dead->count ? mix_u64(dead->deaths) % older : 0;
    write_u64(writer, count);
    for (size_t i = 0; i < count - newest; i++)
        blob_write_dead(writer, dead->ranges[(start + i) % older]);
    for (size_t i = older; i < dead->count; i++)
        blob_write_dead(writer, dead->ranges[i]);
}

/* The tree's ranges never overlap, so a search finds any one that overlaps its key. */
struct known {
    struct serial_range range; /* first, since it is the tree's key */
    bool is_live;              /* then it is one region's serial, and this is its key */
    uint64_t key;
};

static int compare_ranges(const void *left, const void *right)
{
    const struct serial_range *a = left;
    const struct serial_range *b = right;
    return (a->first > b->last) - (a->last < b->first);
}

static struct known *find(const struct known_serials *known, struct serial_range range)
{
    struct known **found = (struct known **)tfind(&range, &known->tree, compare_ranges);
    return found ? *found : NULL;
}

static kvf_status insert(struct known_serials *known, struct known entry)
{
    struct known *copy = malloc(sizeof *copy);
    if (copy) {
        *copy = entry;
        if (tsearch(copy, &known->tree, compare_ranges))
            return KVF_OK;
    }
    free(copy);
    return FAIL_NO_MEMORY("a peer's regions");
}

kvf_status known_serials_add(struct known_serials *known, const struct region *region,
                             bool *is_new_out)
{
    struct serial_range range = {region->serial, region->serial};
    *is_new_out = !find(known, range);
    return *is_new_out ? insert(known, (struct known){range, true, region->key}) : KVF_OK;
}

kvf_status known_serials_forget(struct known_serials *known, struct serial_range range,
                                struct region_map *map)
{
    for (struct known *old; (old = find(known, range));) {
        if (!old->is_live && old->range.first <= range.first && old->range.last >= range.last)
            return KVF_OK;
        struct region *region = old->is_live ? region_map_by_key(map, old->key) : NULL;
        if (region) {
            region_map_remove(map, region);
            free(region);
        }
        range.first = min_u64(range.first, old->range.first);
        range.last = max_u64(range.last, old->range.last);
        tdelete(old, &known->tree, compare_ranges);
        free(old);
    }
    return insert(known, (struct known){.range = range});
}

void known_serials_destroy(struct known_serials *known)
{
    tdestroy(known->tree, free);
}
