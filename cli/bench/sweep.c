#include "bench/sweep.h"

#include <inttypes.h>
#include <unistd.h>

#include "bench/topology.h"
#include "fail.h"

#define LARGE_BLOCK_SIZE MIB
#define PAGE_BYTES 4096

static uint64_t last_doubling(uint64_t start, uint64_t max)
{
    while (start <= max / 2)
        start *= 2;
    return start;
}

static uint64_t largest_block(const struct flags *flags)
{
    return last_doubling(flags->start_block_size, flags->max_block_size);
}

/* Scattered blocks leave a gap beside each. */
static uint64_t requests_per_partition(const struct flags *flags)
{
    return flags->pipeline_depth * (flags->scattered ? 2 : 1);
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

    uint64_t block_size = largest_block(flags);
    uint64_t batch_size = sweep_largest_batch(flags);
    uint64_t partitions = flags->num_threads * larger(flows_per_process(flags, INITIATOR),
                                                      flows_per_process(flags, TARGET));
    uint64_t room = flags->total_buffer_size / partitions;
    if (block_size > room / requests_per_partition(flags) / batch_size)
        refuse("block size %" PRIu64 " x batch size %" PRIu64 " x room for %" PRIu64
               " request(s) exceeds --total_buffer_size (%" PRIu64 ")",
               block_size, batch_size, partitions * requests_per_partition(flags),
               flags->total_buffer_size);
    if (sweep_partition_size(flags) > room)
        refuse("--pool_size (%" PRIu64 ") does not fit in --total_buffer_size (%" PRIu64 ")",
               flags->pool_size, flags->total_buffer_size);
    if (batch_size * flags->pipeline_depth > INT32_MAX)
        refuse("--max_batch_size x --pipeline_depth exceeds %d", INT32_MAX);

    bool is_alone = flags->runtime != OWN_PROCESSES || flags_name_storage(flags);
    uint64_t local_partitions = is_alone ? partitions : 2 * flow_count(flags) * flags->num_threads;
    uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    if (sweep_partition_size(flags) > installed / local_partitions)
        refuse("the buffers need %" PRIu64 " x %" PRIu64 " bytes, and this machine has %" PRIu64
               "; lower --max_block_size, --max_batch_size, --num_threads or --pool_size",
               local_partitions, sweep_partition_size(flags), installed);
}

uint64_t sweep_largest_batch(const struct flags *flags)
{
    return last_doubling(flags->start_batch_size, flags->max_batch_size);
}

uint64_t sweep_partition_size(const struct flags *flags)
{
    uint64_t needed =
        largest_block(flags) * sweep_largest_batch(flags) * requests_per_partition(flags);
    if (!flags->scattered)
        return needed;
    uint64_t share = flags->pool_size / flags->num_threads / flows_per_request(flags);
    return larger(needed, share - share % PAGE_BYTES);
}

uint64_t sweep_row_count(const struct flags *flags)
{
    struct row row = {0};
    while (sweep_next(flags, &row)) {
    }
    return row.number;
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
