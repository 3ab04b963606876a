/* Compiles only if runtime.h and calls.h agree with AMD's headers. See `make check-hip-h`. */

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>

#include "../same_declarations.h"
#include "calls.h"

HIP_CONSTANTS(SAME_VALUE)
FAKE_HIP_ERRORS(SAME_VALUE)
FAKE_HSA_ERRORS(SAME_VALUE)
_Static_assert(HIP_VERSION_OF(HIP_VERSION_MAJOR, HIP_VERSION_MINOR) + HIP_VERSION_PATCH ==
                   HIP_VERSION,
               "HIP_VERSION");

SAME_SIZE(hip_ipc_handle, hipIpcMemHandle_t);
SAME_SIZE(hsa_allocation, hsa_amd_vmem_alloc_handle_t);

SAME_SIZE(hip_pointer, hipPointerAttribute_t);
SAME_FIELD(hip_pointer, type, hipPointerAttribute_t, type);
SAME_FIELD(hip_pointer, ordinal, hipPointerAttribute_t, device);

SAME_SIZE(hip_access, hipMemAccessDesc);
SAME_FIELD(hip_access, location_type, hipMemAccessDesc, location.type);
SAME_FIELD(hip_access, ordinal, hipMemAccessDesc, location.id);
SAME_FIELD(hip_access, flags, hipMemAccessDesc, flags);

SAME_SIZE(hip_properties, hipDeviceProp_tR0600);
SAME_FIELD(hip_properties, compute_units, hipDeviceProp_tR0600, multiProcessorCount);
SAME_FIELD(hip_properties, pci_bus, hipDeviceProp_tR0600, pciBusID);
SAME_FIELD(hip_properties, pci_slot, hipDeviceProp_tR0600, pciDeviceID);
SAME_FIELD(hip_properties, pci_domain, hipDeviceProp_tR0600, pciDomainID);
SAME_FIELD(hip_properties, target, hipDeviceProp_tR0600, gcnArchName);

/* With the layouts known to match, AMD's structs take the place of ours in the parameter lists. */
#define hip_ipc_handle hipIpcMemHandle_st
#define hsa_allocation hsa_amd_vmem_alloc_handle_s
#define hip_pointer hipPointerAttribute_t
#define hip_access hipMemAccessDesc
#define hip_properties hipDeviceProp_tR0600

#define SAME_CALL(ours, symbol, parameters)                                                        \
    _Static_assert(__builtin_types_compatible_p(__typeof__(symbol), unsigned parameters), #symbol);
HIP_CALLS(SAME_CALL)
HSA_CALLS(SAME_CALL)
COMMAND_CALLS(SAME_CALL)
