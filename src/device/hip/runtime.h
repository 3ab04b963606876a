/* The HIP runtime that the application has loaded, and the HSA runtime beneath it. These are our
 * own declarations of the part that we use; tests/support/fake_hip checks them against AMD's. */
#ifndef KVF_DEVICE_HIP_RUNTIME_H
#define KVF_DEVICE_HIP_RUNTIME_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

#define HIP_VERSION_OF(major, minor) ((major) * 10000000 + (minor) * 100000)

typedef unsigned hip_result;
typedef struct ihipStream_t *hip_stream;
typedef struct ihipEvent_t *hip_event;
typedef struct ihipModule_t *hip_module;
typedef struct ihipModuleSymbol_t *hip_function;
typedef struct ihipMemGenericAllocationHandle *hip_allocation;

struct hip_ipc_handle {
    char bytes[64];
};

struct hip_pointer {
    unsigned type;
    int ordinal;
    void *on_device, *on_host;
    int is_managed;
    unsigned flags;
};

struct hip_access {
    unsigned location_type;
    int ordinal;
    unsigned flags;
};

struct hip_properties {
    _Alignas(size_t) char before_compute_units[388];
    int compute_units;
    char before_pci_bus[192];
    int pci_bus, pci_slot, pci_domain;
    char before_target[564];
    char target[256]; /* as "gfx942:sramecc+:xnack-" */
    char after_target[56];
};

struct hsa_allocation {
    uint64_t handle;
};

