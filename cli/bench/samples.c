#include "bench/samples.h"

#include <stdlib.h>

static int compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

struct summary samples_summarise(uint64_t *samples_us, size_t count)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += samples_us[i];
    qsort(samples_us, count, sizeof *samples_us, compare);
    size_t p99_index = count * 99 / 100;
    return (struct summary){(double)sum / (double)count, (double)samples_us[p99_index]};
}
