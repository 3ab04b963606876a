/* Making a request, and checking it against its files before anything moves. */
#include "storage/internal.h"

#include <inttypes.h>
#include <stdlib.h>

/* Short batches only serve to spread a request over threads, so a lone writer takes long ones. */
#define LONE_WRITER_BYTES (8 * MIB)
#define MAX_STAGED_BYTES (16 * MIB)

void io_request_free(struct io_request *io)
{
    if (!io)
        return;
    for (size_t i = 0; i < io->object_count; i++)
        pthread_mutex_destroy(&io->objects[i].work.lock);
    free(io->objects);
    free(io->order);
    free(io->outcomes);
    free(io);
}

static bool starts_a_file(const struct io_request *io, size_t position)
{
    return !position ||
           segment_at(io, position - 1)->device[REMOTE] != segment_at(io, position)->device[REMOTE];
}

static kvf_status find_objects(struct io_request *io)
{
    size_t count = 0;
    for (size_t i = 0; i < io->order_count; i++)
        count += starts_a_file(io, i);
    io->objects = calloc(count + 1, sizeof *io->objects);
    if (!io->objects)
        return FAIL_NO_MEMORY("a request");
    for (size_t i = 0; i < io->order_count; io->object_count++) {
        struct object *object = &io->objects[io->object_count];
        pthread_mutex_init(&object->work.lock, NULL);
        object->work.size = sizeof object->work;
        object->first = i;
        do
            object->work.length += segment_at(io, i++)->length;
        while (i < io->order_count && !starts_a_file(io, i));
        object->end = i;
    }
    return KVF_OK;
}

kvf_status io_request_create(struct storage *storage, struct request *request)
{
    const struct plan *plan = &request->plan;
    struct io_request *io = request->io = calloc(1, sizeof *io);
    if (!io)
        return FAIL_NO_MEMORY("a request");
    io->request = request;
    io->storage = storage;
    io->order = calloc(plan->count, sizeof *io->order);
    io->outcomes = calloc(plan->count, sizeof *io->outcomes);
    kvf_status status = io->order && io->outcomes ? KVF_OK : FAIL_NO_MEMORY("a request");
    for (size_t i = 0; !status && i < plan->count; i++) {
        if (plan->segments[i].length)
            io->order[io->order_count++] = i;
    }
    if (!status)
        status = plan_sort(plan, REMOTE, true, &io->order, io->order_count);
    if (!status && storage->traits.max_parts)
        status = find_objects(io);
    return status ? status : io_request_classify(io);
}

static kvf_status check_write(const struct io_request *io, size_t position,
                              const struct kvf_file *file)
{
    const struct segment *segment = segment_at(io, position);
    uint64_t offset = segment->address[REMOTE];
    if (file->read_only)
        return KVF_FAIL(KVF_ERR_INVALID, "it was opened read-only");
    if (file->write_alignment > 1 && (offset | segment->length) % file->write_alignment)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "with O_DIRECT, both must be aligned to multiples of %" PRIu32,
                        file->write_alignment);
    if (!io->objects)
        return KVF_OK;

    const struct segment *before =
        starts_a_file(io, position) ? NULL : segment_at(io, position - 1);
    uint64_t expected = before ? before->address[REMOTE] + before->length : 0;
    if (offset != expected)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "an object is written whole, so its descriptors must follow each other "
                        "from offset 0, and this one should be at %" PRIu64,
                        expected);
    if (offset + segment->length > io->storage->traits.max_object_bytes)
        return KVF_FAIL(KVF_ERR_LIMIT, "an object can have %" PRIu64 " bytes",
                        io->storage->traits.max_object_bytes);
    return KVF_OK;
}

static void choose_parts(struct io_request *io)
{
    unsigned max_parts = io->storage->traits.max_parts;
    for (size_t i = 0; io->objects && i < io->object_count; i++) {
        struct kvf_object *work = &io->objects[i].work;
        work->part_bytes = max_u64(io->batch_bytes, (work->length - 1) / max_parts + 1);
        work->parts = (unsigned)((work->length - 1) / work->part_bytes + 1);
    }
}

kvf_status io_request_classify(struct io_request *io)
{
    struct request *request = io->request;
    const struct storage *storage = io->storage;
    struct region_map *map = request->regions[REMOTE];
    const struct region *region = NULL;
    kvf_status status = KVF_OK;
    uint64_t max_writers = 0;
    io->max_threads = 1;
    io->batch_bytes = 256 * KIB;

    pthread_rwlock_rdlock(&map->lock);
    for (size_t i = 0; !status && i < io->order_count; i++) {
        const struct segment *segment = segment_at(io, i);
        struct place at = {request->plan.type[REMOTE], segment->device[REMOTE],
                           segment->address[REMOTE]};
        if (!region_holds(region, at.device, at.address))
            region = region_map_at(map, at, request->filter[REMOTE]);
        if (!region) {
            status = KVF_FAIL(KVF_ERR_NOT_FOUND, "the file of descriptor %zu " DEREGISTERED_SINCE,
                              io->order[i]);
            break;
        }
        const struct kvf_file *file = file_of(storage, region);
        io->max_threads = (unsigned)max_u64(io->max_threads, file->max_threads);
        io->batch_bytes = max_u64(io->batch_bytes, file->batch_bytes);
        if (starts_a_file(io, i))
            max_writers += file->serialises_writes ? 1 : max_u64(file->max_threads, 1);
        status = request->op == KVF_WRITE ? check_write(io, i, file) : KVF_OK;
        if (status)
            kvf_set_error(
                "cannot write descriptor %zu (offset %" PRIu64 ", length %" PRIu64 ") to %s: %s",
                io->order[i], at.address, segment->length, file_label(file).text, kvf_last_error());
    }
    pthread_rwlock_unlock(&map->lock);
    if (request->plan.type[LOCAL] == KVF_MEM_VRAM && !io->objects)
        io->batch_bytes = min_u64(io->batch_bytes, MAX_STAGED_BYTES);
    if (status || request->op == KVF_READ)
        return status;
    /* With GPU memory, one thread stages while another writes. */
    if (request->plan.type[LOCAL] == KVF_MEM_DRAM && max_writers && max_writers < io->max_threads) {
        io->max_threads = (unsigned)max_writers;
        io->batch_bytes = max_u64(io->batch_bytes, LONE_WRITER_BYTES);
    }
    choose_parts(io);
    return KVF_OK;
}
