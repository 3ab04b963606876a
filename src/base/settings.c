/* Settings, from the environment or from NIXL's configuration file. */
#include "base/settings.h"

#include "base/error.h"
#include "base/toml.h"
#include "base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define LONGEST_FILE MIB
#define ONLY_IN_THE_ENVIRONMENT "can be set only in the environment"

enum kind {
    TEXT,
    BOOLEAN,
    NUMBER,
    PORT,
    ENVIRONMENT_ONLY
};

/* The file's values are checked here, where the line is still known. */
static const struct known {
    const char *name;
    enum kind kind;
} known[] = {
    {"AWS_DEFAULT_BUCKET", TEXT},
    {"AWS_ENDPOINT_OVERRIDE", TEXT},
    {"KVFERRY_CPUS", NUMBER},
    {"KVFERRY_CUDA_IPC", BOOLEAN},
    {"KVFERRY_ETCD_LEASE_S", NUMBER},
    {"KVFERRY_FILE_MODE", TEXT},
    {"KVFERRY_GPU_SMS", NUMBER},
    {"KVFERRY_INBOX_MIB", NUMBER},
    {"KVFERRY_LISTEN_ADDRESS", TEXT},
    {"KVFERRY_LOG_LEVEL", ENVIRONMENT_ONLY},
    {"KVFERRY_MAX_CONNECTIONS", NUMBER},
    {"KVFERRY_NUMA", BOOLEAN},
    {"KVFERRY_PLUGIN_DIR", ENVIRONMENT_ONLY},
    {"KVFERRY_PROMETHEUS_INTERFACES", ENVIRONMENT_ONLY},
    {"KVFERRY_SAME_HOST", BOOLEAN},
    {"KVFERRY_SECRET", TEXT},
    {"KVFERRY_STALL_TIMEOUT_MS", NUMBER},
    {"KVFERRY_UCX", ENVIRONMENT_ONLY},
    {"NIXL_CONFIG_FILE", ENVIRONMENT_ONLY},
    {"NIXL_DEBUG_LOGGING", ENVIRONMENT_ONLY},
    {"NIXL_ETCD_ENDPOINTS", TEXT},
    {"NIXL_ETCD_NAMESPACE", TEXT},
    {"NIXL_LOG_LEVEL", ENVIRONMENT_ONLY},
    {"NIXL_TCPSTORE_ENDPOINT", TEXT},
    {"NIXL_TCPSTORE_OP_TIMEOUT_MS", NUMBER},
    {"NIXL_TCPSTORE_TIMEOUT_MS", NUMBER},
    {"NIXL_TELEMETRY_BUFFER_SIZE", NUMBER},
    {"NIXL_TELEMETRY_DIR", TEXT},
    {"NIXL_TELEMETRY_ENABLE", BOOLEAN},
    {"NIXL_TELEMETRY_ENABLED_METRICS", TEXT},
    {"NIXL_TELEMETRY_EXPORTER", TEXT},
    {"NIXL_TELEMETRY_HISTOGRAM_BUCKETS_US", TEXT},
    {"NIXL_TELEMETRY_MP_STALE_TTL", NUMBER},
    {"NIXL_TELEMETRY_MULTIPROC_DIR", TEXT},
    {"NIXL_TELEMETRY_PROMETHEUS_LOCAL", BOOLEAN},
    {"NIXL_TELEMETRY_PROMETHEUS_PORT", PORT},
    {"NIXL_TELEMETRY_RANK_ENV", TEXT},
    {"NIXL_TELEMETRY_RUN_INTERVAL", NUMBER},
    {"NIXL_UCX_WARNING_TIMEOUT", NUMBER},
};

struct lookup {
    const char *name;
    char path[PATH_MAX];
    bool warn;
    unsigned known_lines[COUNT_OF(known)];
    char *value;
    unsigned line;
};

static bool find_file(char path[PATH_MAX])
{
    const char *named = secure_getenv("NIXL_CONFIG_FILE");
    if (named && *named)
        return snprintf(path, PATH_MAX, "%s", named) > 0;
    const char *home = secure_getenv("HOME");
    if (home && snprintf(path, PATH_MAX, "%s/.nixl.cfg", home) > 0 && access(path, F_OK) == 0)
        return true;
    return snprintf(path, PATH_MAX, "/etc/nixl.cfg") > 0 && access(path, F_OK) == 0;
}

