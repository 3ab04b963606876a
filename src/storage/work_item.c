/* Cuts a request into work items, and records the outcome of each descriptor. */
#include "storage/internal.h"

#include <inttypes.h>

void io_request_reset(struct io_request *io)
{
    if (io->failures)
        memset(io->outcomes, 0, io->request->plan.count);
    io->request->route = KVF_ROUTE_STORAGE;
    io->failures = 0;
    io->next_object = 0;
    io->unpaid_bytes = 0;
    io->stop_cause = KVF_ERR_BACKEND; /* for extents that a driver skips without a stop */
    atomic_store(&io->stop, false);
}

static bool has_begun(const struct io_request *io, const struct object *object)
{
    return cursor_is_before((struct cursor){object->first, 0}, io->request->cursor);
}

static struct object *enter_object(struct io_request *io)
{
    struct object *object = &io->objects[io->next_object];
    if (!has_begun(io, object)) {
        object->has_failed = false;
        object->work.upload = NULL;
        object->work.version = object->work.sums[0] = object->work.sums[1] = 0;
    }
    object->in_flight++;
    return object;
}

/* Returns UINT64_MAX where the segments overlap, or lie in different files. */
static uint64_t gap_between(const struct segment *before, const struct segment *segment)
{
    uint64_t end = before->address[REMOTE] + before->length;
    bool is_after =
        before->device[REMOTE] == segment->device[REMOTE] && end <= segment->address[REMOTE];
    return is_after ? segment->address[REMOTE] - end : UINT64_MAX;
}

struct work_item io_request_next_item(struct io_request *io)
{
    struct request *request = io->request;
    struct work_item item = {.io = io, .object = io->uncommitted, .from = request->cursor};
    if (item.object) {
        item.object->in_flight++;
        io->uncommitted = NULL;
        io->storage->uncommitted--;
        return item;
    }
    item.object = io->objects ? enter_object(io) : NULL;
    const struct kvf_storage_traits *traits = &io->storage->traits;
    bool is_part = item.object && request->op == KVF_WRITE;
    uint64_t max_bytes = is_part ? item.object->work.part_bytes : io->batch_bytes;
    size_t end = item.object ? item.object->end : io->order_count;
    size_t max_fragments = item.object ? SIZE_MAX : KVF_MAX_FILE_VECTORS;

    struct cursor at = request->cursor;
    const struct segment *before = NULL;
    uint64_t gaps = 0;
    for (unsigned extents = 0; at.index < end && item.bytes < max_bytes; item.fragments++) {
        const struct segment *segment = segment_at(io, at.index);
        uint64_t length = min_u64(segment->length - at.offset, max_bytes - item.bytes);
        bool is_cut = at.offset + length < segment->length;
        uint64_t gap = before ? gap_between(before, segment) : 0;
        extents += !before || gap;
        gaps += gap;
        if (item.object && (gap > traits->max_gap_bytes || gaps > max_bytes))
            break;
        /* In a file a block is cut only at multiples of a batch, which keeps it aligned. */
        if (before && (extents > traits->batch_extents || item.fragments == max_fragments ||
                       (is_cut && !is_part)))
            break;
        item.bytes += length;
        at = is_cut ? (struct cursor){at.index, at.offset + length}
                    : (struct cursor){at.index + 1, 0};
        before = segment;
    }
    request->cursor = at;
    io->next_object += item.object && at.index == end;
    return item;
}

/* For positions in the request's order. A descriptor keeps its first failure. */
static void fail_descriptors(struct io_request *io, size_t first, size_t end, kvf_status status)
{
    for (size_t i = first; i < end; i++) {
        if (io->outcomes[io->order[i]])
            continue;
        io->outcomes[io->order[i]] = (int8_t)status;
        io->failures++;
    }
}

/* An object is written whole or not at all, so the descriptors of a WRITE fail together. */
static void fail_object(struct io_request *io, struct object *object, kvf_status status)
{
    if (!object || object->has_failed || io->request->op == KVF_READ)
        return;
    object->has_failed = true;
    fail_descriptors(io, object->first, object->end, status);
}

/* Only the first failure of a post is reported. */
static void record_failure(struct io_request *io, kvf_status status, const char *label,
                           const char *why)
{
    request_set_error(io->request, status, "%s %.200s over %s: %s",
                      io->request->op == KVF_READ ? "READ from" : "WRITE to", label,
                      io->storage->config.backend_name, why);
}

