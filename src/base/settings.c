/* Settings, from the environment or from NIXL's configuration file. */
#include "base/settings.h"
#include "base/text_file.h"

#include "base/error.h"
#include "base/toml.h"
#include "base/util.h"

#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FILE_BYTES MIB
#define MAX_SETTINGS 64
#define DECIMAL_BYTES 24
#define ONLY_IN_THE_ENVIRONMENT "can be set only in the environment"

struct lookup {
    const char *name;
    char path[PATH_MAX];
    bool warn;
    unsigned lines[MAX_SETTINGS]; /* where the file sets each of the table's settings */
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

static kvf_status read_file(const char *path, char **text_out)
{
    struct stat file;
    if (stat(path, &file))
        return KVF_FAIL(KVF_ERR_INVALID, "%s", errno_text(errno));
    if (!S_ISREG(file.st_mode) && !S_ISCHR(file.st_mode))
        return KVF_FAIL(KVF_ERR_INVALID, "it is not a regular file");
    if ((size_t)file.st_size > MAX_FILE_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "it has over %zu bytes", MAX_FILE_BYTES);
    char *text = *text_out = malloc((size_t)file.st_size + 1);
    if (!text)
        return FAIL_NO_MEMORY("it");
    ssize_t length = read_text_file(text, (size_t)file.st_size + 1, "%s", path);
    if (length < 0)
        return KVF_FAIL(KVF_ERR_INVALID, "%s", errno_text(errno));
    if (strlen(text) != (size_t)length)
        return KVF_FAIL(KVF_ERR_INVALID, "it holds zero bytes, as UTF-16 does; save it as UTF-8");
    return KVF_OK;
}

static const struct kvf_option_spec *find_setting(struct word name, size_t *index)
{
    const struct kvf_option_spec *spec;
    for (*index = 0; (spec = option_at(setting_tables, *index)); ++*index) {
        if (word_is(name, spec->name))
            break;
    }
    return spec;
}

/* Empty text leaves *number alone. A number in any of TOML's notations is also put in `decimal`.
 * Only NIXL's settings are KVF_TUNING ranges, and they are clamped in every interface. */
static kvf_status check_value(const struct kvf_option_spec *spec, const char *text, bool warns,
                              char decimal[DECIMAL_BYTES], uint64_t *number)
{
    bool is_range = strstr(spec->accepts, " to ");
    if (is_range && parse_setting_number(text, number))
        snprintf(decimal, DECIMAL_BYTES, "%" PRIu64, *number);
    const char *plain = *decimal ? decimal : text;
    if (!*text || option_clamp(spec, warns ? spec->name : NULL, plain, number) ||
        parse_value(option_accepts(spec), plain, &(struct word){0}, number))
        return KVF_OK;
    if (is_range)
        return KVF_FAIL(KVF_ERR_INVALID, "%s is '%s'; it takes a %s from %s", spec->name, text,
                        strstr(spec->name, "_PORT") ? "port" : "whole number",
                        option_accepts(spec));
    return KVF_FAIL(KVF_ERR_INVALID, "%s is '%s'; it takes %s", spec->name, text,
                    strcmp(spec->accepts, "boolean") == 0
                        ? "yes or no, or 1 or 0"
                        : "an octal mode from 0600 to 0666 that lets nobody execute, such as 0640");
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

/* Every value is checked here, where its line is still known. */
static kvf_status take_entry(void *context, const struct toml *entry)
{
    struct lookup *lookup = context;
    size_t index;
    const struct kvf_option_spec *spec = find_setting(entry->key, &index);
    if (!spec)
        return ignore(lookup, entry,
                      word_is(entry->key, lookup->name)
                          ? ONLY_IN_THE_ENVIRONMENT
                          : "is unknown, or " ONLY_IN_THE_ENVIRONMENT);
    if (getenv(spec->name))
        return KVF_OK;
    if (entry->table.length)
        return ignore(lookup, entry, "counts only above the first [table]");
    if (index >= file_setting_count)
        return ignore(lookup, entry, ONLY_IN_THE_ENVIRONMENT);

    assert(index < MAX_SETTINGS);
    if (lookup->lines[index])
        return KVF_FAIL(KVF_ERR_INVALID, "%s was already set on line %u", spec->name,
                        lookup->lines[index]);
    lookup->lines[index] = entry->entry_line;
    const char *text = (const char *)entry->value.data;
    char decimal[DECIMAL_BYTES] = "";
    kvf_status status = check_value(spec, text, false, decimal, &(uint64_t){0});
    if (status || strcmp(spec->name, lookup->name) != 0)
        return status;
    lookup->line = entry->entry_line;
    lookup->value = strdup(*decimal ? decimal : text);
    return lookup->value ? KVF_OK : FAIL_NO_MEMORY("a setting");
}

static kvf_status walk_file(const char *path, kvf_status (*take)(void *, const struct toml *),
                            void *context)
{
    char *text = NULL;
    kvf_status status = read_file(path, &text);
    if (status) {
        free(text);
        return KVF_FAIL(status, "cannot read the settings in %s: %s", path, kvf_last_error());
    }
    struct toml toml = {.at = text, .line = 1};
    while (!status && (status = toml_next(&toml)) == KVF_OK) {
        status = take(context, &toml);
        if (status)
            toml.line = toml.entry_line;
    }
    free(toml.value.data);
    free(text);
    if (status == KVF_IN_PROGRESS)
        return KVF_OK;
    return KVF_FAIL(status, "%s, line %u: %s", path, toml.line, kvf_last_error());
}

/* Takes the value from the environment, else from the file. Free it even after a failure. */
static kvf_status look_up(struct lookup *lookup)
{
    static atomic_bool warned;
    const char *variable = getenv(lookup->name);
    if (variable) {
        lookup->value = strdup(variable);
        return lookup->value ? KVF_OK : FAIL_NO_MEMORY("a setting");
    }
    if (!find_file(lookup->path))
        return KVF_OK;
    lookup->warn = !atomic_exchange(&warned, true);
    return walk_file(lookup->path, take_entry, lookup);
}

kvf_status kvf_setting(const char *name, char **value_out)
{
    if (!name || !value_out)
        return KVF_FAIL(KVF_ERR_INVALID, "name or value_out is NULL");
    struct lookup lookup = {.name = name};
    kvf_status status = look_up(&lookup);
    if (status)
        free(lookup.value);
    else
        *value_out = lookup.value;
    return status;
}

kvf_status kvf_setting_number(const char *name, uint64_t *value)
{
    if (!name || !value)
        return KVF_FAIL(KVF_ERR_INVALID, "name or value is NULL");
    const struct kvf_option_spec *spec =
        find_setting((struct word){name, (int)strlen(name)}, &(size_t){0});
    if (!spec || strcmp(spec->accepts, "text") == 0)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "there is no numeric setting %s", name);
    char *text = NULL;
    char decimal[DECIMAL_BYTES] = "";
    uint64_t number = *value;
    kvf_status status = kvf_setting(spec->name, &text);
    parse_value(option_accepts(spec), spec->default_value, &(struct word){0}, &number);
    if (text)
        status = check_value(spec, text, true, decimal, &number);
    if (!status)
        *value = number;
    free(text);
    return status;
}

kvf_status kvf_setting_describe(size_t index, struct kvf_option_info *info)
{
    return option_describe(setting_tables, index, info);
}

kvf_status setting_blame(const char *name, kvf_status status)
{
    struct lookup lookup = {.name = name};
    if (status && !look_up(&lookup) && lookup.line)
        kvf_set_error("%s, line %u: %s", lookup.path, lookup.line, kvf_last_error());
    free(lookup.value);
    return status;
}

struct listing {
    struct writer strings; /* names and values by turns, each terminated */
    size_t count;
};

static kvf_status list_entry(void *context, const struct toml *entry)
{
    struct listing *listing = context;
    write_raw(&listing->strings, entry->table.text, (size_t)entry->table.length);
    write_raw(&listing->strings, ".", entry->table.length ? 1 : 0);
    write_raw(&listing->strings, entry->key.text, (size_t)entry->key.length);
    write_raw(&listing->strings, "", 1);
    write_raw(&listing->strings, entry->value.data, entry->value.length);
    listing->count++;
    if (listing->strings.length > 2 * MAX_FILE_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the entries have over %zu bytes", 2 * MAX_FILE_BYTES);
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
