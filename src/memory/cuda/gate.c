#include "memory/cuda/gate.h"

#include "base/error.h"
#include "memory/cuda/gpu.h"

#include <stdlib.h>

/* NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD mean a stream of whichever context is current. */
#define LAST_DEFAULT_STREAM 2

static kvf_status record(struct gate *gate, cuda_stream stream)
{
    cuda_event event;
    kvf_status status = cuda_check(cuda.event_create(&event, EVENT_NO_TIMING), "create an event");
    if (status)
        return status;
    status = cuda_check(cuda.event_record(event, stream), "mark the stream");
    if (status)
        cuda.event_destroy(event);
    else
        gate->event = event;
    return status;
}

static kvf_status enter_default_context(struct gate *gate, cuda_context preferred,
                                        struct cuda_visit *visit)
{
    gate->context = preferred;
    if (!preferred && (cuda.context_current(&gate->context) != CUDA_OK || !gate->context))
        return KVF_FAIL(KVF_ERR_INVALID,
                        "the request has no GPU memory here, and this thread no CUDA context");
    return cuda_enter(gate->context, visit);
}

static kvf_status behind_stream(struct gate *gate, cuda_stream stream, cuda_context preferred)
{
    struct cuda_visit visit;
    kvf_status status = cuda_load();
    if (!status && (uintptr_t)stream > LAST_DEFAULT_STREAM)
        status = cuda_check(cuda.stream_context(stream, &preferred), "use the stream");
    if (!status)
        status = enter_default_context(gate, preferred, &visit);
    if (status)
        return status;
    unsigned capturing = 0;
    status = cuda_check(cuda.stream_is_capturing(stream, &capturing), "use the stream");
    if (!status && capturing)
        status = KVF_FAIL(KVF_ERR_INVALID,
                          "the stream is being captured into a graph, so its work does not run");
    if (!status)
        status = record(gate, stream);
    cuda_leave(&visit);
    return status;
}

static cuda_context context_of(const struct kvf_stream *stream, struct region_map *regions,
                               cuda_context otherwise)
{
    pthread_rwlock_rdlock(&regions->lock);
    const struct region *region =
        region_map_at(regions, (struct place){KVF_MEM_VRAM, stream->device, stream->address},
                      (struct region_filter){UINT32_MAX, UINT64_MAX});
    cuda_context context = region && region->gpu ? region->gpu->context : otherwise;
    pthread_rwlock_unlock(&regions->lock);
    return context;
}

static kvf_status add_stream(struct gate *first, cuda_stream stream, cuda_context preferred)
{
    for (const struct gate *gate = first->event ? first : NULL; gate; gate = gate->next) {
        if (gate->stream == stream &&
            ((uintptr_t)stream > LAST_DEFAULT_STREAM || gate->context == preferred))
            return KVF_OK;
    }
    struct gate *gate = first;
    if (first->event) {
        gate = calloc(1, sizeof *gate);
        if (!gate)
            return FAIL_NO_MEMORY("waiting for a stream");
        gate->next = first->next;
        first->next = gate;
    }
    gate->stream = stream;
    return behind_stream(gate, stream, preferred);
}

kvf_status gate_behind_streams(struct gate *gate, const struct kvf_stream *streams, size_t count,
                               struct region_map *regions, cuda_context preferred)
{
    kvf_status status = count && !streams ? FAIL_NULL(streams) : KVF_OK;
    for (size_t i = 0; !status && i < count; i++)
        status = add_stream(gate, streams[i].stream, context_of(&streams[i], regions, preferred));
    if (status)
        gate_remove(gate);
    return status;
}

/* An event of our own, since the application may record its event again, or destroy it. */
static kvf_status copy_event(struct gate *gate, cuda_event event)
{
    cuda_stream stream;
    kvf_status status =
        cuda_check(cuda.stream_create(&stream, STREAM_NON_BLOCKING, 0), "create a stream");
    if (status)
        return status;
    status = cuda_check(cuda.stream_wait_event(stream, event, 0), "wait for the event");
    if (!status)
        status = record(gate, stream);
    cuda.stream_destroy(stream);
    return status;
}

kvf_status gate_behind_event(struct gate *gate, cuda_event event, cuda_context preferred)
{
    struct cuda_visit visit;
    kvf_status status = cuda_load();
    if (!status)
        status = enter_default_context(gate, preferred, &visit);
    if (status)
        return status;
    cuda_result result = cuda.event_query(event);
    status =
        result == CUDA_NOT_READY ? copy_event(gate, event) : cuda_check(result, "use the event");
    cuda_leave(&visit);
    return status;
}

static kvf_status test_event(const struct gate *gate)
{
    struct cuda_visit visit;
    kvf_status status = cuda_enter(gate->context, &visit);
    if (status)
        return status;
    cuda_result result = cuda.event_query(gate->event);
    cuda_leave(&visit);
    return result == CUDA_NOT_READY
               ? KVF_IN_PROGRESS
               : cuda_check(result, "finish the work that the request waits for");
}

kvf_status gate_test(const struct gate *gate)
{
    kvf_status status = KVF_OK;
    for (; gate && !status; gate = gate->next)
        status = test_event(gate);
    return status;
}

static void destroy_event(struct gate *gate)
{
    struct cuda_visit visit;
    if (gate->event && cuda_enter(gate->context, &visit) == KVF_OK) {
        cuda.event_destroy(gate->event);
        cuda_leave(&visit);
    }
    gate->event = NULL;
}

void gate_remove(struct gate *gate)
{
    for (struct gate *other; (other = gate->next);) {
        gate->next = other->next;
        destroy_event(other);
        free(other);
    }
    destroy_event(gate);
}
