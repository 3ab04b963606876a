/* Putting a plan's segments in the order of their addresses, and finding those that overlap. */
#include "memory/plan.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <stdlib.h>

#define DIGIT_BITS 9
#define DIGITS (1U << DIGIT_BITS)

enum key {
    BY_ADDRESS,
    BY_DEVICE,
    KEYS
};

struct sorting {
    const struct segment *segments;
    enum side side;
    size_t *order;
    size_t count;
};

static inline uint64_t key_at(const struct sorting *sorting, size_t position, enum key key)
{
    const struct segment *segment = &sorting->segments[sorting->order[position]];
    return key == BY_DEVICE ? segment->device[sorting->side] : segment->address[sorting->side];
}

static void sort_by_digit(struct sorting sorting, enum key key, unsigned shift, size_t *sorted)
{
    size_t starts[DIGITS + 1] = {0};
    for (size_t i = 0; i < sorting.count; i++)
        starts[((key_at(&sorting, i, key) >> shift) % DIGITS) + 1]++;
    for (size_t digit = 1; digit < DIGITS; digit++)
        starts[digit] += starts[digit - 1];
    for (size_t i = 0; i < sorting.count; i++)
        sorted[starts[(key_at(&sorting, i, key) >> shift) % DIGITS]++] = sorting.order[i];
}

/* A radix sort over only the bits that differ. qsort() would take a tenth of a transfer's time. */
kvf_status plan_sort(const struct plan *plan, enum side side, bool by_device, size_t **order,
                     size_t count)
{
    struct sorting sorting = {plan->segments, side, *order, count};
    uint64_t differing[KEYS] = {0};
    bool is_sorted = true;
    for (size_t i = 1; i < count; i++) {
        uint64_t devices =
            by_device ? key_at(&sorting, i - 1, BY_DEVICE) ^ key_at(&sorting, i, BY_DEVICE) : 0;
        enum key key = devices ? BY_DEVICE : BY_ADDRESS;
        is_sorted &= key_at(&sorting, i - 1, key) <= key_at(&sorting, i, key);
        differing[BY_DEVICE] |= devices;
        differing[BY_ADDRESS] |=
            key_at(&sorting, i - 1, BY_ADDRESS) ^ key_at(&sorting, i, BY_ADDRESS);
    }
    if (is_sorted)
        return KVF_OK;

    size_t *spare = calloc(count, sizeof *spare);
    if (!spare)
        return FAIL_NO_MEMORY("a request");
    for (enum key key = BY_ADDRESS; key < KEYS; key++) {
        while (differing[key]) {
            unsigned shift = (unsigned)__builtin_ctzll(differing[key]);
            differing[key] &= ~((uint64_t)(DIGITS - 1) << shift);
            sort_by_digit(sorting, key, shift, spare);
            size_t *sorted = spare;
            spare = sorting.order;
            sorting.order = sorted;
        }
    }
    free(spare);
    *order = sorting.order;
    return KVF_OK;
}

static inline uint64_t end_on(const struct segment *segment, enum side side)
{
    return segment->address[side] + segment->length;
}

/* Returns whether the address ranges of the two sides intersect, which is seldom. */
static bool sides_interleave(const struct plan *plan)
{
    uint64_t low[SIDES] = {UINT64_MAX, UINT64_MAX};
    uint64_t high[SIDES] = {0};
    for (size_t i = 0; i < plan->count; i++) {
        for (enum side side = LOCAL; side < SIDES; side++) {
            low[side] = min_u64(low[side], plan->segments[i].address[side]);
            high[side] = max_u64(high[side], end_on(&plan->segments[i], side));
        }
    }
    return low[LOCAL] < high[REMOTE] && low[REMOTE] < high[LOCAL];
}

static kvf_status compare_sorted(const struct plan *plan, size_t *const order[SIDES],
                                 enum side destination)
{
    enum side source = destination == LOCAL ? REMOTE : LOCAL;
    for (size_t reads = 0, writes = 0; reads < plan->count && writes < plan->count;) {
        const struct segment *from = &plan->segments[order[source][reads]];
        const struct segment *to = &plan->segments[order[destination][writes]];
        /* A block that is copied onto itself changes nothing. */
        if (to->address[LOCAL] == to->address[REMOTE] ||
            end_on(to, destination) <= from->address[source])
            writes++;
        else if (end_on(from, source) <= to->address[destination])
            reads++;
        else
            return KVF_FAIL(KVF_ERR_INVALID,
                            "the request's source and destination overlap at 0x%" PRIx64
                            "; copy by way of another buffer",
                            max_u64(from->address[source], to->address[destination]));
    }
    return KVF_OK;
}

/* Types and devices are ignored: host and GPU memory share one address space, and the same bytes
 * can be registered under several devices. */
kvf_status plan_check_overlap(const struct plan *plan, enum side destination)
{
    if (!plan->count || !sides_interleave(plan))
        return KVF_OK;
    size_t *order[SIDES] = {calloc(plan->count, sizeof(size_t)),
                            calloc(plan->count, sizeof(size_t))};
    kvf_status status = order[LOCAL] && order[REMOTE] ? KVF_OK : FAIL_NO_MEMORY("a request");
    for (enum side side = LOCAL; !status && side < SIDES; side++) {
        for (size_t i = 0; i < plan->count; i++)
            order[side][i] = i;
        status = plan_sort(plan, side, false, &order[side], plan->count);
    }
    if (!status)
        status = compare_sorted(plan, order, destination);
    free(order[LOCAL]);
    free(order[REMOTE]);
    return status;
}
