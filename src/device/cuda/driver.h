/* The CUDA driver, loaded at run time. These are our own declarations of the part that we use, so
 * that building needs no toolkit; tests/support/fake_cuda checks them against cuda.h. */
#ifndef KVF_DEVICE_CUDA_DRIVER_H
#define KVF_DEVICE_CUDA_DRIVER_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

#define OLDEST_CUDA_DRIVER 12000

typedef unsigned cuda_result;
typedef unsigned long long cuda_address;
typedef unsigned long long cuda_allocation;
typedef struct CUctx_st *cuda_context;
typedef struct CUstream_st *cuda_stream;
typedef struct CUevent_st *cuda_event;
typedef struct CUmod_st *cuda_module;
typedef struct CUfunc_st *cuda_function;

struct cuda_ipc_handle {
    char bytes[64];
};

struct cuda_location {
    unsigned type;
    int id;
};

struct cuda_access {
    struct cuda_location location;
    unsigned flags;
};

struct cuda_copy_attributes {
    unsigned source_order;
    struct cuda_location source_hint, destination_hint;
    unsigned flags;
};

/* X(ours, cuda.h's, value) */
#define CUDA_CONSTANTS(X)                                                                          \
    X(CUDA_OK, CUDA_SUCCESS, 0)                                                                    \
    X(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2)                                             \
    X(CUDA_NOT_READY, CUDA_ERROR_NOT_READY, 600)                                                   \
    X(POINTER_CONTEXT, CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                            \
    X(POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                    \
    X(POINTER_DEVICE_ADDRESS, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)                              \
    X(POINTER_SYNC_MEMOPS, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                                    \
    X(POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                      \
    X(POINTER_IS_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)                 \
    X(POINTER_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                              \
    X(POINTER_RANGE_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                     \
    X(POINTER_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 14)                         \
    X(MEMORY_HOST, CU_MEMORYTYPE_HOST, 1)                                                          \
    X(MEMORY_DEVICE, CU_MEMORYTYPE_DEVICE, 2)                                                      \
    X(DEVICE_SM_COUNT, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                               \
    X(DEVICE_PCI_BUS, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 33)                                          \
    X(DEVICE_PCI_SLOT, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 34)                                      \
    X(DEVICE_PCI_DOMAIN, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 50)                                    \
    X(DEVICE_RDMA_FLUSH_OPTIONS, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, 117)    \
    X(DEVICE_RDMA_ORDERING, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)              \
    X(RDMA_FLUSH_BY_HOST, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, 1)                          \
    X(RDMA_ORDERED_FOR_OWNER, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)                       \
    X(RDMA_FLUSH_CURRENT_CONTEXT, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, 0)           \
    X(RDMA_FLUSH_TO_OWNER, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, 100)                          \
    X(CONTEXT_MAP_HOST, CU_CTX_MAP_HOST, 8)                                                        \
    X(CONTEXT_SYNC_MEMOPS, CU_CTX_SYNC_MEMOPS, 128)                                                \
    X(STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1)                                              \
    X(CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                          \
    X(EVENT_NO_TIMING, CU_EVENT_DISABLE_TIMING, 2)                                                 \
    X(HOST_PORTABLE, CU_MEMHOSTALLOC_PORTABLE, 1)                                                  \
    X(HOST_DEVICE_MAP, CU_MEMHOSTALLOC_DEVICEMAP, 2)                                               \
    X(IPC_LAZY_PEER_ACCESS, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                 \
    X(HANDLE_FILE_DESCRIPTOR, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                         \
    X(HANDLE_FABRIC, CU_MEM_HANDLE_TYPE_FABRIC, 8)                                                 \
    X(RANGE_HANDLE_DMABUF, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                 \
    X(LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE, 1)                                             \
    X(ACCESS_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                    \
    X(SOURCE_IN_STREAM_ORDER, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1)

enum {
#define CUDA_CONSTANT(ours, theirs, value) ours = (value),
    CUDA_CONSTANTS(CUDA_CONSTANT)
#undef CUDA_CONSTANT
};

/* X(ours, symbol, parameters). All return cuda_result. */
#define CUDA_REQUIRED_CALLS(X)                                                                     \
    X(init, cuInit, (unsigned))                                                                    \
    X(driver_version, cuDriverGetVersion, (int *))                                                 \
    X(error_name, cuGetErrorName, (cuda_result, const char **))                                    \
    X(error_text, cuGetErrorString, (cuda_result, const char **))                                  \
    X(pointer_attributes, cuPointerGetAttributes, (unsigned, unsigned *, void **, cuda_address))   \
    X(pointer_set, cuPointerSetAttribute, (const void *, unsigned, cuda_address))                  \
    X(address_range, cuMemGetAddressRange_v2, (cuda_address *, size_t *, cuda_address))            \
    X(device_get, cuDeviceGet, (int *, int))                                                       \
    X(device_attribute, cuDeviceGetAttribute, (int *, unsigned, int))                              \
    X(primary_retain, cuDevicePrimaryCtxRetain, (cuda_context *, int))                             \
    X(primary_release, cuDevicePrimaryCtxRelease_v2, (int))                                        \
    X(context_push, cuCtxPushCurrent_v2, (cuda_context))                                           \
    X(context_pop, cuCtxPopCurrent_v2, (cuda_context *))                                           \
    X(context_current, cuCtxGetCurrent, (cuda_context *))                                          \
    X(context_device, cuCtxGetDevice, (int *))                                                     \
    X(context_flags, cuCtxGetFlags, (unsigned *))                                                  \
    X(priority_range, cuCtxGetStreamPriorityRange, (int *, int *))                                 \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (unsigned *))                      \
    X(stream_create, cuStreamCreateWithPriority, (cuda_stream *, unsigned, int))                   \
    X(stream_destroy, cuStreamDestroy_v2, (cuda_stream))                                           \
    X(stream_context, cuStreamGetCtx, (cuda_stream, cuda_context *))                               \
    X(stream_is_capturing, cuStreamIsCapturing, (cuda_stream, unsigned *))                         \
    X(stream_wait_event, cuStreamWaitEvent, (cuda_stream, cuda_event, unsigned))                   \
    X(stream_synchronize, cuStreamSynchronize, (cuda_stream))                                      \
    X(event_create, cuEventCreate, (cuda_event *, unsigned))                                       \
    X(event_record, cuEventRecord, (cuda_event, cuda_stream))                                      \
    X(event_query, cuEventQuery, (cuda_event))                                                     \
    X(event_destroy, cuEventDestroy_v2, (cuda_event))                                              \
    X(alloc, cuMemAlloc_v2, (cuda_address *, size_t))                                              \
    X(free, cuMemFree_v2, (cuda_address))                                                          \
    X(host_alloc, cuMemHostAlloc, (void **, size_t, unsigned))                                     \
    X(host_register, cuMemHostRegister_v2, (void *, size_t, unsigned))                             \
    X(host_unregister, cuMemHostUnregister, (void *))                                              \
    X(host_free, cuMemFreeHost, (void *))                                                          \
    X(copy, cuMemcpyAsync, (cuda_address, cuda_address, size_t, cuda_stream))                      \
    X(module_load, cuModuleLoadData, (cuda_module *, const void *))                                \
    X(module_unload, cuModuleUnload, (cuda_module))                                                \
    X(module_function, cuModuleGetFunction, (cuda_function *, cuda_module, const char *))          \
    X(launch, cuLaunchKernel,                                                                      \
      (cuda_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,        \
       cuda_stream, void **, void **))                                                             \
    X(ipc_export, cuIpcGetMemHandle, (struct cuda_ipc_handle *, cuda_address))                     \
    X(ipc_open, cuIpcOpenMemHandle_v2, (cuda_address *, struct cuda_ipc_handle, unsigned))         \
    X(ipc_close, cuIpcCloseMemHandle, (cuda_address))                                              \
    X(allocation_retain, cuMemRetainAllocationHandle, (cuda_allocation *, void *))                 \
    X(allocation_release, cuMemRelease, (cuda_allocation))                                         \
    X(allocation_export, cuMemExportToShareableHandle,                                             \
      (void *, cuda_allocation, unsigned, unsigned long long))                                     \
    X(allocation_import, cuMemImportFromShareableHandle, (cuda_allocation *, void *, unsigned))    \
    X(address_reserve, cuMemAddressReserve,                                                        \
      (cuda_address *, size_t, size_t, cuda_address, unsigned long long))                          \
    X(address_free, cuMemAddressFree, (cuda_address, size_t))                                      \
    X(map, cuMemMap, (cuda_address, size_t, size_t, cuda_allocation, unsigned long long))          \
    X(unmap, cuMemUnmap, (cuda_address, size_t))                                                   \
    X(set_access, cuMemSetAccess, (cuda_address, size_t, const struct cuda_access *, size_t))      \
    X(flush_rdma_writes, cuFlushGPUDirectRDMAWrites, (unsigned, unsigned))

/* NULL where the driver is older than 11.7, 12.1, 12.8 and 13.0. */
#define CUDA_OPTIONAL_CALLS(X)                                                                     \
    X(range_handle, cuMemGetHandleForAddressRange,                                                 \
      (void *, cuda_address, size_t, unsigned, unsigned long long))                                \
    X(context_set_flags, cuCtxSetFlags, (unsigned))                                                \
    X(copy_batch_12, cuMemcpyBatchAsync,                                                           \
      (cuda_address *, cuda_address *, size_t *, size_t, struct cuda_copy_attributes *, size_t *,  \
       size_t, size_t *, cuda_stream))                                                             \
    X(copy_batch_13, cuMemcpyBatchAsync_v2,                                                        \
      (cuda_address *, cuda_address *, size_t *, size_t, struct cuda_copy_attributes *, size_t *,  \
       size_t, cuda_stream))

struct cuda_driver {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are a name and a parameter list. */
#define CUDA_CALL(ours, symbol, parameters) cuda_result(*ours) parameters;
    CUDA_REQUIRED_CALLS(CUDA_CALL)
    CUDA_OPTIONAL_CALLS(CUDA_CALL)
#undef CUDA_CALL
};

/* The calls are usable once cuda_load() or cuda_is_loaded() has succeeded. */
extern struct cuda_driver cuda;

/* Loads libcuda.so.1, and initialises it. */
kvf_status cuda_load(void);

/* Whether the application has loaded the driver. It may not have initialised it, and this does
 * not, since that would spoil the process for fork(). */
bool cuda_is_loaded(void);

/* KVF_OK, or an error whose text is "CUDA cannot <what>: <the driver's words>". */
kvf_status cuda_check(cuda_result result, const char *what);

#endif
