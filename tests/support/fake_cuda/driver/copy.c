/* The copy engines. A call returns as early as CUDA's rules on synchronisation let it. */
#include "internal.h"

/* A pageable source up to this size is copied aside, and arrives after the call has returned. */
#define STAGING_BYTES MIB

static bool is_pageable(cuda_address address)
{
    return !is_device_address(address) && !range_at(address);
}

static bool syncs_memops(cuda_address address)
{
    const struct range *range = range_at(address);
    return (current()->flags & CONTEXT_SYNC_MEMOPS) || (range && range->syncs_memops);
}

static bool is_usable(const struct work *work)
{
    const struct piece *piece = &work->piece;
    return (work->to_pageable || engine_may_use(piece->to, piece->length, ACCESS_READ_WRITE)) &&
           (work->from_pageable || work->kind == WORK_FILL ||
            engine_may_use(piece->from, piece->length, ACCESS_READ));
}

/* ASan's memmove() goes a byte at a time. */
static void move_bytes(char *to, const char *from, size_t length)
{
    if (to + length <= from || from + length <= to)
        memcpy(to, from, length);
    else
        memmove(to, from, length);
}

void count_bytes(struct piece piece)
{
    bool to_device = is_device_address(piece.to), from_device = is_device_address(piece.from);
    if (to_device && from_device)
        counters.bytes_between_devices += (long)piece.length;
    else if (to_device)
        counters.bytes_from_host += (long)piece.length;
    else if (from_device)
        counters.bytes_to_host += (long)piece.length;
}

cuda_result run_copy(const struct work *work)
{
    const struct piece *piece = &work->piece;
    if (!is_usable(work))
        return CUDA_ILLEGAL_ADDRESS;
    if (work->kind == WORK_COPY)
        count_bytes(*piece);
    if (work->kind == WORK_FILL)
        memset(backing(piece->to), (int)piece->from, piece->length);
    else
        move_bytes(backing(piece->to), work->staged ? work->staged : backing(piece->from),
                   piece->length);
    return CUDA_OK;
}

static cuda_result plan_copy(struct piece piece, struct work *work)
{
    *work = (struct work){.kind = WORK_COPY,
                          .piece = piece,
                          .to_pageable = is_pageable(piece.to),
                          .from_pageable = is_pageable(piece.from)};
    return piece.to && piece.from && is_usable(work) ? CUDA_OK : CUDA_INVALID_VALUE;
}

static cuda_result copy(struct piece piece, cuda_stream stream, bool synchronous)
{
    CHECK(stream_for_work(&stream));
    if (!piece.length)
        return CUDA_OK;
    struct work work;
    CHECK(plan_copy(piece, &work));
    if (stream->capture)
        return CUDA_OK;
    work.synchronous = synchronous;
    counters.engine_copies += !synchronous;
    bool to_device = is_device_address(piece.to), from_device = is_device_address(piece.from);
    bool waits = work.to_pageable || work.from_pageable || (!to_device && !from_device) ||
                 (synchronous && !(to_device && from_device));
    if (work.from_pageable && to_device && piece.length <= STAGING_BYTES) {
        work.staged = memcpy(allocate(piece.length), (void *)piece.from, piece.length);
        waits = false;
    }
    waits |= synchronous && syncs_memops(piece.to);
    queue_add(stream, work);
    if (waits)
        queue_drain(stream);
    return waits ? current()->sticky : CUDA_OK;
}

cuda_result cuMemcpyAsync(cuda_address to, cuda_address from, size_t size, cuda_stream stream)
{
    ENTER(HEALTHY);
    return copy((struct piece){to, from, size}, stream, false);
}

cuda_result cuMemcpy(cuda_address to, cuda_address from, size_t size)
{
    ENTER(HEALTHY);
    return copy((struct piece){to, from, size}, NULL, true);
}

cuda_result cuMemcpyHtoD_v2(cuda_address to, const void *from, size_t size)
{
    ENTER(HEALTHY);
    if (size && (is_pageable(to) || is_device_address((uintptr_t)from)))
        return CUDA_INVALID_VALUE;
    return copy((struct piece){to, (uintptr_t)from, size}, NULL, true);
}

