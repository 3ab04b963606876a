/* Ids that a third party cannot guess, and whose low bits index a table, so that a lookup costs one
 * comparison. */
#ifndef KVF_SPRAY_IDS_H
#define KVF_SPRAY_IDS_H

#include <kvferry/kvferry.h>

#define ID_SLOT_BITS 20

struct id_entry {
    uint64_t id; /* in a free entry, the next free slot */
    void *owner;
};

/* Start it zeroed, and free `entries` afterwards. */
struct id_table {
    struct id_entry *entries;
    uint32_t count, capacity, first_free;
};

kvf_status id_table_add(struct id_table *table, void *owner, uint64_t random, uint64_t *id_out);
void id_table_remove(struct id_table *table, uint64_t id);

static inline void *id_table_find(const struct id_table *table, uint64_t id)
{
    uint64_t slot = id & ((1U << ID_SLOT_BITS) - 1);
    return slot < table->count && table->entries[slot].id == id ? table->entries[slot].owner : NULL;
}

#endif
