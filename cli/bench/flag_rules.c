/* What the flags mean, and which go together. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "bench/flag_table.h"
#include "bench/json/module.h"
#include "fail.h"

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

static bool equal(const char *left, const char *right)
{
    return strcmp(left, right) == 0;
}

static int choose(const char *flag, const char *value, const char *choices)
{
    int place = choice_place(value, choices, strncmp);
    if (place < 0)
        refuse("--%s must be %s, not '%s'", flag, choices, value);
    return place;
}

static kvf_mem_type decode_seg_type(const char *flag, const char *seg_type)
{
    return choose(flag, seg_type, "DRAM or VRAM") == 0 ? KVF_MEM_DRAM : KVF_MEM_VRAM;
}

static bool backend_is(const struct flags *flags, const char *name)
{
    return strcasecmp(flags->backend, name) == 0;
}

static uint64_t count_items(const char *list)
{
    uint64_t count = 1;
    for (; *list; list++)
        count += *list == ',';
    return count;
}

static void settle_engine(struct flags *flags)
{
    if (!backend_is(flags, "POSIX")) {
        flags_ignore(flags, NAMES("posix_api_type"), "it is for --backend POSIX");
        return;
    }
    /* The C library's POSIX AIO is a pool of threads. */
    const char *engines[] = {"uring", "threads", NULL};
    const char *engine =
        engines[choose("posix_api_type", flags->posix_api_type, "URING, POSIXAIO or AIO")];
    if (engine)
        flags_add_param(flags, "engine", engine);
    else if (flags_given(flags, "posix_api_type"))
        warn_user("--posix_api_type AIO has no effect: POSIX chooses its system calls by itself");
}

/* With a storage backend, the target is a file or an object. Asking the library would load the
 * network backends, which must wait until after the fork. */
static void settle_target(struct flags *flags)
{
    bool has_files =
        backend_is(flags, "POSIX") || backend_is(flags, "GDS") || backend_is(flags, "GDS_MT");
    if (!has_files)
        flags_ignore(flags, NAMES("filepath", "filenames", "num_files", "storage_enable_direct"),
                     "the backend has no files");
    if (!*flags->filepath)
        flags->filepath = ".";
    if (*flags->filenames && count_items(flags->filenames) != flags->num_files)
        refuse("--filenames names %" PRIu64 " file(s), and --num_files is %" PRIu64,
               count_items(flags->filenames), flags->num_files);
    if (!has_files && !backend_is(flags, "OBJ")) {
        flags->types[TARGET] = decode_seg_type("target_seg_type", flags->target_seg_type);
        return;
    }
    const char *storage = has_files ? "FILE" : "OBJ";
    choose("target_seg_type", flags->target_seg_type,
           has_files ? "FILE, DRAM or VRAM" : "OBJ, DRAM or VRAM");
    if (!equal(flags->target_seg_type, storage))
        flags_ignore(flags, NAMES("target_seg_type"),
                     "the target is storage, and --initiator_seg_type chooses the memory");
    flags->target_seg_type = storage;
    flags->types[TARGET] = has_files ? KVF_MEM_FILE : KVF_MEM_OBJECT;
    flags_ignore(flags,
                 NAMES("device_list", "progress_threads", "runtime_type", "etcd_endpoints",
                       "asio_address", "asio_port"),
                 "a run on storage is one process, with no peer");
}

static void settle_scheme(struct flags *flags)
{
    int scheme = choose("scheme", flags->scheme, "pairwise, onetomany, manytoone or tp");
    flags->is_pairwise = scheme == 0;
    flags->has_process_per_device = choose("mode", flags->mode, "SG or MG") == 0;
    if (flags_name_storage(flags)) {
        if (!flags->is_pairwise)
            refuse("--scheme %s needs target processes, and storage has none", flags->scheme);
        flags->has_process_per_device = false;
        if (flags->num_target_dev == 1)
            flags->num_target_dev = flags->num_initiator_dev;
    }

    uint64_t initiators = flags->num_initiator_dev;
    uint64_t targets = flags->num_target_dev;
    const struct {
        bool holds;
        const char *need;
    } rules[] = {
        {initiators == targets, "as many of each"},
        {initiators == 1, "one initiator"},
        {targets == 1, "one target"},
        {initiators % targets == 0 || targets % initiators == 0, "one count to divide the other"},
    };
    if (!rules[scheme].holds)
        refuse("--scheme %s needs %s, but --num_initiator_dev is %" PRIu64
               " and --num_target_dev is %" PRIu64,
               flags->scheme, rules[scheme].need, initiators, targets);

    uint64_t devices = count_items(flags->device_list);
    flags->has_device_per_pair = devices == initiators && devices == targets;
    if (devices > 1 && !flags->has_device_per_pair)
        warn_user("--device_list does not name one device for each pair, so each process uses all "
                  "%" PRIu64,
                  devices);
}

