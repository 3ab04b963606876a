#include "bench/report.h"

#include <inttypes.h>
#include <stdio.h>

#include "fail.h"

void report_heading(const struct flags *flags)
{
    printf("kvferry %s: %s over %s, %s initiator, %s target, %" PRIu64
           " thread(s), consistency check %s\n\n",
           kvf_version(), flags->op_type, flags->backend, flags->initiator_seg_type,
           flags->target_seg_type, flags->num_threads, flags->check_consistency ? "on" : "off");

    int width =
        printf("%-20s%-15s%-15s%-15s%-15s%-15s%-15s%-15s%-15s%-15s%s\n", "Block Size (B)",
               "Batch Size", "B/W (GB/Sec)", "Avg Lat. (us)", "Avg Prep (us)", "P99 Prep (us)",
               "Avg Post (us)", "P99 Post (us)", "Avg Tx (us)", "P99 Tx (us)", "Route");
    for (int column = 1; column < width; column++)
        putchar('-');
    putchar('\n');
    flush_output();
}

static void print_summary(struct summary summary)
{
    printf("%-14.1f %-14.1f ", summary.average_us, summary.p99_us);
}

void report_row(const struct flags *flags, const struct row *row,
                const struct measurement *measurement)
{
    double blocks_per_thread = (double)row->timed_posts * (double)row->batch_size;
    double bytes = blocks_per_thread * (double)flags->num_threads * (double)row->block_size;
    double gigabytes_per_second = (bytes / 1e9) / (measurement->wall_us / 1e6);
    double us_per_block = measurement->wall_us / blocks_per_thread;

    printf("%-19" PRIu64 " %-14" PRIu64 " %-14.6f %-14.1f ", row->block_size, row->batch_size,
           gigabytes_per_second, us_per_block);
    print_summary(measurement->prepare);
    print_summary(measurement->post);
    print_summary(measurement->transfer);
    puts(kvf_route_name(measurement->route));
    flush_output();
}
