/* What UCX's CUDA modules call, beyond what the library and the tests do. */
#ifndef KVF_TESTS_FAKE_CUDA_DRIVER_UCX_H
#define KVF_TESTS_FAKE_CUDA_DRIVER_UCX_H

#include "../application.h"

typedef void (*cuda_stream_callback)(cuda_stream, cuda_result, void *);

struct cuda_uuid {
    char bytes[16];
};

/* X(ours, cuda.h's, value) */
#define UCX_CONSTANTS(X)                                                                           \
    X(DEVICE_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                              \
    X(DEVICE_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                              \
    X(DEVICE_HAS_DMA_BUF, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                              \
    X(DEVICE_HAS_FABRIC, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 128)                    \
    X(POINTER_POOL, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17)                                       \
    X(SYMBOL_FOUND, CU_GET_PROC_ADDRESS_SUCCESS, 0)                                                \
    X(SYMBOL_MISSING, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND, 1)

enum {
#define UCX_CONSTANT(ours, theirs, value) ours = (value),
    UCX_CONSTANTS(UCX_CONSTANT)
#undef UCX_CONSTANT
};

/* X(ours, symbol, parameters). All return cuda_result. */
#define UCX_CALLS(X)                                                                               \
    X(context_id, cuCtxGetId, (cuda_context, unsigned long long *))                                \
    X(primary_state, cuDevicePrimaryCtxGetState, (int, unsigned *, int *))                         \
    X(device_uuid_12, cuDeviceGetUuid, (struct cuda_uuid *, int))                                  \
    X(device_uuid_13, cuDeviceGetUuid_v2, (struct cuda_uuid *, int))                               \
    X(device_memory, cuDeviceTotalMem_v2, (size_t *, int))                                         \
    X(find_call, cuGetProcAddress_v2, (const char *, void **, int, uint64_t, unsigned *))          \
    X(allocation_properties, cuMemGetAllocationPropertiesFromHandle,                               \
      (struct cuda_allocation_properties *, cuda_allocation))                                      \
    X(copy_on_device, cuMemcpyDtoDAsync_v2, (cuda_address, cuda_address, size_t, cuda_stream))     \
    X(pointer_attribute, cuPointerGetAttribute, (void *, unsigned, cuda_address))                  \
    X(add_callback, cuStreamAddCallback, (cuda_stream, cuda_stream_callback, void *, unsigned))

/* The modules link to these, but call them only for pools and managed memory. */
#define UCX_REFUSED_CALLS(X)                                                                       \
    X(cuMemPoolDestroy)                                                                            \
    X(cuMemPoolExportPointer)                                                                      \
    X(cuMemPoolExportToShareableHandle)                                                            \
    X(cuMemPoolImportFromShareableHandle)                                                          \
    X(cuMemPoolImportPointer) X(cuMemPoolSetAccess) X(cuMemRangeGetAttribute)

#endif
