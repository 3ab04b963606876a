#include "spray/ids.h"

#include "base/error.h"

#include <stdlib.h>

static kvf_status add_slot(struct id_table *table)
{
    if (table->count == 1U << ID_SLOT_BITS)
        return KVF_FAIL(KVF_ERR_LIMIT, "SPRAY holds at most %u connections or registrations",
                        table->count);
    if (table->count == table->capacity) {
        uint32_t capacity = table->capacity ? 2 * table->capacity : 16;
        struct id_entry *entries = realloc(table->entries, capacity * sizeof *entries);
        if (!entries)
            return FAIL_NO_MEMORY("a table of SPRAY's");
        table->entries = entries;
        table->capacity = capacity;
    }
    table->entries[table->count] = (struct id_entry){table->count + 1, NULL};
    table->count++;
    return KVF_OK;
}

kvf_status id_table_add(struct id_table *table, void *owner, uint64_t random, uint64_t *id_out)
{
    kvf_status status = table->first_free == table->count ? add_slot(table) : KVF_OK;
    if (status)
        return status;
    uint32_t slot = table->first_free;
    table->first_free = (uint32_t)table->entries[slot].id;
    *id_out = (random | 1) << ID_SLOT_BITS | slot;
    table->entries[slot] = (struct id_entry){*id_out, owner};
    return KVF_OK;
}

void id_table_remove(struct id_table *table, uint64_t id)
{
    uint32_t slot = id & ((1U << ID_SLOT_BITS) - 1);
    table->entries[slot] = (struct id_entry){table->first_free, NULL};
    table->first_free = slot;
}
