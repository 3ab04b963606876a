/* The CRCs that S3 keeps with an object. */
#ifndef KVF_BACKENDS_OBJ_CRC_H
#define KVF_BACKENDS_OBJ_CRC_H

#include <stddef.h>
#include <stdint.h>

/* We send the first. Other programs' objects mostly have one of the others. */
enum crc_kind {
    CRC32C,
    CRC32,
    CRC64NVME,
    CRC_KINDS
};

/* Extends the CRC of the bytes so far, which starts as 0. */
uint64_t crc_update(enum crc_kind kind, uint64_t crc, const void *data, size_t length);

/* A range's share in the CRC32C of a whole, which is the XOR of all its ranges' shares. */
uint32_t crc32c_share(uint32_t crc, uint64_t bytes_after);

#endif
