#include "memory/cuda/gate.h"

#include "base/error.h"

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

kvf_status gate_behind_stream(struct gate *gate, cuda_stream stream, cuda_context preferred)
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
    kvf_status status = event ? cuda_load() : FAIL_NULL(event);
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

kvf_status gate_test(const struct gate *gate)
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

void gate_remove(struct gate *gate)
{
    struct cuda_visit visit;
    if (gate->event && cuda_enter(gate->context, &visit) == KVF_OK) {
        cuda.event_destroy(gate->event);
        cuda_leave(&visit);
    }
    gate->event = NULL;
}