void io_request_stop(struct io_request *io, kvf_status status)
{
    struct request *request = io->request;
    record_failure(io, status, "storage", kvf_last_error());
    if (atomic_exchange(&io->stop, true))
        return;
    io->stop_cause = status;
    fail_descriptors(io, request->cursor.index, io->order_count, status);

    struct object *object =
        io->next_object < io->object_count ? &io->objects[io->next_object] : NULL;
    if (object && request->op == KVF_WRITE && has_begun(io, object)) {
        fail_object(io, object, status);
        io->uncommitted = object->in_flight ? NULL : object;
        io->storage->uncommitted += !object->in_flight;
    }
    request->cursor = (struct cursor){io->order_count, 0};
}

void io_request_fail_commit(struct io_request *io, struct object *object, kvf_status status)
{
    record_failure(io, KVF_ERR_BACKEND, "storage", kvf_last_error());
    fail_object(io, object, status);
}

void io_request_fail_item(struct io_request *io, const struct work_item *item, kvf_status status)
{
    io_request_stop(io, status);
    fail_descriptors(io, item->from.index, item->from.index + item->fragments, status);
    fail_object(io, item->object, status);
}

static void add_reason(struct request *request, const char *text)
{
    char *reason = request->reason;
    size_t used = strlen(reason);
    if (text && !strstr(reason, text))
        snprintf(reason + used, ROUTE_REASON_BYTES - used, "%s%s", used ? "; " : "", text);
}

static void record_route(struct io_request *io, const struct io_thread *thread)
{
    const struct kvf_batch *batch = &thread->batch;
    io->request->operations += batch->operations;
    add_reason(io->request, batch->route_reason);
    if (thread->is_staged) {
        add_reason(io->request, "staged through host memory");
        add_reason(io->request, batch->extents->file->why_staged);
    }
}

static void record_extent_failure(struct io_request *io, const struct io_thread *thread,
                                  size_t position)
{
    const struct segment *segment = segment_at(io, position);
    kvf_set_error("descriptor %zu (offset %" PRIu64 ", length %" PRIu64 "): %s",
                  io->order[position], segment->address[REMOTE], segment->length, thread->error);
    /* As with NIXL, whatever a store reports is KVF_ERR_BACKEND. The outcomes tell more. */
    record_failure(io, KVF_ERR_BACKEND, file_label(thread->first_failure->file).text,
                   kvf_last_error());
}

void io_request_account(struct io_request *io, const struct io_thread *thread)
{
    const struct work_item *item = &thread->item;
    kvf_status unreachable = KVF_OK;
    record_route(io, thread);
    for (size_t i = 0; i < item->fragments; i++) {
        const struct fragment *fragment = &thread->fragments[i];
        size_t position = item->from.index + i;
        if (fragment_is_done(thread, fragment)) {
            io->request->stats.bytes_done += fragment->length;
            io->request->direct_bytes += thread->batch.in_vram ? fragment->length : 0;
            continue;
        }
        const struct kvf_extent *extent = &thread->extents[fragment->extent];
        if (extent == thread->first_failure && !io->request->status)
            record_extent_failure(io, thread, position);
        bool was_stopped = !extent->status || extent->status == KVF_ERR_CANCELED;
        kvf_status status = was_stopped ? io->stop_cause : extent->status;
        fail_descriptors(io, position, position + 1, status);
        fail_object(io, item->object, status);
        if (status == KVF_ERR_DISCONNECTED || status == KVF_ERR_STALLED)
            unreachable = status;
    }
    if (item->object && thread->batch.fails_object && thread->first_failure)
        fail_descriptors(io, item->object->first, item->object->end, thread->first_failure->status);
    if (unreachable)
        io_request_stop(io, unreachable);
}

void io_request_count_failures(struct io_request *io)
{
    struct request *request = io->request;
    if (io->failures)
        record_failure(io, KVF_ERR_BACKEND, "storage", "the driver left a batch unfinished");
    if (!request->status || request->plan.count == 1)
        return;
    size_t used = strlen(request->error);
    snprintf(request->error + used, sizeof request->error - used, "; %zu of %zu descriptors failed",
             io->failures, request->plan.count);
}
