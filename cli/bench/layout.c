#include "bench/layout.h"

#include <stdlib.h>

#include "bench/util.h"

/* Tiny blocks are spread out, so that the table of their order stays small. */
#define ENOUGH_SLOTS ((uint64_t)1 << 20)

static uint32_t *shuffled(uint64_t count, uint64_t seed)
{
    uint32_t *order = allocate(count, sizeof *order);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t other = seeded_random(seed, i) % (i + 1);
        order[i] = order[other];
        order[other] = (uint32_t)i;
    }
    return order;
}

struct layout layout_create(const struct flags *flags, const struct row *row, enum role role)
{
    uint64_t seed =
        seeded_random(flags->randomize_location_mode_seed, row->number * ROLE_COUNT + role);
    struct layout layout = {
        .stride = row->block_size,
        .slot_count = row->batch_size * flags->pipeline_depth,
        .batch_size = row->batch_size,
        .period = flags->pipeline_depth,
        .has_gaps = flags->scattered,
    };
    if (!flags->scattered) {
        layout.turns_used = smaller(layout.period, larger(row->warmup_posts, row->timed_posts));
        if (role == TARGET && flags->randomness == RANDOM_BLOCKS)
            layout.order = shuffled(layout.slot_count, seed);
        return layout;
    }
    uint64_t partition_size = sweep_partition_size(flags);
    uint64_t enough = larger(ENOUGH_SLOTS, 2 * layout.slot_count);
    layout.stride = larger(row->block_size, partition_size / enough);
    layout.slot_count = smaller(partition_size / layout.stride, enough);
    layout.period = layout.slot_count / 2 / row->batch_size * 2;
    layout.turns_used = smaller(layout.period, row->warmup_posts + row->timed_posts);
    layout.order = shuffled(layout.slot_count / 2, seed);
    return layout;
}

void layout_destroy(struct layout *layout)
{
    free(layout->order);
}

void layout_pick(const struct layout *layout, uint64_t turn, int64_t *slots)
{
    /* With gaps, one lap takes the even slots and the next the odd, so no two of a turn touch. */
    uint64_t step = layout->has_gaps ? 2 : 1;
    uint64_t lap = layout->period / step;
    uint64_t first = turn % lap * layout->batch_size;
    uint64_t shift = turn / lap % step;
    for (uint64_t i = 0; i < layout->batch_size; i++)
        slots[i] = (int64_t)((layout->order ? layout->order[first + i] : first + i) * step + shift);
}
