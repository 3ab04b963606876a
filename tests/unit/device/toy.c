/* A kind of device with only the required operations. All its streams are one queue, which runs a
 * batch each time an event is polled, so bytes arrive only for a caller that waits. */
#include "toy.h"

#include "base/error.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/mman.h>

static unsigned char contents[TOY_BYTES];
static uint64_t start;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const struct copy_batch *queue[4 * MAX_DEVICE_BATCHES];
static uint64_t queued, finished;

uint64_t toy_memory(void)
{
    if (!start)
        start = (uintptr_t)mmap(NULL, TOY_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start;
}

void *toy_bytes(uint64_t address)
{
    return address - start < TOY_BYTES ? contents + (address - start) : (void *)(uintptr_t)address;
}

static kvf_status identify(struct device_set *set, struct kvf_desc desc, struct device **device_out)
{
    if (desc.address - start >= TOY_BYTES)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "it is not the toy's memory");
    return device_get(set, (struct device_context){&toy_device_ops, contents}, device_out);
}

static kvf_status alloc(size_t bytes, void **memory_out)
{
    *memory_out = malloc(bytes);
    return *memory_out ? KVF_OK : FAIL_NO_MEMORY("the toy");
}

static kvf_status event_create(void **event_out)
{
    return alloc(sizeof queued, event_out);
}

static kvf_status copy(struct copy_batch *batch, void *stream)
{
    (void)stream;
    pthread_mutex_lock(&lock);
    assert(queued - finished < COUNT_OF(queue));
    queue[queued++ % COUNT_OF(queue)] = batch;
    pthread_mutex_unlock(&lock);
    return KVF_OK;
}

static kvf_status record(void *event, void *stream)
{
    (void)stream;
    pthread_mutex_lock(&lock);
    *(uint64_t *)event = queued;
    pthread_mutex_unlock(&lock);
    return KVF_OK;
}

static void run_oldest(void)
{
    const struct copy_batch *batch = queue[finished++ % COUNT_OF(queue)];
    for (const struct copy *piece = batch->pieces; piece < batch->pieces + batch->piece_count;
         piece++)
        memcpy(toy_bytes(piece->to), toy_bytes(piece->from), piece->length);
    for (unsigned i = 0; i < batch->copy_count; i++)
        memcpy(toy_bytes(batch->to[i]), toy_bytes(batch->from[i]), batch->lengths[i]);
}

static kvf_status query(void *event, const char *what)
{
    (void)what;
    pthread_mutex_lock(&lock);
    bool is_pending = finished < *(uint64_t *)event;
    if (is_pending)
        run_oldest();
    pthread_mutex_unlock(&lock);
    return is_pending ? KVF_IN_PROGRESS : KVF_OK;
}

static void synchronize(void *stream)
{
    (void)stream;
    pthread_mutex_lock(&lock);
    while (finished < queued)
        run_oldest();
    pthread_mutex_unlock(&lock);
}

const struct device_ops toy_device_ops = {
    .name = "toy",
    .device_bytes = sizeof(struct device),
    .identify = identify,
    .alloc = alloc,
    .free = free,
    .copy = copy,
    .event_create = event_create,
    .event_destroy = free,
    .record = record,
    .query = query,
    .synchronize = synchronize,
};
