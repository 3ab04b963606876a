/* O_DIRECT for blocks that are not aligned. A READ takes in the sectors around its block. A WRITE
 * only has its memory moved: its offset and length were checked when the request was made. */
#include "files/files.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BOUNCE_BYTES MIB
#define BOUNCE_ALIGNMENT (64 * KIB)

bool extent_is_aligned(const struct extent *extent)
{
    const struct file *file = file_from(extent->file);
    if (file->stored.write_alignment == 1)
        return true;
    uint64_t in_file = extent->offset | extent->done;
    uint64_t in_memory = 0;
    for (size_t i = 0; i < extent->vector_count; i++) {
        in_file |= extent->vectors[i].iov_len;
        in_memory |= (uintptr_t)extent->vectors[i].iov_base;
    }
    return in_file % file->stored.write_alignment == 0 && in_memory % file->memory_alignment == 0;
}

/* Between the buffer and the next `length` bytes that the extent has yet to move. */
static void copy(const struct extent *extent, kvf_op op, char *buffer, uint64_t length)
{
    uint64_t skipped = extent->done;
    for (const struct iovec *vector = extent->vectors; length; vector++) {
        uint64_t start = min_u64(skipped, vector->iov_len);
        uint64_t bytes = min_u64(vector->iov_len - start, length);
        char *memory = (char *)vector->iov_base + start;
        memcpy(op == KVF_READ ? memory : buffer, op == KVF_READ ? buffer : memory, bytes);
        skipped -= start;
        buffer += bytes;
        length -= bytes;
    }
}

/* Returns the bytes of the extent that moved, or a negative errno. */
static ssize_t bounce_some(char *buffer, kvf_op op, const struct extent *extent)
{
    const struct file *file = file_from(extent->file);
    uint64_t sector = file->stored.write_alignment;
    uint64_t offset = extent->offset + extent->done;
    uint64_t lead = op == KVF_READ ? offset % sector : 0;
    uint64_t length = min_u64(extent->length - extent->done, BOUNCE_BYTES - lead);
    if (op == KVF_WRITE) {
        copy(extent, op, buffer, length);
        ssize_t written = pwrite(file->fd, buffer, length, (off_t)offset);
        return written < 0 ? -errno : written;
    }
    uint64_t padded = (lead + length + sector - 1) / sector * sector;
    ssize_t got = pread(file->fd, buffer, padded, (off_t)(offset - lead));
    if (got < 0)
        return -errno;
    length = min_u64(length, max_u64((uint64_t)got, lead) - lead);
    copy(extent, op, buffer + lead, length);
    return (ssize_t)length;
}

void extent_bounce(struct file_channel *channel, struct batch *batch, struct extent *extent)
{
    if (!channel->bounce)
        channel->bounce = aligned_alloc(BOUNCE_ALIGNMENT, BOUNCE_BYTES);
    if (!channel->bounce) {
        extent_fail(batch, extent, FAIL_NO_MEMORY("an aligned buffer"));
        return;
    }
    batch->how = "copied, since O_DIRECT needs alignment";
    while (extent_is_open(extent) && !batch_is_stopped(batch)) {
        ssize_t result = bounce_some(channel->bounce, batch->op, extent);
        batch->operations++;
        if (result > 0)
            extent->done += (uint64_t)result;
        else if (result != -EINTR)
            extent_fail_with(batch, extent, result);
    }
}
