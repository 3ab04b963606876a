/* Making an errand, and checking it against its files before anything moves. */
#include "storage/internal.h"

#include <inttypes.h>
#include <stdlib.h>

/* Short batches only serve to share a request out. */
#define LONE_WRITER_BYTES (8 * MIB)
#define MOST_STAGED_BYTES (16 * MIB)

void errand_free(struct errand *errand)
{
    if (!errand)
        return;
    for (size_t i = 0; i < errand->object_count; i++)
        pthread_mutex_destroy(&errand->objects[i].work.lock);
    free(errand->objects);
    free(errand->order);
    free(errand->outcomes);
    free(errand);
}

static bool starts_a_file(const struct errand *errand, size_t position)
{
    return !position || errand_segment(errand, position - 1)->device[REMOTE] !=
                            errand_segment(errand, position)->device[REMOTE];
}

static kvf_status find_objects(struct errand *errand)
{
    size_t count = 0;
    for (size_t i = 0; i < errand->order_count; i++)
        count += starts_a_file(errand, i);
    errand->objects = calloc(count + 1, sizeof *errand->objects);
    if (!errand->objects)
        return FAIL_NO_MEMORY("a request");
    for (size_t i = 0; i < errand->order_count; errand->object_count++) {
        struct object *object = &errand->objects[errand->object_count];
        pthread_mutex_init(&object->work.lock, NULL);
        object->first = i;
        do
            object->work.length += errand_segment(errand, i++)->length;
        while (i < errand->order_count && !starts_a_file(errand, i));
        object->end = i;
    }
    return KVF_OK;
}

kvf_status errand_create(struct storage *storage, kvf_op op, const struct plan *plan,
                         struct errand **errand_out)
{
    struct errand *errand = calloc(1, sizeof *errand);
    if (!errand)
        return FAIL_NO_MEMORY("a request");
    errand->storage = storage;
    errand->op = op;
    errand->plan = plan;
    list_init(&errand->node);
    list_init(&errand->waiting_node);
    list_init(&errand->timed_node);
    errand->order = calloc(plan->count, sizeof *errand->order);
    errand->outcomes = calloc(plan->count, sizeof *errand->outcomes);
    kvf_status status = errand->order && errand->outcomes ? KVF_OK : FAIL_NO_MEMORY("a request");
    for (size_t i = 0; !status && i < plan->count; i++) {
        if (plan->segments[i].length)
            errand->order[errand->order_count++] = i;
    }
    if (!status)
        status = plan_sort(plan, REMOTE, true, &errand->order, errand->order_count);
    if (!status && storage->traits.most_parts)
        status = find_objects(errand);
    if (status)
        errand_free(errand);
    else
        *errand_out = errand;
    return status;
}

static kvf_status refuse(const struct errand *errand, size_t position,
                         const struct stored_file *file, kvf_status status)
{
    const struct segment *segment = errand_segment(errand, position);
    return KVF_FAIL(status,
                    "cannot write descriptor %zu (offset %" PRIu64 ", length %" PRIu64
                    ") to %.200s: %s",
                    errand->order[position], segment->address[REMOTE], segment->length, file->label,
                    kvf_last_error());
}

static kvf_status check_write(const struct errand *errand, size_t position,
                              const struct stored_file *file)
{
    const struct segment *segment = errand_segment(errand, position);
    uint64_t offset = segment->address[REMOTE];
    if (file->read_only)
        return KVF_FAIL(KVF_ERR_INVALID, "it was opened read-only");
    if (file->write_alignment > 1 && (offset | segment->length) % file->write_alignment)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "with O_DIRECT, both must be aligned to multiples of %" PRIu32,
                        file->write_alignment);
    if (!errand->objects)
        return KVF_OK;

    const struct segment *before =
        starts_a_file(errand, position) ? NULL : errand_segment(errand, position - 1);
    uint64_t expected = before ? before->address[REMOTE] + before->length : 0;
    if (offset != expected)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "an object is written whole, so its descriptors must follow each other "
                        "from offset 0, and this one should be at %" PRIu64,
                        expected);
    if (offset + segment->length > errand->storage->traits.longest_object)
        return KVF_FAIL(KVF_ERR_LIMIT, "an object can have %" PRIu64 " bytes",
                        errand->storage->traits.longest_object);
    return KVF_OK;
}

static void choose_parts(struct errand *errand)
{
    unsigned most_parts = errand->storage->traits.most_parts;
    if (!errand->objects)
        return;
    for (size_t i = 0; i < errand->object_count; i++) {
        struct object_work *work = &errand->objects[i].work;
        work->part_bytes = max_u64(errand->batch_bytes, (work->length - 1) / most_parts + 1);
        work->parts = (unsigned)((work->length - 1) / work->part_bytes + 1);
    }
}

kvf_status errand_survey(struct errand *errand)
{
    const struct storage *storage = errand->storage;
    struct region_map *map = storage->config.regions;
    const struct region_filter filter = {1U << storage->config.backend_index,
                                         errand->last_stamp[REMOTE]};
    const struct region *region = NULL;
    kvf_status status = KVF_OK;
    uint64_t most_writers = 0;
    errand->width = 1;
    errand->batch_bytes = 256 * KIB;

    pthread_rwlock_rdlock(&map->lock);
    for (size_t i = 0; !status && i < errand->order_count; i++) {
        const struct segment *segment = errand_segment(errand, i);
        struct place at = {errand->plan->type[REMOTE], segment->device[REMOTE],
                           segment->address[REMOTE]};
        if (!region_holds(region, at.device, at.address))
            region = region_map_at(map, at, filter);
        if (!region) {
            status = KVF_FAIL(KVF_ERR_NOT_FOUND, "the file of descriptor %zu " DEREGISTERED_SINCE,
                              errand->order[i]);
            break;
        }
        const struct stored_file *file = file_of(storage, region);
        errand->width = (unsigned)max_u64(errand->width, file->width);
        errand->batch_bytes = max_u64(errand->batch_bytes, file->batch_bytes);
        if (starts_a_file(errand, i))
            most_writers += file->serialises_writes ? 1 : file->width;
        status = errand->op == KVF_WRITE ? check_write(errand, i, file) : KVF_OK;
        if (status)
            status = refuse(errand, i, file, status);
    }
    pthread_rwlock_unlock(&map->lock);
    if (errand->plan->type[LOCAL] == KVF_MEM_VRAM && !errand->objects)
        errand->batch_bytes = min_u64(errand->batch_bytes, MOST_STAGED_BYTES);
    if (status || errand->op == KVF_READ)
        return status;
    /* With GPU memory, one thread stages while another writes. */
    if (errand->plan->type[LOCAL] == KVF_MEM_DRAM && most_writers && most_writers < errand->width) {
        errand->width = (unsigned)most_writers;
        errand->batch_bytes = max_u64(errand->batch_bytes, LONE_WRITER_BYTES);
    }
    choose_parts(errand);
    return KVF_OK;
}
