/* Initialisation, devices, contexts, and what every call checks on entry. */
#include "internal.h"

#include <stdio.h>

#define MAX_DEPTH 32
#define SM_COUNT 16

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct object *objects;
bool initialised;

static bool forked;
/* The primary contexts come first. */
static struct CUctx_st contexts[MAX_CONTEXTS];
static _Thread_local cuda_context stack[MAX_DEPTH];
static _Thread_local unsigned depth;
static _Thread_local bool forbidden;

int take_lock(void)
{
    return pthread_mutex_lock(&lock);
}

void drop_lock(const int *held)
{
    (void)held;
    pthread_mutex_unlock(&lock);
}

void forbid_calls_on_this_thread(void)
{
    forbidden = true;
}

cuda_context current(void)
{
    return depth ? stack[depth - 1] : NULL;
}

cuda_result admit(unsigned needs)
{
    if (!initialised || forked)
        return CUDA_NOT_INITIALIZED;
    if (forbidden)
        return CUDA_NOT_PERMITTED;
    if (needs & CONTEXT) {
        cuda_context context = current();
        if (!context)
            return CUDA_INVALID_CONTEXT;
        if (!context->active)
            return CUDA_CONTEXT_DESTROYED;
        if ((needs & HEALTHY) == HEALTHY)
            CHECK(context->sticky);
    }
    return needs & UNSAFE ? capture_allows_unsafe_call() : CUDA_OK;
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    if (!memory)
        abort();
    return memory;
}

void *object_create(size_t size, enum object_kind kind, cuda_context context)
{
    struct object *object = allocate(size);
    *object = (struct object){objects, kind, context};
    objects = object;
    return object;
}

bool object_exists(const void *handle, enum object_kind kind)
{
    for (struct object *object = objects; object; object = object->next)
        if (object == handle)
            return object->kind == kind && (!object->context || object->context->active);
    return false;
}

void object_remove(const void *handle)
{
    struct object **link = &objects;
    while (*link != handle)
        link = &(*link)->next;
    *link = (*link)->next;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
    forked = true;
    physical_close_all();
    pthread_mutex_unlock(&lock);
}

cuda_result cuInit(unsigned flags)
{
    LOCK();
    if (flags)
        return CUDA_INVALID_VALUE;
    if (initialised)
        return admit(DRIVER);
    read_environment();
    if (settings.devices <= 0)
        return CUDA_NO_DEVICE;
    if (settings.devices > MAX_DEVICES)
        return CUDA_INVALID_DEVICE;
    if (!space_create() || pthread_atfork(before_fork, in_parent, in_child) != 0)
        return CUDA_OUT_OF_MEMORY;
    initialised = true;
    return CUDA_OK;
}

cuda_result cuDriverGetVersion(int *version)
{
    LOCK();
    read_environment();
    *version = (int)settings.driver_version;
    return CUDA_OK;
}

bool is_device(int device)
{
    return device >= 0 && device < settings.devices && device < MAX_DEVICES;
}

bool can_reach(int device, int owner)
{
    return device == owner || settings.peer_access;
}

static cuda_result admit_device(int device)
{
    CHECK(admit(DRIVER));
    return is_device(device) ? CUDA_OK : CUDA_INVALID_DEVICE;
}

cuda_result cuDeviceGetCount(int *count)
{
    ENTER(DRIVER);
    *count = (int)settings.devices;
    return CUDA_OK;
}

cuda_result cuDeviceGet(int *device, int ordinal)
{
    LOCK();
    CHECK(admit_device(ordinal));
    *device = ordinal;
    return CUDA_OK;
}

cuda_result cuDeviceGetName(char *name, int size, int device)
{
    LOCK();
    CHECK(admit_device(device));
    if (size <= 0)
        return CUDA_INVALID_VALUE;
    snprintf(name, (size_t)size, "Fake (not a GPU)");
    return CUDA_OK;
}

