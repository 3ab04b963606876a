/* Compiles only if our cufile.h agrees with NVIDIA's. See `make check-cuda-h`. */
#include <cufile.h>
#include <stddef.h>

#include "backends/file/cufile.h"

#define SAME_VALUE(ours, theirs, value) _Static_assert((long)ours == (long)theirs, #theirs);
GDS_CONSTANTS(SAME_VALUE)

#define SAME_SIZE(ours, theirs) _Static_assert(sizeof(struct ours) == sizeof(theirs), #theirs)
#define SAME_FIELD(ours, our_field, theirs, their_field)                                           \
    _Static_assert(offsetof(struct ours, our_field) == offsetof(theirs, their_field) &&            \
                       sizeof((struct ours *)0)->our_field == sizeof((theirs *)0)->their_field,    \
                   #theirs "." #their_field)

SAME_SIZE(gds_result, CUfileError_t);
SAME_FIELD(gds_result, code, CUfileError_t, err);

SAME_SIZE(gds_properties, CUfileDrvProps_t);
SAME_FIELD(gds_properties, driver_major, CUfileDrvProps_t, nvfs.major_version);
SAME_FIELD(gds_properties, storage_bits, CUfileDrvProps_t, nvfs.dstatusflags);

SAME_SIZE(gds_file_descriptor, CUfileDescr_t);
SAME_FIELD(gds_file_descriptor, type, CUfileDescr_t, type);
SAME_FIELD(gds_file_descriptor, handle.fd, CUfileDescr_t, handle.fd);
SAME_FIELD(gds_file_descriptor, operations, CUfileDescr_t, fs_ops);

SAME_SIZE(gds_operation, CUfileIOParams_t);
SAME_FIELD(gds_operation, mode, CUfileIOParams_t, mode);
SAME_FIELD(gds_operation, base, CUfileIOParams_t, u.batch.devPtr_base);
SAME_FIELD(gds_operation, file_offset, CUfileIOParams_t, u.batch.file_offset);
SAME_FIELD(gds_operation, memory_offset, CUfileIOParams_t, u.batch.devPtr_offset);
SAME_FIELD(gds_operation, length, CUfileIOParams_t, u.batch.size);
SAME_FIELD(gds_operation, file, CUfileIOParams_t, fh);
SAME_FIELD(gds_operation, opcode, CUfileIOParams_t, opcode);
SAME_FIELD(gds_operation, cookie, CUfileIOParams_t, cookie);

SAME_SIZE(gds_event, CUfileIOEvents_t);
SAME_FIELD(gds_event, cookie, CUfileIOEvents_t, cookie);
SAME_FIELD(gds_event, status, CUfileIOEvents_t, status);
SAME_FIELD(gds_event, result, CUfileIOEvents_t, ret);

/* With the layouts known to match, NVIDIA's structs take the place of ours in the calls. */
#define gds_result CUfileError
#define gds_properties CUfileDrvProps
#define gds_file_descriptor CUfileDescr_t
#define gds_operation CUfileIOParams
#define gds_event CUfileIOEvents

#define SAME_CALL(result, ours, symbol, parameters)                                                \
    _Static_assert(__builtin_types_compatible_p(__typeof__(symbol), result parameters), #symbol);
GDS_CALLS(SAME_CALL)
