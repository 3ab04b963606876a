#include "contents.h"

const unsigned char *pattern(uint64_t kind, uint64_t number)
{
    static unsigned char noise[2 * AREA_BYTES];
    static bool filled;
    if (!filled)
        fill_random(noise, sizeof noise, 1);
    filled = true;
    return noise + mix_u64(mix_u64(kind) + number) % AREA_BYTES;
}

unsigned char *area_look(struct area area, size_t length)
{
    if (length)
        pool_fetch(area.pool, area.offset, length);
    return area.pool->view + area.offset;
}

void area_write(struct area area, const unsigned char *data, size_t length)
{
    memmove(area.pool->view + area.offset, data, length);
    pool_store(area.pool, area.offset, length);
}

void area_poison(struct area area, size_t length, enum poison poison)
{
    memset(area.pool->view + area.offset, (int)poison, length);
    pool_store(area.pool, area.offset, length);
}

bool area_is_poisoned(struct area area, size_t length, enum poison poison)
{
    return count_bytes(area_look(area, length), length, (int)poison) == length;
}

bool area_has_poison(struct area area, size_t length, enum poison poison)
{
    unsigned char stretch[16];
    memset(stretch, (int)poison, sizeof stretch);
    return memmem(area_look(area, length), length, stretch, sizeof stretch) != NULL;
}