static void settle_runtime(struct flags *flags)
{
    bool names_etcd = *flags->etcd_endpoints || !equal(flags->benchmark_group, "default");
    if (*flags->runtime_type && choose("runtime_type", flags->runtime_type, "ETCD or ASIO") == 1)
        flags->runtime = RUNTIME_ASIO;
    else if (*flags->runtime_type || names_etcd)
        flags->runtime = RUNTIME_ETCD;

    if (flags->runtime == RUNTIME_ETCD) {
        flags_ignore(flags, NAMES("asio_address", "asio_port"), "the processes meet through etcd");
    } else if (flags->runtime == RUNTIME_ASIO) {
        flags_ignore(flags, NAMES("etcd_endpoints"), "the processes meet by ASIO");
        if (flags->has_process_per_device && flags->num_initiator_dev + flags->num_target_dev > 2)
            refuse("--runtime_type ASIO joins two processes; use ETCD, or --mode MG");
    } else if (!equal(flags->asio_address, "127.0.0.1") || flags->asio_port != 12345) {
        /* To go on would measure this host, where two were meant. */
        refuse("--asio_address and --asio_port need --runtime_type ASIO");
    }
    if (!*flags->etcd_endpoints)
        flags->etcd_endpoints = "http://localhost:2379";
}

static void refuse_given(const struct flags *flags, const char *const *names, const char *why)
{
    for (; *names; names++) {
        if (flags_given(flags, *names))
            refuse("--%s %s", *names, why);
    }
}

static void settle_model(struct flags *flags)
{
    if (!*flags->model_config) {
        refuse_given(
            flags,
            NAMES("prompt_tokens", "tokens_per_block", "tensor_parallel_size", "kv_cache_dtype"),
            "needs --model_config");
        return;
    }
    refuse_given(flags,
                 NAMES("start_block_size", "max_block_size", "start_batch_size", "max_batch_size"),
                 "does not go with --model_config, which sets the sizes");
    struct model model;
    if (!json_module_load("--model_config")->read_model(flags, &model))
        refuse("--model_config %s: %s", flags->model_config, model.text);
    flags->start_block_size = flags->max_block_size = model.block_size;
    flags->start_batch_size = flags->max_batch_size = model.batch_size;
    snprintf(flags->model_summary, sizeof flags->model_summary, "%.150s", model.text);
    if (!flags_given(flags, "scattered"))
        flags->scattered = !flags_name_storage(flags);
}

static void settle_placement(struct flags *flags)
{
    flags->randomness =
        (enum randomness)choose("randomize_location_mode", flags->randomize_location_mode,
                                "none, blockaligned or bytealigned");
    if (!flags_name_storage(flags)) {
        flags_ignore(flags, NAMES("randomize_location_mode"),
                     "it is for storage, as in nixlbench; in memory use --scattered");
        flags->randomness = IN_ORDER;
    }
    if (flags->scattered && flags_name_storage(flags))
        refuse("--scattered is for memory; in storage use --randomize_location_mode");
    if (!flags->scattered)
        refuse_given(flags, NAMES("pool_size"), "needs --scattered");
    if (flags->randomness == RANDOM_BYTES &&
        (flags->types[TARGET] != KVF_MEM_FILE || flags->storage_enable_direct ||
         flags->check_consistency))
        refuse("--randomize_location_mode bytealigned overlaps blocks at any offset, so it needs "
               "files, without --storage_enable_direct and --check_consistency");
}

static void settle_requests(struct flags *flags)
{
    flags->op = choose("op_type", flags->op_type, "READ or WRITE") == 0 ? KVF_READ : KVF_WRITE;
    if (flags->prepared_xfer && flags->reregister_mem)
        refuse("--reregister_mem does not go with --prepared_xfer, whose lists need the memory "
               "registered throughout");
    flags->recreate_xfer |= flags->reregister_mem || flags->scattered;

    if (flags->progress_threads > 0) {
        if (!flags->enable_pt)
            refuse("--progress_threads needs --enable_pt");
        static char decimal[24];
        snprintf(decimal, sizeof decimal, "%" PRIu64, flags->progress_threads);
        flags_add_param(flags, "num_threads", decimal);
    }
}

static void settle_output(struct flags *flags)
{
    /* Programs read the plain table, so a pipe gets no more columns unless they are asked for. */
    if (equal(flags->format, "auto"))
        flags->format = isatty(STDOUT_FILENO) || flags->scattered ? "wide" : "table";
    flags->output = (enum format)choose("format", flags->format, "table, wide, csv or json");
    if (flags->output == FORMAT_JSON)
        json_module_load("--format json");
}

void flags_settle(struct flags *flags)
{
    flags->types[INITIATOR] = decode_seg_type("initiator_seg_type", flags->initiator_seg_type);
    settle_target(flags);
    if (!flags_name_vram(flags))
        flags_ignore(flags, NAMES("enable_vmm"), "neither side has VRAM");
    if (flags->enable_vmm)
        refuse("--enable_vmm cannot be honoured: the command takes VRAM only from cuMemAlloc");
    settle_engine(flags);
    settle_scheme(flags);
    settle_runtime(flags);
    settle_model(flags);
    settle_placement(flags);
    settle_requests(flags);
    settle_output(flags);
}
