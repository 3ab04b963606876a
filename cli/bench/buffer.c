#include "bench/buffer.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

#include "fail.h"
#include "gpu.h"

struct buffer buffer_create(const struct flags *flags, kvf_mem_type type, kvf_mem_type peer_type)
{
    struct buffer buffer = {
        .type = type, .slice_size = sweep_slice_size(flags), .slice_count = flags->num_threads};
    size_t size = buffer.slice_size * buffer.slice_count;
    buffer.bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer.bytes == MAP_FAILED)
        fail("cannot allocate a buffer of %zu bytes: %s", size, strerror(errno));
    /* Untouched pages would all read from one page of zeros, which flatters the figures. */
    memset(buffer.bytes, 0xa5, size);

    if (type == KVF_MEM_VRAM) {
        buffer.gpu_address = gpu_allocate(size);
        gpu_upload(buffer.gpu_address, buffer.bytes, size);
    } else if (peer_type == KVF_MEM_VRAM) {
        gpu_pin(buffer.bytes, size);
        buffer.is_pinned = true;
    }
    return buffer;
}

void buffer_destroy(struct buffer *buffer)
{
    if (buffer->type == KVF_MEM_VRAM)
        gpu_free(buffer->gpu_address);
    if (buffer->is_pinned)
        gpu_unpin(buffer->bytes);
    munmap(buffer->bytes, buffer_region(buffer).length);
}

struct kvf_desc buffer_region(const struct buffer *buffer)
{
    bool is_vram = buffer->type == KVF_MEM_VRAM;
    return (struct kvf_desc){.address = is_vram ? buffer->gpu_address : (uintptr_t)buffer->bytes,
                             .length = buffer->slice_size * buffer->slice_count};
}

/* Depends on the place and the row, so that misplaced and stale bytes show too. */
static unsigned char pattern(uint64_t offset, const struct row *row)
{
    return (unsigned char)(((offset * 0x9e3779b97f4a7c15U) >> 56) + row->number);
}

void buffer_fill(struct buffer *buffer, const struct row *row, bool is_source)
{
    unsigned char flip = is_source ? 0 : 0xff;
    for (uint64_t slice = 0; slice < buffer->slice_count; slice++) {
        uint64_t start = slice * buffer->slice_size;
        uint64_t end = start + row->block_size * row->batch_size;
        for (uint64_t offset = start; offset < end; offset++)
            buffer->bytes[offset] = pattern(offset, row) ^ flip;
        if (buffer->type == KVF_MEM_VRAM)
            gpu_upload(buffer->gpu_address + start, buffer->bytes + start, end - start);
    }
}

void buffer_verify(const struct buffer *buffer, const struct row *row)
{
    for (uint64_t slice = 0; slice < buffer->slice_count; slice++) {
        uint64_t start = slice * buffer->slice_size;
        uint64_t length = row->block_size * row->batch_size;
        if (buffer->type == KVF_MEM_VRAM)
            gpu_download(buffer->bytes + start, buffer->gpu_address + start, length);
        for (uint64_t i = 0; i < length; i++) {
            unsigned char found = buffer->bytes[start + i];
            unsigned char expected = pattern(start + i, row);
            if (found != expected)
                fail("consistency check failed: thread %" PRIu64 ", block %" PRIu64
                     ", byte %" PRIu64 " is 0x%02x instead of 0x%02x",
                     slice, i / row->block_size, i % row->block_size, found, expected);
        }
    }
}