cuda_result cuDeviceGetAttribute(int *value, unsigned attribute, int device)
{
    LOCK();
    CHECK(admit_device(device));
    switch (attribute) {
    case DEVICE_SM_COUNT:
        *value = SM_COUNT;
        return CUDA_OK;
    case DEVICE_RDMA_FLUSH_OPTIONS:
        *value = RDMA_FLUSH_BY_HOST;
        return CUDA_OK;
    case DEVICE_RDMA_ORDERING:
        *value = settings.needs_flush ? 0 : RDMA_ORDERED_FOR_OWNER;
        return CUDA_OK;
    case DEVICE_PCI_DOMAIN:
    case DEVICE_PCI_SLOT:
    case DEVICE_MINOR:
        *value = 0;
        return CUDA_OK;
    case DEVICE_PCI_BUS:
        *value = device + 1;
        return CUDA_OK;
    case DEVICE_MAJOR:
        *value = 9;
        return CUDA_OK;
    case DEVICE_HAS_DMA_BUF:
        *value = settings.dma_buf != 0;
        return CUDA_OK;
    case DEVICE_HAS_FABRIC:
        *value = settings.fabric != 0;
        return CUDA_OK;
    default:
        return CUDA_INVALID_VALUE;
    }
}

cuda_result cuDeviceCanAccessPeer(int *can, int device, int peer)
{
    LOCK();
    CHECK(admit_device(device));
    CHECK(admit_device(peer));
    *can = device != peer && can_reach(device, peer);
    return CUDA_OK;
}

cuda_result cuFlushGPUDirectRDMAWrites(unsigned target, unsigned scope)
{
    ENTER(HEALTHY);
    if (target != RDMA_FLUSH_CURRENT_CONTEXT || scope != RDMA_FLUSH_TO_OWNER)
        return CUDA_INVALID_VALUE;
    counters.rdma_flushes++;
    return CUDA_OK;
}

uint64_t context_bit(cuda_context context)
{
    return (uint64_t)1 << (context - contexts);
}

static cuda_result check_context(cuda_context context)
{
    for (size_t i = 0; i < MAX_CONTEXTS; i++)
        if (context == &contexts[i])
            return context->active ? CUDA_OK : CUDA_CONTEXT_DESTROYED;
    return CUDA_INVALID_CONTEXT;
}

/* Takes the context's streams, events, modules and memory with it, pinned memory too. */
static void destroy(cuda_context context)
{
    context->sticky = CUDA_CONTEXT_DESTROYED;
    queues_destroy(context);
    for (struct object *object = objects, *next; object; object = next) {
        next = object->next;
        if (object->context != context)
            continue;
        if (object->kind == EVENT)
            event_destroy((cuda_event)object);
        else if (object->kind == MODULE)
            module_destroy((cuda_module)object);
    }
    ranges_destroy(context);
    for (size_t i = 0; i < MAX_CONTEXTS; i++)
        contexts[i].peers &= ~context_bit(context);
    context->active = false;
    pthread_cond_broadcast(&progress);
}

cuda_result cuDevicePrimaryCtxRetain(cuda_context *context, int device)
{
    LOCK();
    CHECK(admit_device(device));
    cuda_context primary = &contexts[device];
    while (primary->active && !primary->retains)
        pthread_cond_wait(&progress, &lock);
    if (!primary->active)
        *primary = (struct CUctx_st){.active = true, .device = device};
    primary->retains++;
    counters.primary_retains++;
    *context = primary;
    return CUDA_OK;
}

cuda_result cuDevicePrimaryCtxRelease_v2(int device)
{
    LOCK();
    CHECK(admit_device(device));
    if (!contexts[device].retains)
        return CUDA_INVALID_CONTEXT;
    counters.primary_retains--;
    if (--contexts[device].retains == 0)
        destroy(&contexts[device]);
    return CUDA_OK;
}

