/* Sorting an errand by file and offset, which makes neighbours of blocks that are. It is a radix
 * sort over only the bits that differ, since qsort() would take a tenth of a transfer's time. */
#include "storage/internal.h"

#include <stdlib.h>
#include <string.h>

#define DIGIT_BITS 9
#define DIGITS (1U << DIGIT_BITS)

enum key {
    BY_OFFSET,
    BY_FILE,
    KEYS
};

static inline uint64_t key_of(const struct segment *segment, enum key key)
{
    return key == BY_FILE ? segment->device[REMOTE] : segment->address[REMOTE];
}

static bool precedes(const struct segment *a, const struct segment *b)
{
    enum key key = a->device[REMOTE] == b->device[REMOTE] ? BY_OFFSET : BY_FILE;
    return key_of(a, key) < key_of(b, key);
}

static void sort_by_digit(const struct errand *errand, enum key key, unsigned shift, size_t *sorted)
{
    size_t starts[DIGITS + 1] = {0};
    for (size_t i = 0; i < errand->order_count; i++)
        starts[((key_of(errand_segment(errand, i), key) >> shift) % DIGITS) + 1]++;
    for (size_t digit = 1; digit < DIGITS; digit++)
        starts[digit] += starts[digit - 1];
    for (size_t i = 0; i < errand->order_count; i++)
        sorted[starts[(key_of(errand_segment(errand, i), key) >> shift) % DIGITS]++] =
            errand->order[i];
}

kvf_status errand_sort(struct errand *errand)
{
    uint64_t differing[KEYS] = {0};
    bool is_sorted = true;
    for (size_t i = 1; i < errand->order_count; i++) {
        const struct segment *before = errand_segment(errand, i - 1);
        const struct segment *segment = errand_segment(errand, i);
        is_sorted &= !precedes(segment, before);
        for (enum key key = BY_OFFSET; key < KEYS; key++)
            differing[key] |= key_of(before, key) ^ key_of(segment, key);
    }
    if (is_sorted)
        return KVF_OK;

    size_t *spare = calloc(errand->order_count, sizeof *spare);
    if (!spare)
        return FAIL_NO_MEMORY("a request");
    for (enum key key = BY_OFFSET; key < KEYS; key++) {
        while (differing[key]) {
            unsigned shift = (unsigned)__builtin_ctzll(differing[key]);
            differing[key] &= ~((uint64_t)(DIGITS - 1) << shift);
            sort_by_digit(errand, key, shift, spare);
            size_t *sorted = spare;
            spare = errand->order;
            errand->order = sorted;
        }
    }
    free(spare);
    return KVF_OK;
}
