/* Growing arrays and copies. Each function fails only for lack of memory, and then changes nothing.
 */
#ifndef KVF_CAPI_STORAGE_H
#define KVF_CAPI_STORAGE_H

#include <stdbool.h>
#include <stddef.h>

/* All zero is an empty one. Its owner frees `items`. */
#define ARRAY(type)                                                                                \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }

/* Makes room for `wanted` items in all. */
#define RESERVE(array, wanted)                                                                     \
    reserve(&(array).items, &(array).capacity, wanted, sizeof(__typeof__(*(array).items)))
#define RESERVE_ONE_MORE(array) RESERVE(array, (array).count + 1)

bool reserve(void *items_address, size_t *capacity, size_t wanted, size_t item_size);

/* The copy comes from malloc, and is NULL when the length is zero. */
bool copy_bytes(const void *data, size_t length, void **copy_out);

#endif
