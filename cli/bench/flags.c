#include "bench/flags.h"

#include <errno.h>
#include <inttypes.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "fail.h"

enum flag_kind {
    TEXT,
    NUMBER,
    SWITCH,
};

struct flag {
    const char *name;
    size_t offset; /* in struct flags */
    enum flag_kind kind;
    const char *default_value;
    const char *help;
    uint64_t min;
    uint64_t max;
};

#define FIELD(name) #name, offsetof(struct flags, name)
#define MAX_BYTES ((uint64_t)INT64_MAX)
#define MAX_COUNT ((uint64_t)INT32_MAX)
#define MAX_THREADS 1024
#define MAX_FILES 65536

static const struct flag known_flags[] = {
    {FIELD(backend), TEXT, "UCX", "A backend that kvferry info lists", 0, 0},
    {FIELD(device_list), TEXT, "all", "The network device to use", 0, 0},
    {FIELD(op_type), TEXT, "WRITE", "READ or WRITE", 0, 0},
    {FIELD(initiator_seg_type), TEXT, "DRAM", "The initiator's memory: DRAM or VRAM", 0, 0},
    {FIELD(target_seg_type), TEXT, "DRAM", "The target's memory: DRAM or VRAM", 0, 0},
    {FIELD(start_block_size), NUMBER, "4096", "First block size, in bytes", 1, MAX_BYTES},
    {FIELD(max_block_size), NUMBER, "67108864", "Block sizes double up to this", 1, MAX_BYTES},
    {FIELD(start_batch_size), NUMBER, "1", "First number of blocks in a request", 1, MAX_COUNT},
    {FIELD(max_batch_size), NUMBER, "1", "Batch sizes double up to this", 1, MAX_COUNT},
    {FIELD(total_buffer_size), NUMBER, "8589934592", "Most bytes for each side", 1, MAX_BYTES},
    {FIELD(num_iter), NUMBER, "1000", "Timed requests for each row", 1, MAX_COUNT},
    {FIELD(warmup_iter), NUMBER, "100", "Untimed requests before them", 0, MAX_COUNT},
    {FIELD(large_blk_iter_ftr), NUMBER, "16", "Divides both for blocks over 1 MiB", 1, MAX_COUNT},
    {FIELD(num_threads), NUMBER, "1", "Threads that share the requests", 1, MAX_THREADS},
    {FIELD(check_consistency), SWITCH, "false", "Check every byte after each row", 0, 0},
    {FIELD(recreate_xfer), SWITCH, "false", "Make a new request for each post", 0, 0},
    {FIELD(prepared_xfer), SWITCH, "false", "Pick requests from prepared lists", 0, 0},
    {FIELD(filepath), TEXT, ".", "The folder for a storage backend's files", 0, 0},
    {FIELD(num_files), NUMBER, "1", "Files that share the blocks", 1, MAX_FILES},
    {FIELD(storage_enable_direct), SWITCH, "false", "Open them with O_DIRECT", 0, 0},
    {0},
};

/* nixlbench's flags that only set an option of the backend. */
static const struct kvf_param option_flags[] = {
    {"gds_batch_limit", "batch_limit"},
    {"gds_batch_pool_size", "batch_pool_size"},
    {"gds_mt_num_threads", "thread_count"},
    {"obj_access_key", "access_key"},
    {"obj_bucket_name", "bucket"},
    {"obj_ca_bundle", "ca_bundle"},
    {"obj_endpoint_override", "endpoint_override"},
    {"obj_region", "region"},
    {"obj_req_checksum", "req_checksum"},
    {"obj_scheme", "scheme"},
    {"obj_secret_key", "secret_key"},
    {"obj_session_token", "session_token"},
    {"obj_use_virtual_addressing", "use_virtual_addressing"},
    {NULL, NULL},
};

static bool equal(const char *left, const char *right)
{
    return strcmp(left, right) == 0;
}

static bool means_on(const char *text)
{
    return equal(text, "true") || equal(text, "1");
}

static bool is_switch_value(const char *text)
{
    return means_on(text) || equal(text, "false") || equal(text, "0");
}

static uint64_t parse_number(const struct flag *flag, const char *text)
{
    /* By itself strtoull() would take spaces, a minus sign, and nothing at all. */
    bool digits_only = *text && strspn(text, "0123456789") == strlen(text);
    errno = 0;
    uint64_t number = strtoull(text, NULL, 10);
    if (!digits_only || errno != 0 || number < flag->min || number > flag->max)
        refuse("--%s must be a whole number from %" PRIu64 " to %" PRIu64 ", not '%s'", flag->name,
               flag->min, flag->max, text);
    return number;
}

static void set_flag(struct flags *flags, const struct flag *flag, const char *value)
{
    void *field = (char *)flags + flag->offset;
    switch (flag->kind) {
    case TEXT:
        if (!*value)
            refuse("--%s needs a value", flag->name);
        *(const char **)field = value;
        break;
    case NUMBER:
        *(uint64_t *)field = parse_number(flag, value);
        break;
    case SWITCH:
        if (!is_switch_value(value))
            refuse("--%s must be true, false, 1 or 0, not '%s'", flag->name, value);
        *(bool *)field = means_on(value);
        break;
    }
}

static const struct flag *find_flag(const char *name)
{
    for (const struct flag *flag = known_flags; flag->name; flag++) {
        if (equal(flag->name, name))
            return flag;
    }
    refuse("--%s is not supported; see kvferry bench --help", name);
}

/* Cuts "name=value" after the name and returns the value, or NULL when there is none. */
static char *split_off_value(char *text)
{
    char *sign = strchr(text, '=');
    if (!sign)
        return NULL;
    *sign = '\0';
    return sign + 1;
}

