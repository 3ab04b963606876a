/* cuFile, loaded at run time. These are our own declarations of the part that we use, so that
 * building needs no toolkit; tests/support/fake_cuda checks them against NVIDIA's header. */
#ifndef KVF_BACKENDS_FILE_CUFILE_H
#define KVF_BACKENDS_FILE_CUFILE_H

#include <kvferry/kvferry.h>

#include <sys/types.h>
#include <time.h>

/* X(ours, cufile.h's, value) */
#define GDS_CONSTANTS(X)                                                                           \
    X(GDS_OK, CU_FILE_SUCCESS, 0)                                                                  \
    X(GDS_FIRST_ERROR, CUFILEOP_BASE_ERR, 5000)                                                    \
    X(GDS_NO_DRIVER, CU_FILE_DRIVER_NOT_INITIALIZED, 5001)                                         \
    X(GDS_BAD_PLATFORM, CU_FILE_PLATFORM_NOT_SUPPORTED, 5007)                                      \
    X(GDS_BAD_FILE, CU_FILE_IO_NOT_SUPPORTED, 5008)                                                \
    X(GDS_BAD_GPU, CU_FILE_DEVICE_NOT_SUPPORTED, 5009)                                             \
    X(GDS_CUDA_FAILED, CU_FILE_CUDA_DRIVER_ERROR, 5011)                                            \
    X(GDS_BAD_POINTER, CU_FILE_CUDA_POINTER_INVALID, 5012)                                         \
    X(GDS_TOO_MUCH_PINNED, CU_FILE_INVALID_MAPPING_SIZE, 5016)                                     \
    X(GDS_OUT_OF_RANGE, CU_FILE_INVALID_MAPPING_RANGE, 5017)                                       \
    X(GDS_BAD_FILE_TYPE, CU_FILE_INVALID_FILE_TYPE, 5018)                                          \
    X(GDS_BAD_OPEN_FLAG, CU_FILE_INVALID_FILE_OPEN_FLAG, 5019)                                     \
    X(GDS_NEEDS_DIRECT, CU_FILE_DIO_NOT_SET, 5020)                                                 \
    X(GDS_INVALID, CU_FILE_INVALID_VALUE, 5022)                                                    \
    X(GDS_MEMORY_KNOWN, CU_FILE_MEMORY_ALREADY_REGISTERED, 5023)                                   \
    X(GDS_ALREADY_OPEN, CU_FILE_DRIVER_ALREADY_OPEN, 5026)                                         \
    X(GDS_FILE_KNOWN, CU_FILE_HANDLE_ALREADY_REGISTERED, 5028)                                     \
    X(GDS_NVME_P2P_BIT, CU_FILE_NVME_P2P_SUPPORTED, 11)                                            \
    X(GDS_BY_DESCRIPTOR, CU_FILE_HANDLE_TYPE_OPAQUE_FD, 1)                                         \
    X(GDS_BATCH_MODE, CUFILE_BATCH, 1)                                                             \
    X(GDS_READ, CUFILE_READ, 0)                                                                    \
    X(GDS_WRITE, CUFILE_WRITE, 1)                                                                  \
    X(GDS_WAITING, CUFILE_WAITING, 1)                                                              \
    X(GDS_PENDING, CUFILE_PENDING, 2)                                                              \
    X(GDS_COMPLETE, CUFILE_COMPLETE, 16)                                                           \
    X(GDS_FAILED, CUFILE_FAILED, 64)

enum {
#define GDS_CONSTANT(ours, theirs, value) ours = (value),
    GDS_CONSTANTS(GDS_CONSTANT)
#undef GDS_CONSTANT
};

struct gds_result {
    unsigned code, cuda_code;
};

struct gds_properties {
    unsigned driver_major, driver_minor; /* of nvidia-fs; zero where it is not loaded */
    size_t sizes[2];
    unsigned storage_bits, control_bits;
    unsigned rest[6];
};

struct gds_file_descriptor {
    unsigned type;
    union {
        int fd;
        void *pointer;
    } handle;
    const void *operations;
};

struct gds_operation {
    unsigned mode;
    void *base;
    off_t file_offset, memory_offset;
    size_t length;
    void *file;
    unsigned opcode;
    void *cookie;
};

struct gds_event {
    void *cookie;
    unsigned status;
    size_t result;
};

/* X(result, ours, symbol, parameters) */
#define GDS_CALLS(X)                                                                               \
    X(struct gds_result, open, cuFileDriverOpen, (void))                                           \
    X(struct gds_result, properties, cuFileDriverGetProperties, (struct gds_properties *))         \
    X(struct gds_result, add_file, cuFileHandleRegister, (void **, struct gds_file_descriptor *))  \
    X(void, remove_file, cuFileHandleDeregister, (void *))                                         \
    X(struct gds_result, add_memory, cuFileBufRegister, (const void *, size_t, int))               \
    X(struct gds_result, remove_memory, cuFileBufDeregister, (const void *))                       \
    X(ssize_t, read, cuFileRead, (void *, void *, size_t, off_t, off_t))                           \
    X(ssize_t, write, cuFileWrite, (void *, const void *, size_t, off_t, off_t))                   \
    X(struct gds_result, batch_create, cuFileBatchIOSetUp, (void **, unsigned))                    \
    X(struct gds_result, batch_submit, cuFileBatchIOSubmit,                                        \
      (void *, unsigned, struct gds_operation *, unsigned))                                        \
    X(struct gds_result, batch_wait, cuFileBatchIOGetStatus,                                       \
      (void *, unsigned, unsigned *, struct gds_event *, struct timespec *))                       \
    X(struct gds_result, batch_cancel, cuFileBatchIOCancel, (void *))                              \
    X(void, batch_destroy, cuFileBatchIODestroy, (void *))

struct cufile {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are a type, a name and a parameter list. */
#define GDS_CALL(result, ours, symbol, parameters) result(*ours) parameters;
    GDS_CALLS(GDS_CALL)
#undef GDS_CALL
};

/* Loads libcufile.so.0 and opens its driver. Neither is ever undone: the application may use cuFile
 * too, and its older versions do not count their users. */
kvf_status cufile_load(struct cufile *cufile);

/* Whether storage can reach a GPU without cuFile copying through the host. */
kvf_status cufile_check_direct(const struct cufile *cufile);

/* KVF_OK, or an error whose text is "cuFile cannot <what>: <the cause>". */
kvf_status cufile_check(struct gds_result result, const char *what);

#endif
