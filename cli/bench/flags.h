/* The command line of `kvferry bench`. Names and defaults are nixlbench's. */
#ifndef CLI_BENCH_FLAGS_H
#define CLI_BENCH_FLAGS_H

#include <kvferry/kvferry.h>
#include <stdbool.h>

struct flags {
    const char *backend;
    const char *device_list;
    const char *op_type;
    const char *initiator_seg_type;
    const char *target_seg_type;
    const char *filepath;
    uint64_t num_files;
    uint64_t start_block_size;
    uint64_t max_block_size;
    uint64_t start_batch_size;
    uint64_t max_batch_size;
    uint64_t total_buffer_size;
    uint64_t num_iter;
    uint64_t warmup_iter;
    uint64_t large_blk_iter_ftr;
    uint64_t num_threads;
    bool check_consistency;
    bool recreate_xfer;
    bool prepared_xfer;
    bool storage_enable_direct;
    bool help;

    kvf_op op;                   /* op_type, decoded */
    kvf_mem_type initiator_type; /* likewise */
    kvf_mem_type target_type;
    struct kvf_param *params; /* from --param and --device_list; the caller frees it */
    size_t param_count;
};

/* Refuses what it does not understand. The result points into argv, which it alters. */
struct flags flags_parse(int argc, char **argv);

static inline bool flags_name_storage(const struct flags *flags)
{
    return flags->target_type == KVF_MEM_FILE || flags->target_type == KVF_MEM_OBJECT;
}

void flags_print_help(void);

#endif
