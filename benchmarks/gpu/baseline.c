#include "baseline.h"

typedef void copier(const struct pool *from, const struct pool *to, cuda_stream stream);

static void copy_contiguous(const struct pool *from, const struct pool *to, cuda_stream stream)
{
    require_cuda(app.copy(to->address, from->address, from->blocks * BLOCK_BYTES, stream), "copy");
}

static void copy_each_block(const struct pool *from, const struct pool *to, cuda_stream stream)
{
    for (size_t i = 0; i < from->blocks; i++)
        require_cuda(app.copy(to->address + (size_t)to->order[i] * BLOCK_BYTES,
                              from->address + (size_t)from->order[i] * BLOCK_BYTES, BLOCK_BYTES,
                              stream),
                     "copy a block");
}

static double time_copies(copier *copy, const struct pool *from, const struct pool *to)
{
    cuda_stream stream;
    require_cuda(app.stream_create_plain(&stream, STREAM_NON_BLOCKING), "create a stream");
    double seconds[1 + TIMED_RUNS];
    for (int run = 0; run <= TIMED_RUNS; run++) {
        double start = now_seconds();
        copy(from, to, stream);
        require_cuda(app.stream_synchronize(stream), "finish a copy");
        seconds[run] = now_seconds() - start;
    }
    require_cuda(app.stream_destroy(stream), "destroy a stream");
    return median(seconds + 1);
}

struct baseline baseline_measure(enum memory from, enum memory to, size_t blocks)
{
    struct pool source = pool_create(from, blocks, true);
    struct pool destination = pool_create(to, blocks, false);
    struct baseline baseline;
    baseline.contiguous = time_copies(copy_contiguous, &source, &destination);
    baseline.each_block = time_copies(copy_each_block, &source, &destination);
    pool_verify(&destination);
    pool_destroy(&source);
    pool_destroy(&destination);
    return baseline;
}
