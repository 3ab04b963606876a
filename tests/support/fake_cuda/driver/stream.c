/* The calls on streams and events. */
#include "internal.h"

struct CUevent_st {
    struct object object;
    bool timed;
    struct marker *marker;
    uint64_t capture; /* the one in which it was last recorded, or 0 */
    cuda_stream captured_on;
};

static cuda_stream internal_stream(void)
{
    cuda_stream stream = queue_create(current(), true);
    stream->internal = true;
    return stream;
}

static cuda_stream per_thread_stream(void)
{
    for (struct object *object = objects; object; object = object->next) {
        cuda_stream stream = (cuda_stream)object;
        if (object->kind == STREAM && object->context == current() && stream->per_thread &&
            pthread_equal(stream->owner, pthread_self()))
            return stream;
    }
    cuda_stream stream = internal_stream();
    stream->per_thread = true;
    stream->owner = pthread_self();
    return stream;
}

cuda_result stream_find(cuda_stream *stream)
{
    if (*stream && *stream != LEGACY_STREAM && *stream != PER_THREAD_STREAM) {
        if (!object_exists(*stream, STREAM) || (*stream)->closing)
            return CUDA_INVALID_HANDLE;
        return (*stream)->object.context->sticky;
    }
    CHECK(admit(HEALTHY));
    if (*stream != PER_THREAD_STREAM && !current()->legacy)
        current()->legacy = internal_stream();
    *stream = *stream == PER_THREAD_STREAM ? per_thread_stream() : current()->legacy;
    return CUDA_OK;
}

cuda_result stream_for_work(cuda_stream *stream)
{
    CHECK(stream_find(stream));
    if ((*stream)->object.context != current())
        return CUDA_INVALID_HANDLE;
    return capture_allows_use(*stream);
}

cuda_result cuStreamCreate(cuda_stream *stream, unsigned flags)
{
    ENTER(HEALTHY);
    if (flags > STREAM_NON_BLOCKING)
        return CUDA_INVALID_VALUE;
    *stream = queue_create(current(), flags != STREAM_NON_BLOCKING);
    counters.streams++;
    return CUDA_OK;
}

cuda_result cuStreamCreateWithPriority(cuda_stream *stream, unsigned flags, int priority)
{
    (void)priority;
    return cuStreamCreate(stream, flags);
}

cuda_result cuStreamDestroy_v2(cuda_stream stream)
{
    ENTER(DRIVER);
    if (!object_exists(stream, STREAM) || stream->closing)
        return CUDA_INVALID_HANDLE;
    queue_close(stream);
    return stream->object.context->sticky;
}

cuda_result cuStreamGetCtx(cuda_stream stream, cuda_context *context)
{
    ENTER(DRIVER);
    CHECK(stream_find(&stream));
    *context = stream->object.context;
    return CUDA_OK;
}

static cuda_result stream_for_waiting(cuda_stream *stream)
{
    CHECK(stream_find(stream));
    if ((*stream)->capture)
        return capture_invalidate((*stream)->capture, CUDA_CAPTURE_UNSUPPORTED);
    CHECK(capture_allows_use(*stream));
    return capture_allows_unsafe_call();
}

cuda_result cuStreamQuery(cuda_stream stream)
{
    ENTER(DRIVER);
    CHECK(stream_for_waiting(&stream));
    return queue_is_idle(stream) ? CUDA_OK : CUDA_NOT_READY;
}

cuda_result cuStreamSynchronize(cuda_stream stream)
{
    ENTER(DRIVER);
    CHECK(stream_for_waiting(&stream));
    cuda_context context = stream->object.context;
    queue_drain(stream);
    return context->sticky;
}

cuda_result cuLaunchHostFunc(cuda_stream stream, cuda_host_function function, void *argument)
{
    ENTER(HEALTHY);
    CHECK(stream_for_work(&stream));
    if (!stream->capture)
        queue_add(stream,
                  (struct work){.kind = WORK_HOST, .function = function, .argument = argument});
    return CUDA_OK;
}

