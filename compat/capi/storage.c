#include "storage.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

bool reserve(void *items_address, size_t *capacity, size_t wanted, size_t item_size)
{
    if (wanted <= *capacity)
        return true;
    size_t grown = wanted > 2 * *capacity ? wanted : 2 * *capacity;
    if (grown > PTRDIFF_MAX / item_size)
        return false;
    void *items;
    memcpy(&items, items_address, sizeof items);
    void *moved = realloc(items, grown * item_size);
    if (!moved)
        return false;
    memcpy(items_address, &moved, sizeof moved);
    *capacity = grown;
    return true;
}

bool copy_bytes(const void *data, size_t length, void **copy_out)
{
    void *copy = NULL;
    if (length) {
        copy = malloc(length);
        if (!copy)
            return false;
        memcpy(copy, data, length);
    }
    *copy_out = copy;
    return true;
}