/* X(ours, AMD's, value) */
#define HIP_CONSTANTS(X)                                                                           \
    X(HIP_OK, hipSuccess, 0)                                                                       \
    X(HIP_OUT_OF_MEMORY, hipErrorOutOfMemory, 2)                                                   \
    X(HIP_NOT_READY, hipErrorNotReady, 600)                                                        \
    X(HIP_MEMORY_HOST, hipMemoryTypeHost, 1)                                                       \
    X(HIP_MEMORY_DEVICE, hipMemoryTypeDevice, 2)                                                   \
    X(HIP_MEMORY_MANAGED, hipMemoryTypeManaged, 3)                                                 \
    X(HIP_RANGE_START, HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                                 \
    X(HIP_NON_BLOCKING, hipStreamNonBlocking, 1)                                                   \
    X(HIP_CAPTURE_RELAXED, hipStreamCaptureModeRelaxed, 2)                                         \
    X(HIP_NO_TIMING, hipEventDisableTiming, 2)                                                     \
    X(HIP_HOST_PORTABLE, hipHostMallocPortable, 1)                                                 \
    X(HIP_HOST_MAPPED, hipHostMallocMapped, 2)                                                     \
    X(HIP_HOST_COHERENT, hipHostMallocCoherent, 0x40000000)                                        \
    X(HIP_ANY_DIRECTION, hipMemcpyDefault, 4)                                                      \
    X(HIP_LAZY_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess, 1)                                      \
    X(HIP_HANDLE_FD, hipMemHandleTypePosixFileDescriptor, 1)                                       \
    X(HIP_LOCATION_DEVICE, hipMemLocationTypeDevice, 1)                                            \
    X(HIP_READ_WRITE, hipMemAccessFlagsProtReadWrite, 3)                                           \
    X(HSA_OK, HSA_STATUS_SUCCESS, 0)                                                               \
    X(HSA_MAJOR_VERSION, HSA_SYSTEM_INFO_VERSION_MAJOR, 0)

enum {
#define HIP_CONSTANT(ours, theirs, value) ours = (value),
    HIP_CONSTANTS(HIP_CONSTANT)
#undef HIP_CONSTANT
};

/* X(ours, symbol, parameters). All return hip_result. */
#define HIP_CALLS(X)                                                                               \
    X(properties, hipGetDevicePropertiesR0600, (struct hip_properties *, int))                     \
    X(init, hipInit, (unsigned))                                                                   \
    X(version, hipRuntimeGetVersion, (int *))                                                      \
    X(error_name, hipDrvGetErrorName, (hip_result, const char **))                                 \
    X(error_text, hipDrvGetErrorString, (hip_result, const char **))                               \
    X(take_last_error, hipGetLastError, (void))                                                    \
    X(get_device, hipGetDevice, (int *))                                                           \
    X(set_device, hipSetDevice, (int))                                                             \
    X(pointer, hipPointerGetAttributes, (struct hip_pointer *, const void *))                      \
    X(pointer_attribute, hipPointerGetAttribute, (void *, unsigned, void *))                       \
    X(address_range, hipMemGetAddressRange, (void **, size_t *, void *))                           \
    X(device_address, hipHostGetDevicePointer, (void **, void *, unsigned))                        \
    X(priority_range, hipDeviceGetStreamPriorityRange, (int *, int *))                             \
    X(exchange_capture_mode, hipThreadExchangeStreamCaptureMode, (unsigned *))                     \
    X(stream_create, hipStreamCreateWithPriority, (hip_stream *, unsigned, int))                   \
    X(stream_destroy, hipStreamDestroy, (hip_stream))                                              \
    X(stream_device, hipStreamGetDevice, (hip_stream, int *))                                      \
    X(stream_is_capturing, hipStreamIsCapturing, (hip_stream, unsigned *))                         \
    X(stream_wait_event, hipStreamWaitEvent, (hip_stream, hip_event, unsigned))                    \
    X(stream_query, hipStreamQuery, (hip_stream))                                                  \
    X(stream_synchronize, hipStreamSynchronize, (hip_stream))                                      \
    X(event_create, hipEventCreateWithFlags, (hip_event *, unsigned))                              \
    X(event_record, hipEventRecord, (hip_event, hip_stream))                                       \
    X(event_query, hipEventQuery, (hip_event))                                                     \
    X(event_destroy, hipEventDestroy, (hip_event))                                                 \
    X(alloc, hipMalloc, (void **, size_t))                                                         \
    X(free, hipFree, (void *))                                                                     \
    X(host_alloc, hipHostMalloc, (void **, size_t, unsigned))                                      \
    X(host_register, hipHostRegister, (void *, size_t, unsigned))                                  \
    X(host_unregister, hipHostUnregister, (void *))                                                \
    X(host_free, hipHostFree, (void *))                                                            \
    X(copy, hipMemcpyAsync, (void *, const void *, size_t, unsigned, hip_stream))                  \
    X(module_load, hipModuleLoadData, (hip_module *, const void *))                                \
    X(module_unload, hipModuleUnload, (hip_module))                                                \
    X(module_function, hipModuleGetFunction, (hip_function *, hip_module, const char *))           \
    X(launch, hipModuleLaunchKernel,                                                               \
      (hip_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,         \
       hip_stream, void **, void **))                                                              \
    X(ipc_export, hipIpcGetMemHandle, (struct hip_ipc_handle *, void *))                           \
    X(ipc_open, hipIpcOpenMemHandle, (void **, struct hip_ipc_handle, unsigned))                   \
    X(ipc_close, hipIpcCloseMemHandle, (void *))                                                   \
    X(allocation_import, hipMemImportFromShareableHandle, (hip_allocation *, void *, unsigned))    \
    X(allocation_release, hipMemRelease, (hip_allocation))                                         \
    X(address_reserve, hipMemAddressReserve,                                                       \
      (void **, size_t, size_t, void *, unsigned long long))                                       \
    X(address_free, hipMemAddressFree, (void *, size_t))                                           \
    X(map, hipMemMap, (void *, size_t, size_t, hip_allocation, unsigned long long))                \
    X(unmap, hipMemUnmap, (void *, size_t))                                                        \
    X(set_access, hipMemSetAccess, (void *, size_t, const struct hip_access *, size_t))

/* For what HIP cannot do, or not safely. These return a status of HSA's. */
#define HSA_CALLS(X)                                                                               \
    X(system_info, hsa_system_get_info, (unsigned, void *))                                        \
    X(status_text, hsa_status_string, (unsigned, const char **))                                   \
    X(retain, hsa_amd_vmem_retain_alloc_handle, (struct hsa_allocation *, void *))                 \
    X(release, hsa_amd_vmem_handle_release, (struct hsa_allocation))                               \
    X(export_fd, hsa_amd_vmem_export_shareable_handle, (int *, struct hsa_allocation, uint64_t))   \
    X(export_dmabuf, hsa_amd_portable_export_dmabuf, (const void *, size_t, int *, uint64_t *))

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are a name and a parameter list. */
#define HIP_CALL(ours, symbol, parameters) unsigned(*ours) parameters;

/* The calls are usable once hip_start() or hip_is_started() has succeeded. */
extern struct hip_runtime {
    HIP_CALLS(HIP_CALL)
} hip;

extern struct hsa_runtime {
    HSA_CALLS(HIP_CALL)
} hsa;

/* The path of the application's libamdhip64, or NULL if it has loaded none. We load none, since a
 * second copy beside the one in torch's wheel would know none of its memory. */
const char *hip_library(void);
bool has_cuda_driver_too(void);

/* Initialises HIP, which must be loaded. */
kvf_status hip_start(void);
/* Nearly every call of HIP initialises it, which spoils the process for fork(). This does not. */
bool hip_is_started(void);
int hip_version(void);

/* Every result goes to one of these. HIP would otherwise keep our error as the thread's last, which
 * torch takes for that of its next launch. */
bool hip_succeeded(hip_result result);
/* KVF_OK, or an error whose text is "HIP cannot <what>: <the runtime's words>". */
kvf_status hip_check(hip_result result, const char *what);
kvf_status hsa_check(unsigned result, const char *what);

#endif
