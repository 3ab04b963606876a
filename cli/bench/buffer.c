#include "bench/buffer.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bench/topology.h"
#include "fail.h"
#include "gpu.h"

#define HUGE_PAGE_SHIFT 21

static size_t mapped_size(const struct flags *flags, size_t size)
{
    return flags->use_hugepages ? (((size - 1) >> HUGE_PAGE_SHIFT) + 1) << HUGE_PAGE_SHIFT : size;
}

unsigned char *pages_allocate(const struct flags *flags, size_t size)
{
    int kind = flags->use_hugepages ? MAP_HUGETLB | HUGE_PAGE_SHIFT << MAP_HUGE_SHIFT : 0;
    void *bytes = mmap(NULL, mapped_size(flags, size), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | kind, -1, 0);
    if (bytes == MAP_FAILED && flags->use_hugepages)
        refuse("--use_hugepages: %zu more pages of 2 MiB are needed; raise vm.nr_hugepages",
               mapped_size(flags, size) >> HUGE_PAGE_SHIFT);
    if (bytes == MAP_FAILED)
        fail("cannot allocate a buffer of %zu bytes: %s", size, strerror(errno));
    /* Untouched pages would all read from one page of zeros, which flatters the figures. */
    return memset(bytes, 0xa5, size);
}

void pages_free(const struct flags *flags, unsigned char *bytes, size_t size)
{
    munmap(bytes, mapped_size(flags, size));
}

struct buffer buffer_create(const struct flags *flags, enum role role, uint64_t flow, bool pins)
{
    size_t size = sweep_partition_size(flags) * flags->num_threads;
    struct buffer buffer = {.flags = flags,
                            .flow = flow,
                            .type = flags->types[role],
                            .bytes = pages_allocate(flags, size)};
    buffer.region = (struct kvf_desc){(uintptr_t)buffer.bytes, size, 0};

    if (buffer.type == KVF_MEM_VRAM) {
        buffer.region.device = device_of(flags, role, flow);
        if (buffer.region.device >= (uint64_t)gpu_count())
            refuse("--num_%s_dev is %" PRIu64 ", and this host has %d GPU(s)", role_name(role),
                   device_count(flags, role), gpu_count());
        gpu_enter((int)buffer.region.device);
        buffer.region.address = gpu_allocate(size);
        gpu_upload(buffer.region.address, buffer.bytes, size);
    } else if (pins) {
        gpu_enter(0);
        gpu_pin(buffer.bytes, size);
        buffer.is_pinned = true;
    }
    return buffer;
}

void buffer_destroy(struct buffer *buffer)
{
    if (buffer->type == KVF_MEM_VRAM || buffer->is_pinned)
        gpu_enter((int)buffer->region.device);
    if (buffer->type == KVF_MEM_VRAM)
        gpu_free(buffer->region.address);
    if (buffer->is_pinned)
        gpu_unpin(buffer->bytes);
    pages_free(buffer->flags, buffer->bytes, buffer->region.length);
}

/* `key` stands for the block and the row, so that misplaced and stale bytes show too. */
static unsigned char pattern(uint64_t key, uint64_t offset)
{
    return (unsigned char)((key + offset * 0x9e3779b97f4a7c15U) >> 56);
}

static void apply_to_partition(const struct buffer *buffer, const struct row *row,
                               const struct layout *layout, enum pattern_step step, uint64_t thread,
                               unsigned char *partition)
{
    uint64_t seed = seeded_random(row->number, buffer->flow * buffer->flags->num_threads + thread);
    uint64_t length = row->block_size;
    unsigned char flip = step == FILL_DESTINATION ? 0xff : 0;
    int64_t *slots = allocate(row->batch_size, sizeof *slots);
    for (uint64_t number = 0; number < layout->turns_used * row->batch_size; number++) {
        if (number % row->batch_size == 0)
            layout_pick(layout, number / row->batch_size, slots);
        unsigned char *block =
            partition + (uint64_t)slots[number % row->batch_size] * layout->stride;
        uint64_t key = seeded_random(seed, number);
        for (uint64_t i = 0; step != VERIFY && i < length; i++)
            block[i] = pattern(key, i) ^ flip;
        for (uint64_t i = 0; step == VERIFY && i < length; i++) {
            if (block[i] != pattern(key, i))
                fail("consistency check failed: thread %" PRIu64 ", block %" PRIu64
                     ", byte %" PRIu64 " is 0x%02x instead of 0x%02x, on flow %" PRIu64,
                     thread, number, i, block[i], pattern(key, i), buffer->flow);
        }
    }
    free(slots);
}

void buffer_apply(struct buffer *buffer, const struct row *row, const struct layout *layout,
                  enum pattern_step step)
{
    bool is_vram = buffer->type == KVF_MEM_VRAM;
    size_t used = layout->slot_count * layout->stride;
    if (is_vram)
        gpu_enter((int)buffer->region.device);
    for (uint64_t thread = 0; thread < buffer->flags->num_threads; thread++) {
        uint64_t start = thread * sweep_partition_size(buffer->flags);
        if (is_vram && step == VERIFY)
            gpu_download(buffer->bytes + start, buffer->region.address + start, used);
        apply_to_partition(buffer, row, layout, step, thread, buffer->bytes + start);
        if (is_vram && step != VERIFY)
            gpu_upload(buffer->region.address + start, buffer->bytes + start, used);
    }
}
