/* Filling memory with data or poison, and checking that it is still there. */
#ifndef KVF_CHAOS_CONTENTS_H
#define KVF_CHAOS_CONTENTS_H

#include "support/pool.h"

#define AREA_BYTES (2 * MIB)

/* Told apart, so that a report shows which side's promise was broken. */
enum poison {
    POISON_AT_TARGET = 0xDD,
    POISON_AT_INITIATOR = 0xEE
};

struct area {
    const struct pool *pool;
    size_t offset;
};

static inline uint64_t area_address(struct area area)
{
    return area.pool->address + area.offset;
}

/* AREA_BYTES that depend on the two numbers, and are the same in every process. */
const unsigned char *pattern(uint64_t kind, uint64_t number);

/* The view, up to date. */
unsigned char *area_look(struct area area, size_t length);
void area_write(struct area area, const unsigned char *data, size_t length);
void area_poison(struct area area, size_t length, enum poison poison);
bool area_is_poisoned(struct area area, size_t length, enum poison poison);
/* Whether any stretch of the area is poisoned. */
bool area_has_poison(struct area area, size_t length, enum poison poison);

#endif
