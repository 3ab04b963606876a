/* Stream capture: what it forbids, and what breaks it. Captured work is dropped, since no call
 * here launches a graph. */
#include "internal.h"

static _Thread_local unsigned thread_mode = CAPTURE_GLOBAL;

static cuda_graph as_capture(struct object *object)
{
    return object->kind == GRAPH && ((cuda_graph)object)->origin ? (cuda_graph)object : NULL;
}

cuda_graph capture_find(uint64_t id)
{
    for (struct object *object = objects; object; object = object->next)
        if (as_capture(object) && as_capture(object)->id == id)
            return as_capture(object);
    return NULL;
}

cuda_result capture_invalidate(cuda_graph capture, cuda_result result)
{
    if (capture)
        capture->invalidated = true;
    return result;
}

static bool forbids_unsafe_calls(cuda_graph capture)
{
    if (pthread_equal(capture->thread, pthread_self()))
        return capture->mode != CAPTURE_RELAXED;
    return capture->mode == CAPTURE_GLOBAL && thread_mode == CAPTURE_GLOBAL;
}

cuda_result capture_allows_unsafe_call(void)
{
    cuda_result result = CUDA_OK;
    if (thread_mode != CAPTURE_RELAXED)
        for (struct object *object = objects; object; object = object->next)
            if (as_capture(object) && forbids_unsafe_calls(as_capture(object)))
                result = capture_invalidate(as_capture(object), CUDA_CAPTURE_UNSUPPORTED);
    return result;
}

/* The capture of a stream in the context, if there is one. */
static cuda_graph capture_in(cuda_context context, bool blocking_only)
{
    for (struct object *object = objects; object; object = object->next) {
        cuda_stream stream = (cuda_stream)object;
        if (object->kind == STREAM && object->context == context && stream->capture &&
            (stream->blocking || !blocking_only))
            return stream->capture;
    }
    return NULL;
}

static cuda_graph capture_behind_legacy(cuda_stream stream)
{
    cuda_context context = stream->object.context;
    return stream == context->legacy ? capture_in(context, true) : NULL;
}

cuda_result capture_allows_use(cuda_stream stream)
{
    if (stream->capture)
        return stream->capture->invalidated ? CUDA_CAPTURE_INVALIDATED : CUDA_OK;
    cuda_graph capture = capture_behind_legacy(stream);
    return capture ? capture_invalidate(capture, CUDA_CAPTURE_IMPLICIT) : CUDA_OK;
}

cuda_result capture_allows_synchronize(cuda_context context)
{
    cuda_graph capture = capture_in(context, false);
    return capture ? capture_invalidate(capture, CUDA_CAPTURE_UNSUPPORTED) : CUDA_OK;
}

cuda_result cuThreadExchangeStreamCaptureMode(unsigned *mode)
{
    ENTER(DRIVER);
    if (*mode > CAPTURE_RELAXED)
        return CUDA_INVALID_VALUE;
    unsigned previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_OK;
}

cuda_result cuStreamIsCapturing(cuda_stream stream, unsigned *status)
{
    ENTER(DRIVER);
    CHECK(stream_find(&stream));
    if (capture_behind_legacy(stream))
        return CUDA_CAPTURE_IMPLICIT;
    if (!stream->capture)
        *status = CAPTURE_STATUS_NONE;
    else
        *status = stream->capture->invalidated ? CAPTURE_STATUS_INVALIDATED : CAPTURE_STATUS_ACTIVE;
    return CUDA_OK;
}

cuda_result cuStreamBeginCapture_v2(cuda_stream stream, unsigned mode)
{
    static uint64_t last_id;
    ENTER(DRIVER);
    CHECK(stream_find(&stream));
    if (mode > CAPTURE_RELAXED)
        return CUDA_INVALID_VALUE;
    if (stream == stream->object.context->legacy)
        return CUDA_CAPTURE_UNSUPPORTED;
    if (stream->capture)
        return CUDA_ILLEGAL_STATE;
    cuda_graph capture = object_create(sizeof *capture, GRAPH, NULL);
    capture->id = ++last_id;
    capture->origin = stream;
    capture->thread = pthread_self();
    capture->mode = mode;
    stream->capture = capture;
    return CUDA_OK;
}

cuda_result capture_end(cuda_graph capture)
{
    cuda_result result = CUDA_OK;
    for (struct object *object = objects; object; object = object->next) {
        cuda_stream stream = (cuda_stream)object;
        if (object->kind != STREAM || stream->capture != capture)
            continue;
        if (stream->unjoined)
            result = CUDA_CAPTURE_UNJOINED;
        stream->capture = NULL;
        stream->unjoined = false;
    }
    capture->origin = NULL;
    return capture->invalidated ? CUDA_CAPTURE_INVALIDATED : result;
}

cuda_result cuStreamEndCapture(cuda_stream stream, cuda_graph *graph)
{
    ENTER(DRIVER);
    CHECK(stream_find(&stream));
    cuda_graph capture = stream->capture;
    *graph = NULL;
    if (!capture)
        return CUDA_ILLEGAL_STATE;
    if (capture->origin != stream)
        return capture_invalidate(capture, CUDA_CAPTURE_UNMATCHED);
    if (capture->mode != CAPTURE_RELAXED && !pthread_equal(capture->thread, pthread_self()))
        return capture_invalidate(capture, CUDA_CAPTURE_WRONG_THREAD);
    cuda_result result = capture_end(capture);
    if (result == CUDA_OK) {
        *graph = capture;
    } else {
        object_remove(capture);
        free(capture);
    }
    return result;
}

cuda_result cuGraphDestroy(cuda_graph graph)
{
    ENTER(DRIVER);
    if (!object_exists(graph, GRAPH))
        return CUDA_INVALID_VALUE;
    object_remove(graph);
    free(graph);
    return CUDA_OK;
}