cuda_result cuMemcpyDtoH_v2(void *to, cuda_address from, size_t size)
{
    ENTER(HEALTHY);
    if (size && (is_pageable(from) || is_device_address((uintptr_t)to)))
        return CUDA_INVALID_VALUE;
    return copy((struct piece){(uintptr_t)to, from, size}, NULL, true);
}

static cuda_result fill(struct piece piece, cuda_stream stream, bool synchronous)
{
    CHECK(stream_for_work(&stream));
    struct work work = {.kind = WORK_FILL, .piece = piece, .synchronous = synchronous};
    if (piece.length && !is_usable(&work))
        return CUDA_INVALID_VALUE;
    if (!piece.length || stream->capture)
        return CUDA_OK;
    queue_add(stream, work);
    if (synchronous && (!is_device_address(piece.to) || syncs_memops(piece.to)))
        queue_drain(stream);
    return CUDA_OK;
}

cuda_result cuMemsetD8_v2(cuda_address to, unsigned char value, size_t size)
{
    ENTER(HEALTHY);
    return fill((struct piece){to, value, size}, NULL, true);
}

cuda_result cuMemsetD8Async(cuda_address to, unsigned char value, size_t size, cuda_stream stream)
{
    ENTER(HEALTHY);
    return fill((struct piece){to, value, size}, stream, false);
}

static bool are_valid(const struct cuda_copy_attributes *attributes, const size_t *firsts,
                      size_t runs, size_t count)
{
    if (!runs || runs > count || !attributes || !firsts || firsts[0] != 0)
        return false;
    for (size_t i = 0; i < runs; i++)
        if (attributes[i].source_order != SOURCE_IN_STREAM_ORDER || firsts[i] >= count ||
            (i && firsts[i] <= firsts[i - 1]))
            return false;
    return true;
}

static cuda_result batch_12(cuda_address *to, cuda_address *from, size_t *sizes, size_t count,
                            struct cuda_copy_attributes *attributes, size_t *firsts, size_t runs,
                            size_t *failed, cuda_stream stream)
{
    ENTER(HEALTHY);
    if (failed)
        *failed = SIZE_MAX;
    if (!stream || stream == LEGACY_STREAM || !are_valid(attributes, firsts, runs, count))
        return CUDA_INVALID_VALUE;
    CHECK(stream_for_work(&stream));
    if (stream->capture)
        return capture_invalidate(stream->capture, CUDA_CAPTURE_UNSUPPORTED);
    struct work work;
    for (size_t i = 0; i < count; i++)
        if (!sizes[i] || plan_copy((struct piece){to[i], from[i], sizes[i]}, &work) != CUDA_OK) {
            if (failed)
                *failed = i;
            return CUDA_INVALID_VALUE;
        }
    /* Backwards, since a batch promises no order. */
    for (size_t i = count; i-- > 0;) {
        CHECK(plan_copy((struct piece){to[i], from[i], sizes[i]}, &work));
        queue_add(stream, work);
    }
    counters.batch_calls++;
    counters.engine_copies += (long)count;
    return CUDA_OK;
}

static cuda_result batch_13(cuda_address *to, cuda_address *from, size_t *sizes, size_t count,
                            struct cuda_copy_attributes *attributes, size_t *firsts, size_t runs,
                            cuda_stream stream)
{
    return batch_12(to, from, sizes, count, attributes, firsts, runs, NULL, stream);
}

/* dlsym() calls these two, so an older driver can lack the symbols. */

static __typeof__(batch_12) *find_batch_12(void)
{
    int version;
    return cuDriverGetVersion(&version) == CUDA_OK && version >= 12080 ? batch_12 : NULL;
}

static __typeof__(batch_13) *find_batch_13(void)
{
    int version;
    return cuDriverGetVersion(&version) == CUDA_OK && version >= 13000 ? batch_13 : NULL;
}

__typeof__(batch_12) cuMemcpyBatchAsync __attribute__((ifunc("find_batch_12")));
__typeof__(batch_13) cuMemcpyBatchAsync_v2 __attribute__((ifunc("find_batch_13")));
