/* O_DIRECT for blocks that are not aligned. A READ takes in the sectors around its block. A WRITE
 * only has its memory moved: its offset and length were checked when the request was made. */
#include "backends/file/file.h"

#include <stdlib.h>
#include <unistd.h>

#define BOUNCE_BYTES MIB
#define BOUNCE_ALIGNMENT (64 * KIB)

bool extent_is_aligned(const struct kvf_extent *extent)
{
    uint32_t sector = extent->file->write_alignment;
    if (sector == 1)
        return true;
    uint64_t in_file = extent->offset | extent->done;
    uint64_t in_memory = 0;
    for (size_t i = 0; i < extent->vector_count; i++) {
        in_file |= extent->vectors[i].iov_len;
        in_memory |= (uintptr_t)extent->vectors[i].iov_base;
    }
    return in_file % sector == 0 && in_memory % file_of(extent->file)->memory_alignment == 0;
}

/* Returns the bytes of the extent that moved, or a negative errno. */
static ssize_t bounce_some(char *buffer, kvf_op op, const struct kvf_extent *extent)
{
    const struct file *file = file_of(extent->file);
    uint64_t sector = extent->file->write_alignment;
    uint64_t offset = extent->offset + extent->done;
    uint64_t lead = op == KVF_READ ? offset % sector : 0;
    uint64_t length = min_u64(extent->length - extent->done, BOUNCE_BYTES - lead);
    struct iov_cursor cursor = iov_seek(extent->vectors, extent->done);
    if (op == KVF_WRITE) {
        iov_copy(&cursor, buffer, length, false);
        ssize_t written = pwrite(file->fd, buffer, length, (off_t)offset);
        return written < 0 ? -errno : written;
    }
    uint64_t padded = (lead + length + sector - 1) / sector * sector;
    ssize_t got = pread(file->fd, buffer, padded, (off_t)(offset - lead));
    if (got < 0)
        return -errno;
    length = min_u64(length, max_u64((uint64_t)got, lead) - lead);
    iov_copy(&cursor, buffer + lead, length, true);
    return (ssize_t)length;
}

void extent_bounce(struct kvf_batch *batch, struct kvf_extent *extent)
{
    struct file_channel *channel = batch->channel;
    if (!channel->bounce)
        channel->bounce = aligned_alloc(BOUNCE_ALIGNMENT, BOUNCE_BYTES);
    if (!channel->bounce) {
        kvf_extent_fail(batch, extent, FAIL_NO_MEMORY("an aligned buffer"));
        return;
    }
    batch->route_reason = "copied, since O_DIRECT needs alignment";
    extent_account(batch, extent, bounce_some(channel->bounce, batch->op, extent));
}