static kvf_status read_text(int fd, char **text_out)
{
    struct stat file;
    if (fstat(fd, &file) || !(S_ISREG(file.st_mode) || S_ISCHR(file.st_mode)))
        return KVF_FAIL(KVF_ERR_INVALID, "it is not a regular file");
    if ((size_t)file.st_size > LONGEST_FILE)
        return KVF_FAIL(KVF_ERR_LIMIT, "it has over %zu bytes", LONGEST_FILE);
    char *text = *text_out = calloc((size_t)file.st_size + 1, 1);
    if (!text)
        return FAIL_NO_MEMORY("it");
    ssize_t length = read(fd, text, (size_t)file.st_size);
    if (length < 0)
        return KVF_FAIL(KVF_ERR_INVALID, "%s", errno_text(errno));
    if (strlen(text) != (size_t)length)
        return KVF_FAIL(KVF_ERR_INVALID, "it holds zero bytes, as UTF-16 does; save it as UTF-8");
    return KVF_OK;
}

static kvf_status check_value(const struct known *setting, struct writer *value)
{
    const char *text = (const char *)value->data;
    bool yes;
    if (setting->kind == BOOLEAN && !parse_boolean(text, &yes))
        return KVF_FAIL(KVF_ERR_INVALID, "%s is '%s'; it takes true or false", setting->name, text);
    if (setting->kind != NUMBER && setting->kind != PORT)
        return KVF_OK;

    uint64_t number;
    if (!parse_setting_number(text, &number) || (setting->kind == PORT && number > UINT16_MAX))
        return KVF_FAIL(KVF_ERR_INVALID, "%s is '%s'; it takes %s", setting->name, text,
                        setting->kind == PORT ? "a port, up to 65535" : "a whole number");
    char decimal[24];
    value->length = 0;
    write_raw(value, decimal,
              (size_t)snprintf(decimal, sizeof decimal, "%llu", (unsigned long long)number) + 1);
    return value->failed ? FAIL_NO_MEMORY("a setting") : KVF_OK;
}

/* The file is shared with NIXL and other programs, so it may hold keys that are not for us. But to
 * go on without one that is being looked up would drop a secret, or lead to another server. */
static kvf_status ignore(const struct lookup *lookup, const struct toml *entry, const char *why)
{
    if (!lookup->value && word_is(entry->key, lookup->name))
        return KVF_FAIL(KVF_ERR_INVALID, "%s %s", lookup->name, why);
    if (lookup->warn)
        kvf_log(KVF_LOG_WARN, "%s, line %u: ignoring %.*s, which %s", lookup->path,
                entry->entry_line, entry->key.length, entry->key.text, why);
    return KVF_OK;
}

static kvf_status take_entry(void *context, struct toml *entry)
{
    struct lookup *lookup = context;
    size_t index = 0;
    entry->line = entry->entry_line;
    while (index < COUNT_OF(known) && !word_is(entry->key, known[index].name))
        index++;
    if (index == COUNT_OF(known))
        return ignore(lookup, entry,
                      word_is(entry->key, lookup->name)
                          ? ONLY_IN_THE_ENVIRONMENT
                          : "is unknown, or " ONLY_IN_THE_ENVIRONMENT);
    if (getenv(known[index].name))
        return KVF_OK;
    if (entry->table.length)
        return ignore(lookup, entry, "counts only above the first [table]");
    if (known[index].kind == ENVIRONMENT_ONLY)
        return ignore(lookup, entry, ONLY_IN_THE_ENVIRONMENT);

    if (lookup->known_lines[index])
        return KVF_FAIL(KVF_ERR_INVALID, "%s was already set on line %u", known[index].name,
                        lookup->known_lines[index]);
    lookup->known_lines[index] = entry->entry_line;
    kvf_status status = check_value(&known[index], &entry->value);
    if (status || strcmp(known[index].name, lookup->name) != 0)
        return status;
    lookup->line = entry->entry_line;
    lookup->value = strdup((const char *)entry->value.data);
    return lookup->value ? KVF_OK : FAIL_NO_MEMORY("a setting");
}

typedef kvf_status entry_taker(void *context, struct toml *entry);

