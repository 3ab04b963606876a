#include "core/catalog.h"

#include "backends/builtin.h"
#include "base/error.h"
#include "base/sized.h"
#include "base/text.h"
#include "base/util.h"
#include "sys/dynlib.h"
#include "sys/fork.h"

#include <ctype.h>
#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PLUGIN_PREFIX "libkvferry_plugin_"
#define PLUGIN_SUFFIX ".so"
#define SPRAY_ALIAS "UCCL"

struct entry {
    char name[32];
    const struct kvf_backend_ops *built_in;
    char *path; /* of a plugin */
    bool loaded;
    const char *version;
    char unavailable[ERROR_TEXT_BYTES];
    struct backend_type type;
};

static const struct kvf_option_spec worker_options[] = {
    {"num_workers", "1", KVF_TUNING "1 to 64",
     "Workers, each with its own connections and thread; if not given, more on many CPUs"},
    {"num_threads", "0", KVF_TUNING "0 to 63",
     "Workers set aside for requests with many descriptors"},
    {"split_batch_size", "1024", KVF_TUNING "1 to 4294967295", "How many descriptors that takes"},
    {NULL, NULL, NULL, NULL},
};

DEFINE_PROCESS_MUTEX(lock);
static struct entry entries[32];
static size_t entry_count;
static pthread_once_t scanned = PTHREAD_ONCE_INIT;

static struct entry *find_entry(const char *name)
{
    for (size_t i = 0; i < entry_count; i++) {
        if (strcasecmp(entries[i].name, name) == 0)
            return &entries[i];
    }
    return NULL;
}

static void add_plugin(struct word directory, const char *file)
{
    size_t length = strlen(file) - strlen(PLUGIN_PREFIX PLUGIN_SUFFIX);
    struct entry entry = {.path = NULL};
    if (fnmatch(PLUGIN_PREFIX "?*" PLUGIN_SUFFIX, file, 0) != 0 || length >= sizeof entry.name)
        return;
    for (size_t i = 0; i < length; i++)
        entry.name[i] = (char)toupper((unsigned char)file[strlen(PLUGIN_PREFIX) + i]);
    if (find_entry(entry.name))
        return;
    if (entry_count == COUNT_OF(entries) ||
        asprintf(&entry.path, "%.*s/%s", directory.length, directory.text, file) < 0) {
        kvf_log(KVF_LOG_WARN, "there is no room for the plugin %s", file);
        return;
    }
    entries[entry_count++] = entry;
}

static void scan_directory(struct word directory)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s", directory.length, directory.text);
    struct dirent **files;
    int count = scandir(path, &files, NULL, alphasort);
    if (count < 0) {
        kvf_log(KVF_LOG_WARN, "cannot look for plugins in %s: %s", path, errno_text(errno));
        return;
    }
    for (int i = 0; i < count; i++) {
        add_plugin(directory, files[i]->d_name);
        free(files[i]);
    }
    free(files);
}

static void scan(void)
{
    const struct kvf_backend_ops *const built_in[] = {&tcp_backend, &spray_backend};
    for (; entry_count < COUNT_OF(built_in); entry_count++) {
        struct entry *entry = &entries[entry_count];
        entry->built_in = built_in[entry_count];
        snprintf(entry->name, sizeof entry->name, "%s", entry->built_in->name);
    }

    const char *directories = secure_getenv("KVFERRY_PLUGIN_DIR");
    for (struct word directory; next_word(&directories, ':', &directory);)
        scan_directory(directory);

    Dl_info library;
    char path[PATH_MAX];
    if (dladdr(entries, &library) && realpath(library.dli_fname, path))
        scan_directory((struct word){path, (int)(strrchr(path, '/') - path)});
}

/* Binding is lazy, so that a plugin can say for itself that its library is too old. */
static kvf_status open_plugin(const char *path, const struct kvf_backend_ops **ops_out)
{
    const struct kvf_backend_ops *(*describe)(void) = NULL;
    const struct dynlib_symbol symbol = {"kvf_plugin_v1", (void *)&describe, false};
    const char *why = dynlib_load(path, RTLD_LAZY, &symbol, 1);
    if (why)
        return KVF_FAIL(KVF_ERR_BACKEND, "%s", why);
    *ops_out = describe();
    return *ops_out ? KVF_OK : KVF_ERR_BACKEND; /* the plugin has said why */
}