cuda_result cuEventCreate(cuda_event *event, unsigned flags)
{
    ENTER(HEALTHY);
    if (flags > (EVENT_NO_TIMING | 1))
        return CUDA_INVALID_VALUE;
    *event = object_create(sizeof **event, EVENT, current());
    (*event)->timed = !(flags & EVENT_NO_TIMING);
    counters.events++;
    return CUDA_OK;
}

void event_destroy(cuda_event event)
{
    object_remove(event);
    marker_release(event->marker);
    free(event);
    counters.events--;
}

cuda_result cuEventDestroy_v2(cuda_event event)
{
    ENTER(DRIVER);
    if (!object_exists(event, EVENT))
        return CUDA_INVALID_HANDLE;
    cuda_result sticky = event->object.context->sticky;
    event_destroy(event);
    return sticky;
}

cuda_result cuEventRecord(cuda_event event, cuda_stream stream)
{
    ENTER(DRIVER);
    CHECK(stream_find(&stream));
    if (!object_exists(event, EVENT) || event->object.context != stream->object.context)
        return CUDA_INVALID_HANDLE;
    CHECK(capture_allows_use(stream));
    marker_release(event->marker);
    event->marker = stream->capture ? NULL : queue_mark(stream, false);
    event->capture = stream->capture ? stream->capture->id : 0;
    event->captured_on = stream;
    return CUDA_OK;
}

/* Waiting for a captured event draws the stream into the capture, or joins two of its streams. */
static cuda_result wait_in_capture(cuda_stream stream, cuda_event event)
{
    cuda_graph capture = capture_find(event->capture);
    if (!capture)
        return CUDA_INVALID_VALUE;
    if (stream == stream->object.context->legacy)
        return capture_invalidate(capture, CUDA_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != capture)
        return capture_invalidate(stream->capture, CUDA_CAPTURE_MERGE);
    if (!stream->capture) {
        stream->capture = capture;
        stream->unjoined = true;
    } else if (event->captured_on != stream && object_exists(event->captured_on, STREAM)) {
        event->captured_on->unjoined = false;
    }
    return CUDA_OK;
}

cuda_result cuStreamWaitEvent(cuda_stream stream, cuda_event event, unsigned flags)
{
    ENTER(DRIVER);
    CHECK(stream_find(&stream));
    if (!object_exists(event, EVENT))
        return CUDA_INVALID_HANDLE;
    if (flags)
        return CUDA_INVALID_VALUE;
    CHECK(capture_allows_use(stream));
    if (event->capture)
        return wait_in_capture(stream, event);
    if (!event->marker)
        return CUDA_OK;
    if (stream->capture)
        return capture_invalidate(stream->capture, CUDA_CAPTURE_ISOLATION);
    event->marker->references++;
    queue_add(stream, (struct work){.kind = WORK_WAIT, .marker = event->marker});
    return CUDA_OK;
}

static cuda_result query(cuda_event event)
{
    if (!object_exists(event, EVENT))
        return CUDA_INVALID_HANDLE;
    CHECK(event->object.context->sticky);
    if (event->capture)
        return capture_invalidate(capture_find(event->capture), CUDA_CAPTURED_EVENT);
    CHECK(capture_allows_unsafe_call());
    return !event->marker || event->marker->reached ? CUDA_OK : CUDA_NOT_READY;
}

cuda_result cuEventQuery(cuda_event event)
{
    ENTER(DRIVER);
    return query(event);
}

cuda_result cuEventSynchronize(cuda_event event)
{
    ENTER(DRIVER);
    cuda_result result = query(event);
    if (result != CUDA_NOT_READY)
        return result;
    cuda_context context = event->object.context;
    marker_await(event->marker);
    return context->sticky;
}

cuda_result cuEventElapsedTime(float *milliseconds, cuda_event start, cuda_event end)
{
    ENTER(DRIVER);
    CHECK(query(start));
    CHECK(query(end));
    if (!start->timed || !end->timed || !start->marker || !end->marker)
        return CUDA_INVALID_HANDLE;
    *milliseconds = (float)(end->marker->milliseconds - start->marker->milliseconds);
    return CUDA_OK;
}
