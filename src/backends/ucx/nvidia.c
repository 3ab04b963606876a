#include "backends/ucx/nvidia.h"

#include "base/util.h"
#include "sys/dynlib.h"

#define HANDLE_FABRIC 8U   /* CU_MEM_HANDLE_TYPE_FABRIC */
#define FABRIC_COMPLETED 3 /* NVML_GPU_FABRIC_STATE_COMPLETED */

/* nvmlGpuFabricInfo_t */
struct nvml_fabric {
    unsigned char cluster[16];
    unsigned status, clique;
    unsigned char state;
};

struct nvml {
    unsigned (*init)(void);
    unsigned (*shutdown)(void);
    unsigned (*count)(unsigned *);
    unsigned (*device)(unsigned, void **);
    unsigned (*fabric)(void *, struct nvml_fabric *);
};

void nvidia_find(struct nvidia *nvidia)
{
    struct nvidia found;
    const struct dynlib_symbol symbols[] = {
        {"cuCtxGetCurrent", (void *)&found.context_current, false},
        {"cuCtxPushCurrent_v2", (void *)&found.context_push, false},
        {"cuCtxPopCurrent_v2", (void *)&found.context_pop, false},
        {"cuThreadExchangeStreamCaptureMode", (void *)&found.exchange_capture_mode, false},
        {"cuPointerGetAttributes", (void *)&found.pointer_attributes, false},
    };
    if (!dynlib_load("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD, symbols, COUNT_OF(symbols)))
        *nvidia = found;
}

static struct fabric common_fabric(const struct nvml *nvml)
{
    struct fabric common = {0};
    unsigned count = 0;
    if (nvml->count(&count))
        return common;
    for (unsigned i = 0; i < count; i++) {
        void *device;
        struct nvml_fabric about = {0};
        if (nvml->device(i, &device) || nvml->fabric(device, &about) || about.status ||
            about.state != FABRIC_COMPLETED)
            return (struct fabric){0};
        struct fabric own = {.clique = about.clique};
        memcpy(own.cluster, about.cluster, sizeof own.cluster);
        if (i && memcmp(&own, &common, sizeof own) != 0)
            return (struct fabric){0};
        common = own;
    }
    return common;
}

struct fabric nvidia_fabric(void)
{
    struct nvml nvml;
    const struct dynlib_symbol symbols[] = {
        {"nvmlInit_v2", (void *)&nvml.init, false},
        {"nvmlShutdown", (void *)&nvml.shutdown, false},
        {"nvmlDeviceGetCount_v2", (void *)&nvml.count, false},
        {"nvmlDeviceGetHandleByIndex_v2", (void *)&nvml.device, false},
        {"nvmlDeviceGetGpuFabricInfo", (void *)&nvml.fabric, false},
    };
    if (dynlib_load("libnvidia-ml.so.1", RTLD_LAZY | RTLD_NOLOAD, symbols, COUNT_OF(symbols)) ||
        nvml.init())
        return (struct fabric){0};
    struct fabric fabric = common_fabric(&nvml);
    nvml.shutdown();
    return fabric;
}

cuda_context nvidia_context(const struct nvidia *nvidia)
{
    cuda_context context = NULL;
    return nvidia->context_current && nvidia->context_current(&context) == CUDA_OK ? context : NULL;
}

bool nvidia_has_fabric_handle(const struct nvidia *nvidia, uint64_t address)
{
    /* Where UCX can make a legacy handle it does, and those stay on the host. */
    unsigned is_legacy = 0;
    uint64_t handle_types = 0;
    unsigned names[] = {POINTER_IS_IPC_CAPABLE, POINTER_HANDLE_TYPES};
    void *values[] = {&is_legacy, &handle_types};
    return nvidia->pointer_attributes &&
           nvidia->pointer_attributes(COUNT_OF(names), names, values, address) == CUDA_OK &&
           !is_legacy && (handle_types & HANDLE_FABRIC);
}

struct nvidia_scope nvidia_enter(const struct nvidia *nvidia, cuda_context context)
{
    struct nvidia_scope scope = {.capture_mode = CAPTURE_RELAXED};
    if (nvidia && nvidia->exchange_capture_mode &&
        nvidia->exchange_capture_mode(&scope.capture_mode) == CUDA_OK) {
        scope.nvidia = nvidia;
        scope.pushed = context && nvidia->context_push(context) == CUDA_OK;
    }
    return scope;
}

void nvidia_leave(struct nvidia_scope scope)
{
    if (!scope.nvidia)
        return;
    cuda_context left;
    if (scope.pushed)
        scope.nvidia->context_pop(&left);
    scope.nvidia->exchange_capture_mode(&scope.capture_mode);
}

void nvidia_hide_contexts(const struct nvidia *nvidia, struct nvidia_stack *stack_out)
{
    stack_out->count = 0;
    while (stack_out->count < COUNT_OF(stack_out->contexts) && nvidia_context(nvidia) &&
           nvidia->context_pop(&stack_out->contexts[stack_out->count]) == CUDA_OK)
        stack_out->count++;
}

void nvidia_restore_contexts(const struct nvidia *nvidia, const struct nvidia_stack *stack)
{
    for (size_t i = stack->count; i--;)
        nvidia->context_push(stack->contexts[i]);
}