static kvf_status check_operations(const struct backend_type *type)
{
    const struct kvf_carrier_ops *transport = &type->transport;
    bool is_transport = transport->port_open && transport->port_close && transport->connect &&
                        transport->disconnect && transport->frame_begin && transport->frame_send;
    if (!type->ops.open || !type->ops.close ||
        !(type->ops.storage ? type->storage.run != NULL : is_transport))
        return KVF_FAIL(KVF_ERR_BACKEND, "it lacks a required operation");
    return KVF_OK;
}

static kvf_status load(struct entry *entry)
{
    const struct kvf_backend_ops *ops = entry->built_in;
    struct backend_type *type = &entry->type;
    kvf_status status = entry->path ? open_plugin(entry->path, &ops) : KVF_OK;
    if (!status)
        status = sized_read(&type->ops, sizeof type->ops, ops);
    if (!status)
        status = sized_read(&type->transport, sizeof type->transport, type->ops.carrier);
    if (!status)
        status = sized_read(&type->storage, sizeof type->storage, type->ops.storage);
    if (status)
        return status;

    if (!type->ops.name || strcasecmp(type->ops.name, entry->name) != 0)
        return KVF_FAIL(KVF_ERR_BACKEND, "its file is named after another backend");
    type->options =
        (struct option_tables){type->ops.options, type->ops.storage ? NULL : worker_options};
    bool stages = type->ops.mem_types & (1U << KVF_MEM_DRAM);
    type->mem_types = type->ops.mem_types | (stages ? 1U << KVF_MEM_VRAM : 0);
    entry->version = kvf_version();
    status = type->ops.probe ? type->ops.probe(&entry->version) : KVF_OK;
    if (!status)
        status = check_operations(type);
    type->is_preferred = !status && type->ops.is_preferred && type->ops.is_preferred();
    return status;
}

static const struct entry *loaded(struct entry *entry)
{
    pthread_mutex_lock(&lock);
    if (!entry->loaded && load(entry) != KVF_OK)
        snprintf(entry->unavailable, sizeof entry->unavailable, "%s", kvf_last_error());
    entry->loaded = true;
    pthread_mutex_unlock(&lock);
    return entry;
}

bool backend_is_called(const struct backend_type *type, struct word name)
{
    return word_is(name, type->ops.name) ||
           (word_is(name, SPRAY_ALIAS) && type->ops.open == spray_backend.open);
}

kvf_status catalog_find(const char *name, const struct backend_type **type_out)
{
    if (!name)
        return FAIL_NULL(backend);
    pthread_once(&scanned, scan);
    struct entry *entry = find_entry(name);
    if (!entry && strcasecmp(name, SPRAY_ALIAS) == 0)
        entry = find_entry(spray_backend.name);
    if (!entry)
        return KVF_FAIL(
            KVF_ERR_NOT_FOUND,
            "there is no backend '%s'; `kvferry info` lists them, and what this build lacks", name);
    if (loaded(entry)->unavailable[0])
        return KVF_FAIL(KVF_ERR_BACKEND, "backend %s cannot be used: %s", entry->name,
                        entry->unavailable);
    *type_out = &entry->type;
    return KVF_OK;
}

kvf_status kvf_backend_describe(size_t index, struct kvf_backend_info *info)
{
    pthread_once(&scanned, scan);
    if (index >= entry_count)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "there are only %zu backends", entry_count);
    const struct entry *entry = loaded(&entries[index]);
    struct kvf_backend_info ours = {
        .mem_types = entry->type.mem_types,
        .name = entry->name,
        .summary = entry->type.ops.summary ? entry->type.ops.summary : "",
        .version = entry->version ? entry->version : "",
        .unavailable = entry->unavailable[0] ? entry->unavailable : NULL,
        .is_preferred = entry->type.is_preferred,
    };
    return sized_write(info, &ours, sizeof ours);
}

kvf_status kvf_backend_option(const char *backend, size_t index, struct kvf_option_info *info)
{
    const struct backend_type *type;
    kvf_status status = catalog_find(backend, &type);
    return status ? status : option_describe(type->options, index, info);
}

kvf_status kvf_backend_devices(const char *backend, char **text_out)
{
    if (!text_out)
        return FAIL_NULL(text_out);
    const struct backend_type *type;
    kvf_status status = catalog_find(backend, &type);
    if (status)
        return status;
    if (type->ops.devices)
        return type->ops.devices(text_out);
    char *none = strdup("");
    if (!none)
        return FAIL_NO_MEMORY("a list of devices");
    *text_out = none;
    return KVF_OK;
}
