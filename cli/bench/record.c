#include "bench/record.h"

#include <math.h>

#define WIDTH 15

/* nixlbench takes every pair of processes to have this link. */
#define ASSUMED_GB_PER_S 50

static struct field *add(struct record *record, struct field field)
{
    record->fields[record->count] = field;
    return &record->fields[record->count++];
}

static struct field *add_text(struct record *record, const char *key, const char *text)
{
    return add(
        record,
        (struct field){.key = key, .kind = FIELD_TEXT, .is_blank = !text || !*text, .text = text});
}

static struct field *add_count(struct record *record, const char *key, uint64_t count)
{
    return add(record, (struct field){.key = key, .kind = FIELD_COUNT, .count = count});
}

static struct field *add_real(struct record *record, const char *key, double real, int decimals)
{
    return add(record, (struct field){.key = key,
                                      .kind = FIELD_REAL,
                                      .is_blank = !isfinite(real),
                                      .real = real,
                                      .decimals = decimals});
}

/* Makes the field a column of the table, unless the heading is NULL. */
static void show(struct field *field, const char *heading, int width)
{
    field->heading = heading;
    field->width = width;
}

static void add_settings(struct record *record, const struct flags *flags)
{
    add_text(record, "version", kvf_version());
    add_text(record, "benchmark_group", flags->benchmark_group);
    add_text(record, "backend", flags->backend);
    add_text(record, "device_list", flags->device_list);
    add_text(record, "op_type", flags->op_type);
    add_text(record, "initiator_seg_type", flags->initiator_seg_type);
    add_text(record, "target_seg_type", flags->target_seg_type);
    add_text(record, "scheme", flags->scheme);
    add_text(record, "mode", flags->mode);
    add_count(record, "num_initiator_dev", flags->num_initiator_dev);
    add_count(record, "num_target_dev", flags->num_target_dev);
    add_count(record, "num_threads", flags->num_threads);
    add_count(record, "pipeline_depth", flags->pipeline_depth);
    add_count(record, "scattered", flags->scattered)->kind = FIELD_BOOLEAN;
    add_count(record, "check_consistency", flags->check_consistency)->kind = FIELD_BOOLEAN;
    add_text(record, "model_config", flags->model_config);
}

static double gb_per_s(const struct measurement *measurement)
{
    return (measurement->bytes / 1e9) / (measurement->wall_us / 1e6);
}

static void add_times(struct record *record, const struct measurement *first)
{
    show(add_real(record, "avg_prep_us", first->prepare.average_us, 1), "Avg Prep (us)", WIDTH);
    show(add_real(record, "p99_prep_us", first->prepare.p99_us, 1), "P99 Prep (us)", WIDTH);
    show(add_real(record, "avg_post_us", first->post.average_us, 1), "Avg Post (us)", WIDTH);
    show(add_real(record, "p99_post_us", first->post.p99_us, 1), "P99 Post (us)", WIDTH);
    show(add_real(record, "avg_tx_us", first->transfer.average_us, 1), "Avg Tx (us)", WIDTH);
    show(add_real(record, "p99_tx_us", first->transfer.p99_us, 1), "P99 Tx (us)", WIDTH);
}

struct record record_create(const struct flags *flags, const struct row *row,
                            const struct measurement *all, size_t ranks, struct limit limit)
{
    /* nixlbench counts a process's several flows only when they are pairs. */
    double flows = (double)flows_per_process(flags, INITIATOR);
    double counted = flags->is_pairwise ? flows : 1;

    double total_gb_per_s = 0;
    double bytes = 0;
    double cpu_ns = 0;
    for (size_t rank = 0; rank < ranks; rank++) {
        total_gb_per_s += role_of(flags, rank) == INITIATOR ? gb_per_s(&all[rank]) : 0;
        bytes += all[rank].bytes;
        cpu_ns += (double)all[rank].cpu_ns;
    }
    double blocks_per_thread = (double)row->timed_posts * (double)row->batch_size * counted;
    bool has_aggregate =
        flags->is_pairwise && flags->has_process_per_device && rank_count(flags) > 2;
    double aggregate = has_aggregate ? total_gb_per_s : NAN;
    double limit_gb_per_s = limit.kind ? limit.gb_per_s : NAN;
    bool is_wide = flags->output == FORMAT_WIDE;

    struct record record = {.count = 0};
    add_settings(&record, flags);
    add_count(&record, "iterations", row->timed_posts * flags->num_threads);
    show(add_count(&record, "block_size", row->block_size), "Block Size (B)", 20);
    show(add_count(&record, "batch_size", row->batch_size), "Batch Size", WIDTH);
    show(add_real(&record, "gb_per_s", gb_per_s(all) / flows * counted, 6), "B/W (GB/Sec)", WIDTH);
    show(add_real(&record, "aggregate_gb_per_s", aggregate, 6),
         has_aggregate ? "Aggregate B/W (GB/Sec)" : NULL, 25);
    show(add_real(&record, "network_util_percent",
                  aggregate / ((double)ranks / 2 * ASSUMED_GB_PER_S) * 100, 6),
         has_aggregate ? "Network Util (%)" : NULL, 20);
    show(add_real(&record, "avg_latency_us", all->wall_us / blocks_per_thread, 1), "Avg Lat. (us)",
         WIDTH);
    add_times(&record, all);
    show(add_real(&record, "total_gb_per_s", total_gb_per_s, 6),
         is_wide && !flags->is_pairwise ? "Total (GB/Sec)" : NULL, 16);
    show(add_real(&record, "cpu_s_per_gb", cpu_ns / bytes, 3), is_wide ? "CPU (s/GB)" : NULL, 12);
    show(add_real(&record, "limit_gb_per_s", limit_gb_per_s, 2), is_wide ? "Limit (GB/Sec)" : NULL,
         16);
    show(add_real(&record, "percent_of_limit", gb_per_s(all) / limit_gb_per_s * 100, 1),
         is_wide ? "Of Limit (%)" : NULL, 14);
    add_text(&record, "limit_kind", limit.kind);
    show(add_text(&record, "route", kvf_route_name(all->route)), "Route", 0);
    return record;
}
