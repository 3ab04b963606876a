/* Walks a list of vectors. The caller keeps within their total length. */
#ifndef KVF_BASE_IOV_H
#define KVF_BASE_IOV_H

#include "base/util.h"

#include <stdbool.h>
#include <string.h>
#include <sys/uio.h>

struct iov_cursor {
    const struct iovec *vector;
    size_t offset;     /* within that vector */
    uint64_t position; /* within all of them */
};

static inline struct iov_cursor iov_seek(const struct iovec *vectors, uint64_t position)
{
    struct iov_cursor cursor = {vectors, position, position};
    while (cursor.offset >= cursor.vector->iov_len)
        cursor.offset -= cursor.vector++->iov_len;
    return cursor;
}

/* Advances the cursor. A vector without a base is passed over, with as many bytes of `data`. */
static inline void iov_copy(struct iov_cursor *cursor, char *data, size_t length, bool into_vectors)
{
    cursor->position += length;
    while (length) {
        size_t bytes = min_u64(length, cursor->vector->iov_len - cursor->offset);
        char *base = cursor->vector->iov_base;
        if (base && into_vectors)
            memcpy(base + cursor->offset, data, bytes);
        else if (base)
            memcpy(data, base + cursor->offset, bytes);
        data += bytes;
        length -= bytes;
        cursor->offset += bytes;
        if (cursor->offset == cursor->vector->iov_len) {
            cursor->vector++;
            cursor->offset = 0;
        }
    }
}

#endif