static kvf_status walk_text(const char *path, const char *text, entry_taker *take, void *context)
{
    struct toml toml = {.at = text, .line = 1};
    kvf_status status;
    while ((status = toml_next(&toml)) == KVF_OK) {
        unsigned line = toml.line;
        status = take(context, &toml);
        if (status)
            break;
        toml.line = line;
    }
    free(toml.value.data);
    if (status == KVF_IN_PROGRESS)
        return KVF_OK;
    return KVF_FAIL(status, "%s, line %u: %s", path, toml.line, kvf_last_error());
}

static kvf_status walk_file(const char *path, entry_taker *take, void *context)
{
    char *text = NULL;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    kvf_status status =
        fd < 0 ? KVF_FAIL(KVF_ERR_INVALID, "%s", errno_text(errno)) : read_text(fd, &text);
    if (status)
        kvf_set_error("cannot read the settings in %s: %s", path, kvf_last_error());
    else
        status = walk_text(path, text, take, context);
    if (fd >= 0)
        close(fd);
    free(text);
    return status;
}

static kvf_status search_file(struct lookup *lookup)
{
    static atomic_bool warned;
    lookup->warn = !atomic_exchange(&warned, true);
    return walk_file(lookup->path, take_entry, lookup);
}

kvf_status kvf_setting(const char *name, char **value_out)
{
    if (!name || !value_out)
        return KVF_FAIL(KVF_ERR_INVALID, "name or value_out is NULL");
    struct lookup lookup = {.name = name};
    const char *variable = getenv(name);
    lookup.value = variable ? strdup(variable) : NULL;
    kvf_status status = variable && !lookup.value ? FAIL_NO_MEMORY("a setting") : KVF_OK;
    if (!variable && find_file(lookup.path))
        status = search_file(&lookup);
    if (status)
        free(lookup.value);
    else
        *value_out = lookup.value;
    return status;
}

kvf_status setting_blame(const char *name, kvf_status status)
{
    struct lookup lookup = {.name = name};
    if (status && !getenv(name) && find_file(lookup.path) && !search_file(&lookup) && lookup.value)
        kvf_set_error("%s, line %u: %s", lookup.path, lookup.line, kvf_last_error());
    free(lookup.value);
    return status;
}

struct listing {
    struct writer strings; /* names and values by turns, each terminated */
    size_t count;
};

static kvf_status list_entry(void *context, struct toml *entry)
{
    struct listing *listing = context;
    write_raw(&listing->strings, entry->table.text, (size_t)entry->table.length);
    write_raw(&listing->strings, ".", entry->table.length ? 1 : 0);
    write_raw(&listing->strings, entry->key.text, (size_t)entry->key.length);
    write_raw(&listing->strings, "", 1);
    write_raw(&listing->strings, entry->value.data, entry->value.length);
    listing->count++;
    if (listing->strings.length > 2 * LONGEST_FILE)
        return KVF_FAIL(KVF_ERR_LIMIT, "the entries have over %zu bytes", 2 * LONGEST_FILE);
    return listing->strings.failed ? FAIL_NO_MEMORY("a setting") : KVF_OK;
}

static kvf_status pack_entries(const struct listing *listing, struct kvf_param **entries_out)
{
    size_t table_bytes = (listing->count + 1) * sizeof **entries_out;
    struct kvf_param *entries = calloc(table_bytes + listing->strings.length, 1);
    if (!entries)
        return FAIL_NO_MEMORY("the settings");
    char *at = (char *)entries + table_bytes;
    if (listing->strings.length)
        memcpy(at, listing->strings.data, listing->strings.length);
    for (size_t i = 0; i < listing->count; i++) {
        entries[i] = (struct kvf_param){at, at + strlen(at) + 1};
        at += strlen(at) + 1 + strlen(entries[i].value) + 1;
    }
    *entries_out = entries;
    return KVF_OK;
}

kvf_status kvf_settings_read(const char *path, struct kvf_param **entries_out)
{
    if (!path || !entries_out)
        return KVF_FAIL(KVF_ERR_INVALID, "path or entries_out is NULL");
    struct listing listing = {0};
    kvf_status status = walk_file(path, list_entry, &listing);
    if (!status)
        status = pack_entries(&listing, entries_out);
    free(listing.strings.data);
    return status;
}
