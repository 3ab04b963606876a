#include "bench/flag_table.h"

#include <stdio.h>
#include <string.h>

#define MAX_BYTES ((uint64_t)INT64_MAX)
#define MAX_COUNT ((uint64_t)INT32_MAX)
#define MAX_THREADS 1024
#define MAX_DEPTH 65536
#define MAX_FILES 65536
#define MAX_TOKENS (1 << 24)
#define DAY_S 86400

#define FIELD(use, kind, name, value, help, min, max)                                              \
    {#name, use, kind, value, help, offsetof(struct flags, name), min, max, NULL}
#define TEXT_FLAG(use, name, value, help) FIELD(use, TEXT, name, value, help, 0, 0)
#define SWITCH_FLAG(use, name, value, help) FIELD(use, SWITCH, name, value, help, 0, 0)
#define NUMBER_FLAG(use, name, value, min, max, help)                                              \
    FIELD(use, NUMBER, name, value, help, min, max)
#define OPTION_FLAG(kind, name, value, backend, option)                                            \
    {#name, OPTION, kind, value, option, 0, 0, 0, backend}
#define REFUSED_FLAG(kind, name, value, backend, reason)                                           \
    {#name, REFUSED, kind, value, reason, 0, 0, 0, backend}
#define UNUSED_FLAG(kind, name, value, reason) {#name, UNUSED, kind, value, reason, 0, 0, 0, NULL}
#define FOR_MISSING(backend, kind, name, value)                                                    \
    UNUSED_FLAG(kind, name, value, "kvferry has no " backend " backend")

const struct flag known_flags[] = {
    TEXT_FLAG(LOCAL, config_file, "", "A TOML file of flags; the command line wins"),
    TEXT_FLAG(SHARED, backend, "UCX", "A backend that kvferry info lists"),
    TEXT_FLAG(LOCAL, device_list, "all",
              "Network devices: one for each pair, or else all for each"),
    TEXT_FLAG(SHARED, op_type, "WRITE", "READ or WRITE"),
    TEXT_FLAG(SHARED, initiator_seg_type, "DRAM", "The initiator's memory: DRAM or VRAM"),
    TEXT_FLAG(SHARED, target_seg_type, "DRAM", "The target's memory: DRAM or VRAM"),
    NUMBER_FLAG(SHARED, start_block_size, "4096", 1, MAX_BYTES, "First block size, in bytes"),
    NUMBER_FLAG(SHARED, max_block_size, "67108864", 1, MAX_BYTES, "Block sizes double up to this"),
    NUMBER_FLAG(SHARED, start_batch_size, "1", 1, MAX_COUNT, "First number of blocks in a request"),
    NUMBER_FLAG(SHARED, max_batch_size, "1", 1, MAX_COUNT, "Batch sizes double up to this"),
    NUMBER_FLAG(LOCAL, total_buffer_size, "8589934592", 1, MAX_BYTES, "Most bytes for a process"),
    NUMBER_FLAG(SHARED, num_iter, "1000", 1, MAX_COUNT, "Timed requests for each row"),
    NUMBER_FLAG(SHARED, warmup_iter, "100", 0, MAX_COUNT, "Untimed requests before them"),
    NUMBER_FLAG(SHARED, large_blk_iter_ftr, "16", 1, MAX_COUNT, "Divides both over 1 MiB a block"),
    NUMBER_FLAG(SHARED, num_threads, "1", 1, MAX_THREADS, "Threads that share the requests"),
    NUMBER_FLAG(SHARED, pipeline_depth, "1", 1, MAX_DEPTH, "Requests in flight for each thread"),
    SWITCH_FLAG(SHARED, check_consistency, "false", "Check every byte after each row"),
    SWITCH_FLAG(LOCAL, recreate_xfer, "false", "Make a new request for each post"),
    SWITCH_FLAG(LOCAL, reregister_mem, "false", "Also register its local blocks anew"),
    SWITCH_FLAG(LOCAL, prepared_xfer, "false", "Pick requests from prepared lists"),
    SWITCH_FLAG(LOCAL, enable_pt, "true", "Let the agent run progress threads"),
    NUMBER_FLAG(LOCAL, progress_threads, "0", 0, MAX_COUNT, "Workers set aside for large requests"),
    SWITCH_FLAG(LOCAL, blocking, "false", "Sleep instead of polling"),
    SWITCH_FLAG(LOCAL, use_hugepages, "false", "Take DRAM from the reserved 2 MiB pages"),
    SWITCH_FLAG(LOCAL, enable_vmm, "false", "Refused with VRAM, which comes from cuMemAlloc"),
    TEXT_FLAG(LOCAL, format, "auto", "table, wide (with the limit), csv or json"),

    SWITCH_FLAG(SHARED, scattered, "false", "Fresh shuffled blocks for each request"),
    NUMBER_FLAG(SHARED, pool_size, "536870912", 1, MAX_BYTES, "The bytes that they come from"),
    TEXT_FLAG(LOCAL, model_config, "", "Take the sizes from a Hugging Face config.json"),
    NUMBER_FLAG(LOCAL, prompt_tokens, "1024", 1, MAX_TOKENS, "Tokens in one request of that model"),
    NUMBER_FLAG(LOCAL, tokens_per_block, "16", 1, MAX_TOKENS, "Tokens in one block"),
    NUMBER_FLAG(LOCAL, tensor_parallel_size, "1", 1, MAX_TOKENS, "GPUs that share its heads"),
    TEXT_FLAG(LOCAL, kv_cache_dtype, "auto", "Such as bfloat16 or fp8"),

    TEXT_FLAG(SHARED, scheme, "pairwise", "pairwise, onetomany, manytoone or tp"),
    TEXT_FLAG(SHARED, mode, "SG", "SG: a process for each device. MG: for each side"),
    NUMBER_FLAG(SHARED, num_initiator_dev, "1", 1, MAX_DEVICES, "Devices that post"),
    NUMBER_FLAG(SHARED, num_target_dev, "1", 1, MAX_DEVICES, "Devices that are read or written"),
    TEXT_FLAG(LOCAL, runtime_type, "", "ETCD or ASIO: meet processes that you start"),
    TEXT_FLAG(LOCAL, etcd_endpoints, "", "Meet through this etcd"),
    TEXT_FLAG(LOCAL, benchmark_group, "default", "Keeps runs apart in one etcd"),
    TEXT_FLAG(LOCAL, asio_address, "127.0.0.1", "The initiator's address, for ASIO"),
    NUMBER_FLAG(LOCAL, asio_port, "12345", 1, UINT16_MAX, "Its port"),
    NUMBER_FLAG(LOCAL, peer_timeout, "120", 1, DAY_S, "Seconds to wait for a late or silent peer"),

    TEXT_FLAG(LOCAL, filepath, "", "The folder for a storage backend's files"),
    TEXT_FLAG(LOCAL, filenames, "", "Files to overwrite instead, between commas"),
    NUMBER_FLAG(LOCAL, num_files, "1", 1, MAX_FILES, "Files that share the blocks"),
    SWITCH_FLAG(LOCAL, storage_enable_direct, "false", "Open them with O_DIRECT"),
    TEXT_FLAG(LOCAL, posix_api_type, "AIO", "URING, POSIXAIO (threads), or AIO (POSIX chooses)"),
    TEXT_FLAG(LOCAL, randomize_location_mode, "none", "In storage: blockaligned or bytealigned"),
    NUMBER_FLAG(SHARED, randomize_location_mode_seed, "0", 0, UINT64_MAX, "Also seeds --scattered"),

    OPTION_FLAG(TEXT, gds_batch_limit, "128", "GDS", "batch_limit"),
    OPTION_FLAG(TEXT, gds_batch_pool_size, "32", "GDS", "batch_pool_size"),
    OPTION_FLAG(TEXT, gds_mt_num_threads, "1", "GDS_MT or POSIX", "thread_count"),
    OPTION_FLAG(TEXT, obj_access_key, "", "OBJ", "access_key"),
    OPTION_FLAG(TEXT, obj_bucket_name, "", "OBJ", "bucket"),
    OPTION_FLAG(TEXT, obj_ca_bundle, "", "OBJ", "ca_bundle"),
    OPTION_FLAG(TEXT, obj_crt_min_limit, "0", "OBJ", "crtMinLimit"),
    OPTION_FLAG(TEXT, obj_endpoint_override, "", "OBJ", "endpoint_override"),
    OPTION_FLAG(TEXT, obj_region, "eu-central-1", "OBJ", "region"),
    OPTION_FLAG(TEXT, obj_req_checksum, "supported", "OBJ", "req_checksum"),
    OPTION_FLAG(TEXT, obj_scheme, "http", "OBJ", "scheme"),
    OPTION_FLAG(TEXT, obj_secret_key, "", "OBJ", "secret_key"),
    OPTION_FLAG(TEXT, obj_session_token, "", "OBJ", "session_token"),
    OPTION_FLAG(SWITCH, obj_use_virtual_addressing, "false", "OBJ", "use_virtual_addressing"),
    OPTION_FLAG(TEXT, posix_kernel_queue_size, "256", "POSIX", "kernel_queue_size"),

    REFUSED_FLAG(TEXT, worker_type, "nixl", NULL, "only kvferry's own transfers are measured"),
    REFUSED_FLAG(SWITCH, use_device_api, "false", NULL,
                 "GPU kernels cannot post kvferry's requests"),
    REFUSED_FLAG(SWITCH, obj_accelerated_enable, "false", "OBJ", "OBJ has no accelerated engine"),
    UNUSED_FLAG(TEXT, obj_accelerated_type, "", "OBJ has no accelerated engine"),
    UNUSED_FLAG(TEXT, posix_ios_pool_size, "65536", "POSIX has no such pool"),
    FOR_MISSING("AZURE_BLOB", TEXT, azure_blob_account_url, ""),
    FOR_MISSING("AZURE_BLOB", TEXT, azure_blob_connection_string, ""),
    FOR_MISSING("AZURE_BLOB", TEXT, azure_blob_container_name, ""),
    FOR_MISSING("GPUNETIO", TEXT, gpunetio_device_list, "0"),
    FOR_MISSING("GPUNETIO", TEXT, gpunetio_oob_list, ""),
    FOR_MISSING("GUSLI", TEXT, gusli_client_name, "NIXLBench"),
    FOR_MISSING("GUSLI", TEXT, gusli_config_file, ""),
    FOR_MISSING("GUSLI", TEXT, gusli_device_byte_offsets, ""),
    FOR_MISSING("GUSLI", TEXT, gusli_device_security, ""),
    FOR_MISSING("GUSLI", TEXT, gusli_max_simultaneous_requests, "32"),
    FOR_MISSING("GUSLI", SWITCH, gusli_try_use_uring, "false"),
    FOR_MISSING("HF3FS", TEXT, hf3fs_iopool_size, "64"),
    FOR_MISSING("INFINIA", TEXT, infinia_config_file, ""),
    {0},
};

_Static_assert(sizeof known_flags / sizeof *known_flags <= MAX_FLAGS, "raise MAX_FLAGS");

int choice_place(const char *value, const char *choices,
                 int (*compare)(const char *, const char *, size_t))
{
    int place = 0;
    for (const char *at = choices; *at; place++) {
        size_t length = strcspn(at, ", ");
        if (length == strlen(value) && compare(at, value, length) == 0)
            return place;
        at += length;
        at += strncmp(at, " or ", 4) == 0 ? 4 : strspn(at, ", ");
    }
    return -1;
}

void flags_print_help(void)
{
    puts("Usage: kvferry bench [--FLAG=VALUE | --FLAG VALUE]...\n"
         "\n"
         "Sweeps block and batch sizes, and prints nixlbench's columns. It starts its own\n"
         "processes, unless --etcd_endpoints or --runtime_type says how to meet those on other\n"
         "hosts. A flag of nixlbench's that has no use gets a warning, unless the figures would\n"
         "mean something else without it.\n");
    printf("  --%-29s%s\n", "param NAME=VALUE", "Set an option of the backend; may be repeated");
    for (const struct flag *flag = known_flags; flag->name; flag++) {
        if (flag->use == UNUSED || flag->use == REFUSED)
            continue;
        if (flag->use == OPTION)
            printf("  --%-29sSet the option %s of %s\n", flag->name, flag->help, flag->backend);
        else if (*flag->default_value)
            printf("  --%-29s%s (default %s)\n", flag->name, flag->help, flag->default_value);
        else
            printf("  --%-29s%s\n", flag->name, flag->help);
    }
}
