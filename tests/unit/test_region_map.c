/* The region map, against a search of every region. */
#include "memory/region.h"
#include "support/testing.h"

#define SLOTS 150
#define SPACE 600

static struct region *model[SLOTS];

static struct place random_place(uint64_t *seed, uint64_t base)
{
    kvf_mem_type type = random_below(seed, 4) ? KVF_MEM_DRAM : KVF_MEM_VRAM;
    uint64_t device = random_below(seed, 4) == 0;
    return (struct place){type, device, base + random_below(seed, SPACE / 4) * 4};
}

static bool in_same_space(const struct region *region, struct place place)
{
    return region && region->start.type == place.type && region->start.device == place.device;
}

static const struct region *newer(const struct region *best, const struct region *region)
{
    return best && best->serial > region->serial ? best : region;
}

static const struct region *model_at(struct place place, struct region_filter filter)
{
    const struct region *best = NULL;
    for (size_t i = 0; i < SLOTS; i++) {
        const struct region *region = model[i];
        if (in_same_space(region, place) && region->start.address <= place.address &&
            place.address < region->end && (region->backends & filter.backends) &&
            region->stamp <= filter.last_stamp)
            best = newer(best, region);
    }
    return best;
}

static const struct region *model_exact(struct place start, uint64_t end, uint32_t backends)
{
    const struct region *best = NULL;
    for (size_t i = 0; i < SLOTS; i++) {
        const struct region *region = model[i];
        if (in_same_space(region, start) && region->start.address == start.address &&
            region->end == end && (!backends || region->backends == backends))
            best = newer(best, region);
    }
    return best;
}

static bool model_covers(struct place place, uint64_t length, struct region_filter filter)
{
    for (; length && model_at(place, filter); length--)
        place.address++;
    return !length;
}

static void toggle_slot(struct region_map *map, uint64_t *seed, uint64_t base)
{
    struct region **slot = &model[random_below(seed, SLOTS)];
    const struct region *twin = model[random_below(seed, SLOTS)];
    if (*slot) {
        region_map_remove(map, *slot);
        assert_null(region_map_by_key(map, (*slot)->key));
        free(*slot);
        *slot = NULL;
        return;
    }
    struct region *region = region_new(0, 0);
    require(region);
    bool repeats = twin && random_below(seed, 5) == 0;
    region->start = repeats ? twin->start : random_place(seed, base);
    region->end = repeats
                      ? twin->end
                      : region->start.address + 1 + random_below(seed, 1U << random_below(seed, 8));
    region->key = random_below(seed, UINT64_MAX);
    region->serial = random_below(seed, UINT64_MAX);
    region->backends = 1 + (uint32_t)random_below(seed, 3);
    region->registrations = 1;
    expect_ok(region_map_reserve(map, 1));
    region_map_insert(map, region);
    *slot = region;
}

static void compare_contents(const struct region_map *map, uint32_t backends)
{
    size_t count = 0;
    for (size_t i = 0; i < SLOTS; i++) {
        const struct region *region = model[i];
        if (!region)
            continue;
        count++;
        assert_ptr_equal(region_map_by_key(map, region->key), region);
        assert_ptr_equal(region_map_exact(map, region->start, region->end, backends),
                         model_exact(region->start, region->end, backends));
    }
    assert_int_equal(map->count, count);
    for (const struct region *region = NULL; (region = region_map_next(map, region));)
        count--;
    assert_int_equal(count, 0);
}

static void it_finds_what_a_full_search_finds(void **state)
{
    (void)state;
    const uint64_t bases[] = {0, INT64_MAX - SPACE / 2, UINT64_MAX - 2 * SPACE};
    for (uint64_t round = 0, seed = 1; round < COUNT_OF(bases); round++) {
        struct region_map map;
        region_map_init(&map);
        memset(model, 0, sizeof model);
        int covered = 0;
        for (int step = 0; step < 3000; step++) {
            toggle_slot(&map, &seed, bases[round]);
            struct place place = random_place(&seed, bases[round] + random_below(&seed, 4));
            struct region_filter filter = {1 + (uint32_t)random_below(&seed, 3), map.insertions};
            filter.last_stamp -= random_below(&seed, min_u64(filter.last_stamp, 20));
            assert_ptr_equal(region_map_at(&map, place, filter), model_at(place, filter));

            uint64_t length = 1 + random_below(&seed, 60);
            const struct region *hint = NULL;
            bool covers = region_map_covers(&map, place, length, filter, &hint);
            assert_int_equal(covers, model_covers(place, length, filter));
            covered += covers;
            if (step % 10 == 0)
                compare_contents(&map, (uint32_t)random_below(&seed, 4));
        }
        assert_in_range(covered, 300, 2700);
        region_map_destroy(&map);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(it_finds_what_a_full_search_finds)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
