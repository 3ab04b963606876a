/* The command line of `kvferry bench`. Names and defaults are nixlbench's, where it has them. */
#ifndef CLI_BENCH_FLAGS_H
#define CLI_BENCH_FLAGS_H

#include <kvferry/kvferry.h>
#include <stdbool.h>

#define MAX_DEVICES 64
#define MAX_FLAGS 128

enum role {
    INITIATOR,
    TARGET,
    ROLE_COUNT
};

enum runtime {
    OWN_PROCESSES,
    RUNTIME_ETCD,
    RUNTIME_ASIO,
};

enum format {
    FORMAT_TABLE,
    FORMAT_WIDE,
    FORMAT_CSV,
    FORMAT_JSON,
};

enum randomness {
    IN_ORDER,
    RANDOM_BLOCKS,
    RANDOM_BYTES,
};

struct flags {
    const char *config_file;
    const char *backend;
    const char *device_list;
    const char *op_type;
    const char *initiator_seg_type;
    const char *target_seg_type;
    const char *scheme;
    const char *mode;
    const char *runtime_type;
    const char *etcd_endpoints;
    const char *benchmark_group;
    const char *asio_address;
    const char *filepath;
    const char *filenames;
    const char *posix_api_type;
    const char *randomize_location_mode;
    const char *model_config;
    const char *kv_cache_dtype;
    const char *format;
    uint64_t num_initiator_dev;
    uint64_t num_target_dev;
    uint64_t asio_port;
    uint64_t peer_timeout;
    uint64_t num_files;
    uint64_t randomize_location_mode_seed;
    uint64_t start_block_size;
    uint64_t max_block_size;
    uint64_t start_batch_size;
    uint64_t max_batch_size;
    uint64_t total_buffer_size;
    uint64_t pool_size;
    uint64_t num_iter;
    uint64_t warmup_iter;
    uint64_t large_blk_iter_ftr;
    uint64_t num_threads;
    uint64_t pipeline_depth;
    uint64_t progress_threads;
    uint64_t prompt_tokens;
    uint64_t tokens_per_block;
    uint64_t tensor_parallel_size;
    bool check_consistency;
    bool recreate_xfer;
    bool reregister_mem;
    bool prepared_xfer;
    bool enable_pt;
    bool enable_vmm;
    bool use_hugepages;
    bool storage_enable_direct;
    bool scattered;
    bool blocking;
    bool help;

    /* What flags_settle() makes of those. */
    kvf_op op;
    kvf_mem_type types[ROLE_COUNT];
    enum runtime runtime;
    enum format output;
    enum randomness randomness;
    bool is_pairwise;
    bool has_process_per_device;
    bool has_device_per_pair; /* in device_list */
    char model_summary[160];

    struct kvf_param *params; /* for the backend; there is room for one more */
    size_t param_count;
    bool has_own_params;    /* from --param, which is not nixlbench's */
    char *given[MAX_FLAGS]; /* each known flag's value as it was written, or NULL */
};

/* Refuses what it does not understand. The result points into argv, which it alters. */
void flags_parse(struct flags *flags, int argc, char **argv);
void flags_free(struct flags *flags);

/* Decodes the flags, works out what they imply, and refuses those that do not go together. */
void flags_settle(struct flags *flags);

bool flags_given(const struct flags *flags, const char *name);
/* Puts flags that this run has no use for back to their defaults, and warns of each that changes.
 * The names end with NULL. */
void flags_ignore(struct flags *flags, const char *const *names, const char *why);
void flags_add_param(struct flags *flags, const char *name, const char *value);

/* A line for each flag on which a run's processes must agree. The caller frees it. */
char *flags_describe_shared(const struct flags *flags);

static inline bool flags_name_storage(const struct flags *flags)
{
    return flags->types[TARGET] == KVF_MEM_FILE || flags->types[TARGET] == KVF_MEM_OBJECT;
}

static inline bool flags_name_vram(const struct flags *flags)
{
    return flags->types[INITIATOR] == KVF_MEM_VRAM || flags->types[TARGET] == KVF_MEM_VRAM;
}

#endif
