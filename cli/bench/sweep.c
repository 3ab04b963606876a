#include "bench/sweep.h"

#include <inttypes.h>
#include <unistd.h>

#include "fail.h"

#define LARGE_BLOCK_SIZE ((uint64_t)1 << 20)

static uint64_t last_doubling(uint64_t start, uint64_t max)
{
    while (start <= max / 2)
        start *= 2;
    return start;
}

static void check_range(const char *what, uint64_t start, uint64_t max)
{
    if (start > max)
        refuse("--start_%s_size (%" PRIu64 ") exceeds --max_%s_size (%" PRIu64 ")", what, start,
               what, max);
}

void sweep_check(const struct flags *flags)
{
    check_range("block", flags->start_block_size, flags->max_block_size);
    check_range("batch", flags->start_batch_size, flags->max_batch_size);

    uint64_t block_size = last_doubling(flags->start_block_size, flags->max_block_size);
    uint64_t batch_size = sweep_largest_batch(flags);
    if (block_size > flags->total_buffer_size / flags->num_threads / batch_size)
        refuse("block size %" PRIu64 " x batch size %" PRIu64 " x %" PRIu64
               " thread(s) exceeds --total_buffer_size (%" PRIu64 ")",
               block_size, batch_size, flags->num_threads, flags->total_buffer_size);

    uint64_t needed = sweep_slice_size(flags) * flags->num_threads;
    uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    if (needed > installed / 2)
        refuse("each of the two processes needs %" PRIu64 " bytes, and this machine has %" PRIu64
               "; lower --max_block_size, --max_batch_size or --num_threads",
               needed, installed);
}

uint64_t sweep_largest_batch(const struct flags *flags)
{
    return last_doubling(flags->start_batch_size, flags->max_batch_size);
}

uint64_t sweep_slice_size(const struct flags *flags)
{
    return last_doubling(flags->start_block_size, flags->max_block_size) *
           sweep_largest_batch(flags);
}

/* Rounds up as nixlbench does, so that the threads' shares are equal for any block size. */
static uint64_t posts_per_thread(const struct flags *flags, uint64_t iterations,
                                 uint64_t block_size)
{
    uint64_t unit = flags->num_threads * flags->large_blk_iter_ftr;
    uint64_t units = (iterations + unit - 1) / unit;
    return block_size > LARGE_BLOCK_SIZE ? units : units * flags->large_blk_iter_ftr;
}

bool sweep_next(const struct flags *flags, struct row *row)
{
    if (row->number == 0) {
        row->block_size = flags->start_block_size;
        row->batch_size = flags->start_batch_size;
    } else if (row->batch_size <= flags->max_batch_size / 2) {
        row->batch_size *= 2;
    } else if (row->block_size <= flags->max_block_size / 2) {
        row->block_size *= 2;
        row->batch_size = flags->start_batch_size;
    } else {
        return false;
    }
    row->number++;
    row->warmup_posts = posts_per_thread(flags, flags->warmup_iter, row->block_size);
    row->timed_posts = posts_per_thread(flags, flags->num_iter, row->block_size);
    return true;
}
