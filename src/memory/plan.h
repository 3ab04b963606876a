/* What a request moves. A plan holds addresses only: regions are looked up as the data goes, so
 * a block may span several, and one that was deregistered is simply not found. */
#ifndef KVF_MEMORY_PLAN_H
#define KVF_MEMORY_PLAN_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

enum side {
    LOCAL,
    REMOTE,
    SIDES
};

struct segment {
    uint64_t length; /* zero only in a request to storage */
    uint64_t address[SIDES];
    uint64_t device[SIDES];
};

struct plan {
    kvf_mem_type type[SIDES];
    uint64_t bytes;
    uint64_t shortest, longest; /* bounds on the segments' lengths */
    size_t count;
    struct segment *segments;
};

struct cursor {
    size_t index;
    uint64_t offset;
};

static inline bool cursor_is_before(struct cursor a, struct cursor b)
{
    return a.index != b.index ? a.index < b.index : a.offset < b.offset;
}

/* Sorts `count` indices of segments by their address on one side, and first by their device if
 * `by_device`. It may free *order, which comes from malloc(), and put another there. */
kvf_status plan_sort(const struct plan *plan, enum side side, bool by_device, size_t **order,
                     size_t count);

/* Refuses a plan, with both sides in this process, that writes bytes which it also reads,
 * since blocks are copied in pieces and, by a GPU, all at once. */
kvf_status plan_check_overlap(const struct plan *plan, enum side destination);

#endif
