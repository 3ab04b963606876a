/* The map is a treap ordered by start, in which each node knows how far its subtree reaches, so
 * that nested and overlapping regions never hide each other. A hash table finds keys. */
#include "memory/region.h"

#include "base/error.h"
#include "base/util.h"

#include <stdlib.h>

const char *mem_type_name(kvf_mem_type type)
{
    static const char *const names[] = {"DRAM", "VRAM", "BLOCK", "OBJECT", "FILE"};
    return (size_t)type < COUNT_OF(names) ? names[type] : "unknown";
}

struct region *region_new(unsigned handle_count, size_t extra_bytes)
{
    struct region *region =
        calloc(1, sizeof *region + handle_count * sizeof region->handles[0] + extra_bytes);
    if (region)
        region->handle_count = handle_count;
    return region;
}

void region_map_init(struct region_map *map)
{
    *map = (struct region_map){.root = NULL};
    /* A stream of frames must not starve a deregistration. */
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&map->lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
}

void region_map_destroy(struct region_map *map)
{
    for (struct region *region = region_map_next(map, NULL), *next; region; region = next) {
        next = region_map_next(map, region);
        free(region);
    }
    free(map->buckets);
    pthread_rwlock_destroy(&map->lock);
}

static int compare_u64(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int compare_places(struct place a, struct place b)
{
    if (a.type != b.type)
        return compare_u64(a.type, b.type);
    return a.device != b.device ? compare_u64(a.device, b.device)
                                : compare_u64(a.address, b.address);
}

static struct place end_of(const struct region *region)
{
    return (struct place){region->start.type, region->start.device, region->end};
}

static int compare_range(const struct region *region, struct place start, uint64_t end)
{
    int order = compare_places(region->start, start);
    return order ? order : compare_u64(region->end, end);
}

static bool sorts_before(const struct region *a, const struct region *b)
{
    int order = compare_range(a, b->start, b->end);
    return order ? order < 0 : a->order < b->order;
}

static struct region *refresh(struct region *node)
{
    node->furthest = node;
    const struct region *children[] = {node->left, node->right};
    for (size_t i = 0; i < COUNT_OF(children); i++) {
        if (children[i] &&
            compare_places(end_of(children[i]->furthest), end_of(node->furthest)) > 0)
            node->furthest = children[i]->furthest;
    }
    return node;
}

/* All of `low` sorts before all of `high`. */
static struct region *join(struct region *low, struct region *high)
{
    if (!low || !high)
        return low ? low : high;
    if (mix_u64(low->order) > mix_u64(high->order)) {
        low->right = join(low->right, high);
        return refresh(low);
    }
    high->left = join(low, high->left);
    return refresh(high);
}

/* The pivot ends up in neither half. */
static void split(struct region *tree, const struct region *pivot, struct region **low_out,
                  struct region **high_out)
{
    if (!tree || tree == pivot) {
        *low_out = tree ? tree->left : NULL;
        *high_out = tree ? tree->right : NULL;
    } else if (sorts_before(tree, pivot)) {
        split(tree->right, pivot, &tree->right, high_out);
        *low_out = refresh(tree);
    } else {
        split(tree->left, pivot, low_out, &tree->left);
        *high_out = refresh(tree);
    }
}

static struct region **bucket_of(const struct region_map *map, uint64_t key)
{
    return &map->buckets[mix_u64(key) & (map->bucket_count - 1)];
}

static void add_to_bucket(struct region_map *map, struct region *region)
{
    struct region **bucket = bucket_of(map, region->key);
    region->next_in_bucket = *bucket;
    *bucket = region;
}

static void rehash(struct region_map *map, struct region *tree)
{
    for (; tree; tree = tree->right) {
        rehash(map, tree->left);
        add_to_bucket(map, tree);
    }
}

kvf_status region_map_reserve(struct region_map *map, size_t more)
{
    size_t wanted = 16;
    while (wanted < map->count + more)
        wanted *= 2;
    if (wanted <= map->bucket_count)
        return KVF_OK;
    struct region **buckets = calloc(wanted, sizeof(struct region *));
    if (!buckets)
        return FAIL_NO_MEMORY("the table of regions");
    free(map->buckets);
    map->buckets = buckets;
    map->bucket_count = wanted;
    rehash(map, map->root);
    return KVF_OK;
}

void region_map_insert(struct region_map *map, struct region *region)
{
    if (region->is_mappable)
        atomic_store(&map->had_mappable, true);
    if (!region->order)
        region->order = atomic_fetch_add(&map->insertions, 1) + 1;
    if (!region->stamp)
        region->stamp = region->order;
    region->left = NULL;
    region->right = NULL;
    struct region *low;
    struct region *high;
    split(map->root, region, &low, &high);
    map->root = join(join(low, refresh(region)), high);
    add_to_bucket(map, region);
    map->count++;
}

void region_map_remove(struct region_map *map, struct region *region)
{
    struct region *low;
    struct region *high;
    split(map->root, region, &low, &high);
    map->root = join(low, high);

    struct region **slot = bucket_of(map, region->key);
    while (*slot != region)
        slot = &(*slot)->next_in_bucket;
    *slot = region->next_in_bucket;
    map->count--;
    atomic_fetch_add(&map->removals, 1);
}

bool region_map_hide(struct region_map *map, uint64_t key)
{
    pthread_rwlock_wrlock(&map->lock);
    struct region *region = region_map_by_key(map, key);
    bool hides = region && !region->is_hidden;
    if (hides) {
        region->is_hidden = true;
        atomic_fetch_add(&map->removals, 1);
    }
    pthread_rwlock_unlock(&map->lock);
    return hides;
}

static struct region *newer(struct region *a, struct region *b)
{
    return !a || (b && b->serial > a->serial) ? b : a;
}

static struct region *find_at(struct region *tree, struct place place, struct region_filter filter)
{
    struct region *best = NULL;
    for (; tree && compare_places(end_of(tree->furthest), place) > 0; tree = tree->left) {
        if (compare_places(tree->start, place) > 0)
            continue;
        if (compare_places(end_of(tree), place) > 0 && (tree->backends & filter.backends) &&
            tree->stamp <= filter.last_stamp && !tree->is_hidden)
            best = newer(best, tree);
        best = newer(best, find_at(tree->right, place, filter));
    }
    return best;
}

struct region *region_map_at(const struct region_map *map, struct place place,
                             struct region_filter filter)
{
    return find_at(map->root, place, filter);
}

static struct region *find_exact(struct region *tree, struct place start, uint64_t end,
                                 uint32_t backends)
{
    struct region *best = NULL;
    while (tree) {
        int order = compare_range(tree, start, end);
        if (order == 0) {
            if (tree->registrations && (!backends || tree->backends == backends))
                best = newer(best, tree);
            best = newer(best, find_exact(tree->right, start, end, backends));
        }
        tree = order < 0 ? tree->right : tree->left;
    }
    return best;
}

struct region *region_map_exact(const struct region_map *map, struct place start, uint64_t end,
                                uint32_t backends)
{
    return find_exact(map->root, start, end, backends);
}

static struct region *find_oldest(struct region *tree, struct place start, uint64_t end)
{
    while (tree) {
        int order = compare_range(tree, start, end);
        struct region *older = order == 0 ? find_oldest(tree->left, start, end) : NULL;
        if (older || (order == 0 && tree->registrations))
            return older ? older : tree;
        tree = order <= 0 ? tree->right : tree->left;
    }
    return NULL;
}

struct region *region_map_oldest(const struct region_map *map, struct place start, uint64_t end)
{
    return find_oldest(map->root, start, end);
}

struct region *region_map_on_device(const struct region_map *map, kvf_mem_type type,
                                    uint64_t device)
{
    struct region *tree = map->root;
    while (tree && (tree->start.type != type || tree->start.device != device))
        tree = compare_places(tree->start, (struct place){type, device, 0}) < 0 ? tree->right
                                                                                : tree->left;
    return tree;
}

struct region *region_map_by_key(const struct region_map *map, uint64_t key)
{
    struct region *region = map->count ? *bucket_of(map, key) : NULL;
    while (region && region->key != key)
        region = region->next_in_bucket;
    return region;
}

struct region *region_map_next(const struct region_map *map, const struct region *region)
{
    if (region && region->next_in_bucket)
        return region->next_in_bucket;
    size_t index = region ? (size_t)(bucket_of(map, region->key) - map->buckets) + 1 : 0;
    for (; index < map->bucket_count; index++) {
        if (map->buckets[index])
            return map->buckets[index];
    }
    return NULL;
}

bool region_map_covers(const struct region_map *map, struct place start, uint64_t length,
                       struct region_filter filter, const struct region **hint)
{
    uint64_t end = start.address + length;
    for (struct place at = start; at.address < end; at.address = (*hint)->end) {
        if (!region_holds(*hint, at.device, at.address))
            *hint = region_map_at(map, at, filter);
        if (!*hint)
            return false;
    }
    return true;
}
