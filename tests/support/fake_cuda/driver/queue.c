/* The thread behind each stream, and the order between streams. */
#include "internal.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

static cuda_stream stream_from(struct object *object, cuda_context context)
{
    while (object && (object->kind != STREAM || (context && object->context != context)))
        object = object->next;
    return (cuda_stream)object;
}

/* In one context, or in all if that is NULL. */
static cuda_stream first_stream(cuda_context context)
{
    return stream_from(objects, context);
}

static cuda_stream next_stream(cuda_stream stream, cuda_context context)
{
    return stream_from(stream->object.next, context);
}

void queues_wake(void)
{
    for (cuda_stream each = first_stream(NULL); each; each = next_stream(each, NULL))
        if (each->first)
            pthread_cond_signal(&each->wake);
}

void marker_release(struct marker *marker)
{
    if (marker && --marker->references == 0)
        free(marker);
}

void marker_await(struct marker *marker)
{
    marker->references++;
    while (!marker->reached)
        pthread_cond_wait(&progress, &lock);
    marker_release(marker);
}

static void reach(struct marker *marker)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    marker->milliseconds = (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
    marker->reached = true;
    pthread_cond_broadcast(&progress);
    queues_wake();
}

static bool can_start(cuda_stream stream)
{
    const struct work *work = stream->first;
    if (!work)
        return false;
    if (stream->object.context->sticky)
        return true;
    if (settings.hold && !work->synchronous)
        return false;
    return work->kind != WORK_WAIT || work->marker->reached;
}

static bool counts_down(atomic_long *left)
{
    return *left > 0 && atomic_fetch_sub(left, 1) == 1;
}

static cuda_result perform(cuda_context context, const struct work *work)
{
    if ((work->kind == WORK_KERNEL && counts_down(&settings.fail_launch)) ||
        (work->kind == WORK_COPY && !work->synchronous && counts_down(&settings.fail_copy)))
        return CUDA_LAUNCH_FAILED;
    cuda_result result = CUDA_OK;
    pthread_mutex_unlock(&lock);
    if (work->kind == WORK_HOST) {
        work->function(work->argument);
    } else {
        pthread_rwlock_rdlock(&space_lock);
        result = work->kind == WORK_KERNEL ? run_kernel(context, work) : run_copy(work);
        pthread_rwlock_unlock(&space_lock);
    }
    pthread_mutex_lock(&lock);
    return result;
}

/* Work stays in the queue while it runs, so an empty queue is an idle stream. */
static void run_first(cuda_stream stream)
{
    cuda_context context = stream->object.context;
    struct work *work = stream->first;
    if (work->kind == WORK_SIGNAL) {
        reach(work->marker);
    } else if (work->kind != WORK_WAIT && !context->sticky) {
        cuda_result result = perform(context, work);
        if (result && !context->sticky) {
            context->sticky = result;
            queues_wake();
        }
    }
    stream->first = work->next;
    marker_release(work->marker);
    free(work->staged);
    free(work);
}

static void *serve(void *argument)
{
    cuda_stream stream = argument;
    forbid_calls_on_this_thread();
    LOCK();
    bool rested = true;
    while (stream->first || !stream->closing) {
        if (!can_start(stream)) {
            pthread_cond_wait(&stream->wake, &lock);
            rested = true;
        } else if (rested && settings.delay_us > 0) {
            pthread_mutex_unlock(&lock);
            usleep((useconds_t)settings.delay_us);
            pthread_mutex_lock(&lock);
            rested = false;
        } else {
            run_first(stream);
        }
    }
    object_remove(stream);
    pthread_cond_destroy(&stream->wake);
    free(stream);
    pthread_cond_broadcast(&progress);
    return NULL;
}

cuda_stream queue_create(cuda_context context, bool blocking)
{
    cuda_stream stream = object_create(sizeof *stream, STREAM, context);
    stream->blocking = blocking;
    pthread_cond_init(&stream->wake, NULL);
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, stream) != 0)
        abort();
    pthread_setname_np(thread, "fake_cuda-stream");
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return stream;
}

void queue_close(cuda_stream stream)
{
    if (stream->closing)
        return;
    if (stream->capture && stream->capture->origin == stream) {
        cuda_graph capture = stream->capture;
        capture_end(capture);
        object_remove(capture);
        free(capture);
    }
    counters.streams -= !stream->internal;
    stream->closing = true;
    pthread_cond_signal(&stream->wake);
}

static void append(cuda_stream stream, struct work work)
{
    struct work *added = allocate(sizeof *added);
    *added = work;
    if (stream->first) {
        stream->last->next = added;
    } else {
        stream->first = added;
        pthread_cond_signal(&stream->wake);
    }
    stream->last = added;
}

static struct work new_signal(bool synchronous)
{
    struct marker *marker = allocate(sizeof *marker);
    marker->references = 2;
    return (struct work){.kind = WORK_SIGNAL, .marker = marker, .synchronous = synchronous};
}

/* The legacy stream and the blocking streams of its context wait for each other. */
static bool must_follow(cuda_stream stream, cuda_stream other)
{
    cuda_stream legacy = stream->object.context->legacy;
    return other != stream && other->first && stream->blocking && other->blocking &&
           (stream == legacy || other == legacy);
}

void queue_add(cuda_stream stream, struct work work)
{
    cuda_context context = stream->object.context;
    for (cuda_stream other = first_stream(context); other; other = next_stream(other, context))
        if (must_follow(stream, other)) {
            struct work point = new_signal(true);
            append(other, point);
            point.kind = WORK_WAIT;
            append(stream, point);
        }
    append(stream, work);
}

struct marker *queue_mark(cuda_stream stream, bool synchronous)
{
    struct work point = new_signal(synchronous);
    queue_add(stream, point);
    return point.marker;
}

bool queue_is_idle(cuda_stream stream)
{
    cuda_context context = stream->object.context;
    if (stream == context->legacy)
        for (cuda_stream other = first_stream(context); other; other = next_stream(other, context))
            if (must_follow(stream, other))
                return false;
    return !stream->first;
}

void queue_drain(cuda_stream stream)
{
    if (queue_is_idle(stream))
        return;
    struct marker *marker = queue_mark(stream, true);
    while (!marker->reached)
        pthread_cond_wait(&progress, &lock);
    marker_release(marker);
}

void queues_drain(cuda_context context)
{
    /* The streams may change during a wait, so all are marked first. */
    size_t count = 0, marked = 0;
    for (cuda_stream each = first_stream(context); each; each = next_stream(each, context))
        count++;
    struct marker **markers = allocate(count * sizeof(struct marker *));
    for (cuda_stream each = first_stream(context); each; each = next_stream(each, context))
        if (each->first)
            markers[marked++] = queue_mark(each, true);
    for (size_t i = 0; i < marked; i++) {
        while (!markers[i]->reached)
            pthread_cond_wait(&progress, &lock);
        marker_release(markers[i]);
    }
    free(markers);
}

void queues_destroy(cuda_context context)
{
    for (cuda_stream each = first_stream(context); each; each = next_stream(each, context))
        queue_close(each);
    queues_wake();
    while (first_stream(context))
        pthread_cond_wait(&progress, &lock);
    context->legacy = NULL;
}