static void add_param(struct flags *flags, const char *name, const char *value)
{
    for (size_t i = 0; i < flags->param_count; i++) {
        if (equal(flags->params[i].name, name))
            refuse("the backend option %s is given twice", name);
    }
    flags->params[flags->param_count++] = (struct kvf_param){name, value};
}

static void parse_param(struct flags *flags, char *text)
{
    const char *value = *text == '=' ? NULL : split_off_value(text);
    if (!value)
        refuse("--param must be NAME=VALUE, not '%s'", text);
    add_param(flags, text, value);
}

static const char *option_set_by(const char *flag)
{
    const struct kvf_param *entry = option_flags;
    while (entry->name && !equal(entry->name, flag))
        entry++;
    return entry->value;
}

/* Returns how many arguments the flag took. `next` is NULL at the end of the line. */
static int parse_flag(struct flags *flags, char *argument, char *next)
{
    if (strncmp(argument, "--", 2) != 0)
        refuse("unexpected argument '%s'; see kvferry bench --help", argument);
    if (equal(argument, "--help")) {
        flags->help = true;
        return 1;
    }

    char *name = argument + 2;
    char *attached = split_off_value(name);
    const char *option = option_set_by(name);
    const struct flag *flag = option || equal(name, "param") ? NULL : find_flag(name);
    if (flag && flag->kind == SWITCH && !attached && !(next && is_switch_value(next))) {
        set_flag(flags, flag, "true");
        return 1;
    }
    if (!attached && (!next || strncmp(next, "--", 2) == 0))
        refuse("--%s needs a value", name);

    char *value = attached ? attached : next;
    if (flag)
        set_flag(flags, flag, value);
    else if (option)
        add_param(flags, option, value);
    else
        parse_param(flags, value);
    return attached ? 1 : 2;
}

static kvf_mem_type decode_seg_type(const char *name, const char *seg_type)
{
    if (!equal(seg_type, "DRAM") && !equal(seg_type, "VRAM"))
        refuse("--%s must be DRAM or VRAM, not '%s'", name, seg_type);
    return equal(seg_type, "DRAM") ? KVF_MEM_DRAM : KVF_MEM_VRAM;
}

static bool backend_is(const struct flags *flags, const char *name)
{
    return strcasecmp(flags->backend, name) == 0;
}

/* With a backend for storage, that is the target. Asking the library would load the network
 * backends, which must wait until after the fork. */
static void decode_target(struct flags *flags)
{
    bool has_files =
        backend_is(flags, "POSIX") || backend_is(flags, "GDS") || backend_is(flags, "GDS_MT");
    if (!has_files &&
        (flags->storage_enable_direct || flags->num_files > 1 || !equal(flags->filepath, ".")))
        refuse(
            "--filepath, --num_files and --storage_enable_direct need a backend for files, not %s",
            flags->backend);
    if (!has_files && !backend_is(flags, "OBJ")) {
        flags->target_type = decode_seg_type("target_seg_type", flags->target_seg_type);
        return;
    }
    const char *storage = has_files ? "FILE" : "OBJ";
    if (!equal(flags->target_seg_type, "DRAM") && !equal(flags->target_seg_type, storage))
        refuse("--target_seg_type is %s with --backend %s, not '%s'", storage, flags->backend,
               flags->target_seg_type);
    flags->target_seg_type = storage;
    flags->target_type = has_files ? KVF_MEM_FILE : KVF_MEM_OBJECT;
}

static void decode_text_flags(struct flags *flags)
{
    if (!equal(flags->op_type, "READ") && !equal(flags->op_type, "WRITE"))
        refuse("--op_type must be READ or WRITE, not '%s'", flags->op_type);
    flags->op = equal(flags->op_type, "READ") ? KVF_READ : KVF_WRITE;

    flags->initiator_type = decode_seg_type("initiator_seg_type", flags->initiator_seg_type);
    decode_target(flags);

    /* To nixlbench a list means one device for each pair of processes, and there is one pair. */
    if (strchr(flags->device_list, ','))
        refuse("--device_list must name one device, not '%s'; give the backend several by --param",
               flags->device_list);
    const char *option = equal(flags->backend, "TCP") ? "interfaces" : "device_list";
    if (equal(flags->backend, "SPRAY") || equal(flags->backend, "UCCL"))
        option = if_nametoindex(flags->device_list) ? "interfaces" : "devices";
    if (!equal(flags->device_list, "all"))
        add_param(flags, option, flags->device_list);
}

struct flags flags_parse(int argc, char **argv)
{
    struct flags flags = {.params = allocate((size_t)argc + 1, sizeof *flags.params)};
    for (const struct flag *flag = known_flags; flag->name; flag++)
        set_flag(&flags, flag, flag->default_value);
    for (int i = 0; i < argc;)
        i += parse_flag(&flags, argv[i], argv[i + 1]);
    decode_text_flags(&flags);
    return flags;
}

void flags_print_help(void)
{
    puts("Usage: kvferry bench [--FLAG=VALUE | --FLAG VALUE]...\n"
         "\n"
         "Starts two processes, or one for storage, sweeps block and batch sizes, and prints\n"
         "nixlbench's columns.\n");
    for (const struct flag *flag = known_flags; flag->name; flag++)
        printf("  --%-23s%s (default %s)\n", flag->name, flag->help, flag->default_value);
    printf("  --%-23s%s\n", "param NAME=VALUE", "Set an option of the backend; may be repeated");
    for (const struct kvf_param *entry = option_flags; entry->name; entry++)
        printf("  --%-22s Set its option %s\n", entry->name, entry->value);
}
