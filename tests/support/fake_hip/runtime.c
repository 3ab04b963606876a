/* Initialisation, errors, GPUs and the kernel. */
#include "internal.h"

#include <stdio.h>

static const char *const targets[] = {"gfx942:sramecc+:xnack-", "gfx90a:sramecc+:xnack-"};
static _Thread_local int ordinal;
static _Thread_local hip_result last_error;

void crash(const char *why)
{
    fprintf(stderr, "fake HIP: %s\n", why);
    abort();
}

int fake_version(void)
{
    const char *text = getenv("FAKE_HIP_VERSION");
    return text ? (int)strtol(text, NULL, 10) : HIP_VERSION_OF(7, 1);
}

hip_result remember(hip_result result)
{
    if (result != HIP_OK && result != HIP_NOT_READY)
        last_error = result;
    return result;
}

/* A GPU's one context lasts as long as the process. */
cuda_result call_begin(void)
{
    static _Atomic(cuda_context) contexts[MAX_DEVICES];
    cuda_context context = contexts[ordinal];
    if (!context) {
        CHECK(cuInit(0));
        CHECK(cuDevicePrimaryCtxRetain(&context, ordinal));
        contexts[ordinal] = context;
    }
    return cuCtxPushCurrent_v2(context);
}

hip_result call_end(cuda_result result)
{
    cuCtxPopCurrent_v2(NULL);
    return remember(result);
}

hip_result hipGetLastError(void)
{
    hip_result result = last_error;
    last_error = HIP_OK;
    return result;
}

hip_result hipDrvGetErrorName(hip_result result, const char **name)
{
#define NAME(ours, theirs, value)                                                                  \
    if (result == (value))                                                                         \
        *name = #theirs;
    *name = result == HIP_OUT_OF_MEMORY ? "hipErrorOutOfMemory" : NULL;
    FAKE_HIP_ERRORS(NAME)
    return *name ? HIP_OK : HIP_INVALID_VALUE;
}

hip_result hipDrvGetErrorString(hip_result result, const char **text)
{
    return hipDrvGetErrorName(result, text);
}

hip_result hipInit(unsigned flags)
{
    return HIP(cuInit(flags));
}

hip_result hipRuntimeGetVersion(int *version)
{
    cuInit(0);
    *version = fake_version();
    return HIP_OK;
}

hip_result hipGetDeviceCount(int *count)
{
    return HIP(cuDeviceGetCount(count));
}

hip_result hipGetDevice(int *device)
{
    return HIP(cuCtxGetDevice(device));
}

hip_result hipSetDevice(int device)
{
    return HIP(cuDeviceGet(&ordinal, device));
}

hip_result hipDeviceSynchronize(void)
{
    return HIP(cuCtxSynchronize());
}

hip_result hipGetDevicePropertiesR0600(struct hip_properties *properties, int device)
{
    *properties = (struct hip_properties){.pci_bus = device + 1};
    snprintf(properties->target, sizeof properties->target, "%s", targets[device & 1]);
    return HIP(cuDeviceGetAttribute(&properties->compute_units, DEVICE_SM_COUNT, device));
}

hip_result hipModuleLoadData(hip_module *module, const void *image)
{
    char wanted[64];
    snprintf(wanted, sizeof wanted, FAKE_CODE_OBJECT "%s", targets[ordinal & 1]);
    return HIP(strcmp(image, wanted) == 0 ? cuModuleLoadData((cuda_module *)module, kernel_ptx)
                                          : HIP_NO_BINARY);
}

hip_result hipModuleUnload(hip_module module)
{
    return HIP(cuModuleUnload((cuda_module)module));
}

hip_result hipModuleGetFunction(hip_function *function, hip_module module, const char *name)
{
    return HIP(cuModuleGetFunction((cuda_function *)function, (cuda_module)module, name));
}

hip_result hipModuleLaunchKernel(hip_function function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hip_stream stream,
                                 void **parameters, void **extra)
{
    return HIP(cuLaunchKernel((cuda_function)function, grid_x, grid_y, grid_z, block_x, block_y,
                              block_z, shared_bytes, (cuda_stream)stream, parameters, extra));
}