cuda_result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    LOCK();
    CHECK(admit_device(device));
    *flags = contexts[device].flags;
    *active = contexts[device].active;
    return CUDA_OK;
}

/* Never the same twice, though contexts reuse their addresses. */
cuda_result cuCtxGetId(cuda_context context, unsigned long long *id)
{
    static unsigned long long last;
    ENTER(DRIVER);
    context = context ? context : current();
    CHECK(check_context(context));
    if (!context->id)
        context->id = ++last;
    *id = context->id;
    return CUDA_OK;
}

cuda_result cuCtxCreate_v2(cuda_context *context, unsigned flags, int device)
{
    (void)flags;
    LOCK();
    CHECK(admit_device(device));
    for (size_t i = MAX_DEVICES; i < MAX_CONTEXTS && depth < MAX_DEPTH; i++)
        if (!contexts[i].active) {
            contexts[i] = (struct CUctx_st){.active = true, .device = device};
            *context = stack[depth++] = &contexts[i];
            return CUDA_OK;
        }
    return CUDA_OUT_OF_MEMORY;
}

cuda_result cuCtxDestroy_v2(cuda_context context)
{
    ENTER(DRIVER);
    CHECK(check_context(context));
    if (context < contexts + MAX_DEVICES)
        return CUDA_INVALID_CONTEXT;
    destroy(context);
    if (current() == context)
        depth--;
    return CUDA_OK;
}

cuda_result cuCtxPushCurrent_v2(cuda_context context)
{
    ENTER(DRIVER);
    CHECK(check_context(context));
    if (depth == MAX_DEPTH)
        return CUDA_OUT_OF_MEMORY;
    stack[depth++] = context;
    return CUDA_OK;
}

cuda_result cuCtxPopCurrent_v2(cuda_context *context)
{
    ENTER(DRIVER);
    if (!depth)
        return CUDA_INVALID_CONTEXT;
    if (context)
        *context = current();
    depth--;
    return CUDA_OK;
}

cuda_result cuCtxSetCurrent(cuda_context context)
{
    ENTER(DRIVER);
    if (context)
        CHECK(check_context(context));
    if (depth)
        depth--;
    if (context)
        stack[depth++] = context;
    return CUDA_OK;
}

cuda_result cuCtxGetCurrent(cuda_context *context)
{
    ENTER(DRIVER);
    *context = current();
    return CUDA_OK;
}

cuda_result cuCtxGetDevice(int *device)
{
    ENTER(CONTEXT);
    *device = current()->device;
    return CUDA_OK;
}

cuda_result cuCtxGetFlags(unsigned *flags)
{
    ENTER(CONTEXT);
    *flags = current()->flags | CONTEXT_MAP_HOST;
    return CUDA_OK;
}

cuda_result cuCtxSetFlags(unsigned flags)
{
    ENTER(CONTEXT);
    if (settings.driver_version < 12010)
        return CUDA_NOT_SUPPORTED;
    current()->flags = flags;
    return CUDA_OK;
}

cuda_result cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    ENTER(HEALTHY);
    if (least)
        *least = 0;
    if (greatest)
        *greatest = -5;
    return CUDA_OK;
}

cuda_result cuCtxSynchronize(void)
{
    ENTER(HEALTHY);
    CHECK(capture_allows_synchronize(current()));
    counters.context_synchronizes++;
    queues_drain(current());
    return current()->sticky;
}

cuda_result cuCtxEnablePeerAccess(cuda_context peer, unsigned flags)
{
    ENTER(HEALTHY);
    CHECK(check_context(peer));
    if (flags)
        return CUDA_INVALID_VALUE;
    if (peer->device == current()->device || !can_reach(current()->device, peer->device))
        return CUDA_NO_PEER_ACCESS;
    if (current()->peers & context_bit(peer))
        return CUDA_PEER_ALREADY_ENABLED;
    current()->peers |= context_bit(peer);
    return CUDA_OK;
}
