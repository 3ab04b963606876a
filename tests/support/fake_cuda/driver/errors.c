/* The names of errors. */
#include "internal.h"

#define CONSTANT(ours, theirs, value) {#theirs, (value)},
static const struct {
    const char *name;
    unsigned value;
} constants[] = {CUDA_CONSTANTS(CONSTANT) APPLICATION_CONSTANTS(CONSTANT)};

cuda_result cuGetErrorName(cuda_result result, const char **name)
{
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (constants[i].value == result && strncmp(constants[i].name, "CUDA_", 5) == 0) {
            *name = constants[i].name;
            return CUDA_OK;
        }
    *name = NULL;
    return CUDA_INVALID_VALUE;
}

/* The real driver's words, for the errors that tests provoke. */
cuda_result cuGetErrorString(cuda_result result, const char **text)
{
    switch (result) {
    case CUDA_INVALID_VALUE:
        *text = "invalid argument";
        return CUDA_OK;
    case CUDA_OUT_OF_MEMORY:
        *text = "out of memory";
        return CUDA_OK;
    case CUDA_NO_DEVICE:
        *text = "no CUDA-capable device is detected";
        return CUDA_OK;
    case CUDA_ILLEGAL_ADDRESS:
        *text = "an illegal memory access was encountered";
        return CUDA_OK;
    case CUDA_LAUNCH_FAILED:
        *text = "unspecified launch failure";
        return CUDA_OK;
    default:
        return cuGetErrorName(result, text);
    }
}
