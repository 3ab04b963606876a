#include "worker/sched.h"

/* Higher priorities move this many bytes for each one of a lower priority that waits. */
#define BYPASS_RATIO 15
/* Between priorities a tiny step counts as this much, since it takes a slot as a large one does. */
#define MIN_STEP_COST (64 * KIB)
#define MAX_BYPASSED_BYTES ((int64_t)(BYPASS_RATIO * SCHED_QUANTUM))

void sched_init(struct sched *sched)
{
    *sched = (struct sched){0};
    for (size_t i = 0; i < (size_t)2 * SCHED_PRIORITIES; i++)
        list_init(&sched->classes[i / 2].queues[i % 2]);
}

static bool class_is_empty(const struct sched_class *class)
{
    return list_is_empty(&class->queues[0]) && list_is_empty(&class->queues[1]);
}

bool sched_is_empty(const struct sched *sched)
{
    return class_is_empty(&sched->classes[0]) && class_is_empty(&sched->classes[1]) &&
           class_is_empty(&sched->classes[2]);
}

void sched_add(struct sched *sched, struct sched_entry *entry, kvf_priority priority,
               uint64_t bytes)
{
    assert(priority >= KVF_PRIORITY_LOW && priority <= KVF_PRIORITY_HIGH);
    if (list_is_linked(&entry->node))
        return;
    entry->deficit = SCHED_QUANTUM;
    entry->rank = (uint8_t)(KVF_PRIORITY_HIGH - priority);
    entry->is_bulk = bytes > SCHED_QUANTUM;
    struct sched_class *class = &sched->classes[entry->rank];
    if (class_is_empty(class))
        class->bypassed_bytes = 0;
    list_append(&class->queues[entry->is_bulk], &entry->node);
}

struct sched_entry *sched_next(const struct sched *sched, const struct sched_entry *blocked)
{
    /* Two passes over the classes: first those that have been bypassed enough, then the others. */
    for (unsigned pass = 0; pass < 2 * SCHED_PRIORITIES; pass++) {
        const struct sched_class *class = &sched->classes[pass % SCHED_PRIORITIES];
        if ((class->bypassed_bytes >= MAX_BYPASSED_BYTES) != (pass < SCHED_PRIORITIES))
            continue;
        for (unsigned turn = 0; turn < 2; turn++) {
            const struct list *queue = &class->queues[class->bulk_goes_next ^ turn];
            if (blocked && queue != &sched->classes[blocked->rank].queues[blocked->is_bulk])
                continue;
            struct list *next = blocked ? blocked->node.next : queue->next;
            if (next != queue)
                return CONTAINER_OF(next, struct sched_entry, node);
            blocked = NULL;
        }
    }
    return NULL;
}

const struct sched_entry *sched_last_like(const struct sched *sched,
                                          const struct sched_entry *entry)
{
    assert(entry->rank < SCHED_PRIORITIES);
    const struct list *queue = &sched->classes[entry->rank].queues[entry->is_bulk];
    return CONTAINER_OF(queue->previous, struct sched_entry, node);
}

/* Sends an entry that has used up its turn to the back, with the next turn's bytes. */
static void end_turn(struct list *queue, struct sched_entry *entry)
{
    entry->deficit += SCHED_QUANTUM;
    list_remove(&entry->node);
    list_append(queue, &entry->node);
}

void sched_charge(struct sched *sched, struct sched_entry *entry, uint64_t bytes)
{
    struct sched_class *class = &sched->classes[entry->rank];
    int64_t cost = (int64_t)max_u64(bytes, MIN_STEP_COST);
    int64_t *bypassed = &class->bypassed_bytes;
    *bypassed = *bypassed >= MAX_BYPASSED_BYTES ? *bypassed - BYPASS_RATIO * cost : 0;
    for (unsigned rank = entry->rank + 1U; rank < SCHED_PRIORITIES; rank++) {
        bypassed = &sched->classes[rank].bypassed_bytes;
        *bypassed += *bypassed < MAX_BYPASSED_BYTES ? cost : 0;
    }
    class->bulk_goes_next = !entry->is_bulk;

    /* An entry in debt went only because the others were blocked, and owes them nothing for that.
     */
    entry->deficit = (entry->deficit > 0 ? entry->deficit : 0) - (int64_t)bytes;
    struct list *queue = &class->queues[entry->is_bulk];
    if (entry->deficit <= 0 && list_is_linked(&entry->node))
        end_turn(queue, entry);
    while (!list_is_empty(queue) &&
           (entry = CONTAINER_OF(queue->next, struct sched_entry, node))->deficit <= 0)
        end_turn(queue, entry);
}
