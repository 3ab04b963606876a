/* AWS's shared credentials and config files. */
#include "backends/obj/obj.h"

#include <limits.h>
#include <sodium.h>
#include <stdlib.h>

#define NO_BREAK_SPACE "\xC2\xA0"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct search {
    const char *path;
    const char *kind, *section; /* as in "[kind section]" */
    const char *const *names;
    size_t count;
    char **values;
    bool inherits; /* the second pass: as in botocore, every section has the keys of [DEFAULT] */
    bool was_found;
    bool is_ours;          /* the current section */
    size_t nesting_indent; /* a name without a value starts a table of a service's own */
    char table[64];
};

/* Text that was copied from a web page brings no-break spaces, and each of several files that were
 * joined its byte order mark. */
static size_t blank_bytes(const char *text)
{
    static const char *const blanks[] = {" ", "\t", NO_BREAK_SPACE, BYTE_ORDER_MARK};
    for (size_t i = 0; i < COUNT_OF(blanks); i++) {
        if (strncmp(text, blanks[i], strlen(blanks[i])) == 0)
            return strlen(blanks[i]);
    }
    return 0;
}

static char *trim(char *text)
{
    while (blank_bytes(text))
        text += blank_bytes(text);
    char *end = text;
    for (char *at = text; *at;) {
        size_t blank = blank_bytes(at);
        at += blank ? blank : 1;
        end = blank ? end : at;
    }
    *end = '\0';
    return text;
}

/* A comment needs a blank before it, since a secret may hold # or ;. */
static char *bare_value(char *text)
{
    text = trim(text);
    for (char *at = text; *at; at++) {
        char next = at[blank_bytes(at)];
        if (blank_bytes(at) && (next == '#' || next == ';')) {
            *at = '\0';
            break;
        }
    }
    size_t length = strlen(trim(text));
    if (length < 2 || (*text != '"' && *text != '\'') || text[length - 1] != *text)
        return text;
    text[length - 1] = '\0';
    return text + 1;
}

/* The config file writes "[profile name]" where the other has "[name]". */
static bool is_our_section(char *heading, const struct search *search)
{
    char *end = strchr(heading, ']');
    if (!end)
        return false;
    *end = '\0';
    heading = trim(heading + 1);
    size_t length = strlen(search->kind);
    if (strncmp(heading, search->kind, length) == 0 && blank_bytes(heading + length))
        heading = bare_value(heading + length);
    else if (strcmp(search->kind, "profile") != 0)
        return false;
    return strcmp(heading, search->section) == 0;
}

/* AWS's own tools disagree on which of two values counts. */
static kvf_status take_value(struct search *search, const char *name, const char *value)
{
    for (size_t i = 0; i < search->count; i++) {
        if (strcasecmp(name, search->names[i]) != 0)
            continue;
        if (!search->values[i])
            return setting_keep(value, &search->values[i]);
        if (!search->inherits && strcmp(search->values[i], value) != 0)
            return KVF_FAIL(KVF_ERR_BACKEND, "%.300s sets %s twice for the %s '%.100s'; remove one",
                            search->path, search->names[i], search->kind, search->section);
    }
    return KVF_OK;
}

static kvf_status take_line(struct search *search, char *line)
{
    size_t indent = strspn(line, " \t");
    char *text = trim(line);
    if (*text == '[') {
        search->is_ours = search->inherits ? strncmp(text, "[DEFAULT]", strlen("[DEFAULT]")) == 0
                                           : is_our_section(text, search);
        search->was_found |= search->is_ours;
        search->nesting_indent = SIZE_MAX;
    }
    char *sign = strpbrk(text, "=:");
    if (!search->is_ours || !sign || strchr("[#;", *text))
        return KVF_OK;
    *sign = '\0';
    const char *value = bare_value(sign + 1);
    if (indent > search->nesting_indent) {
        char name[2 * sizeof search->table];
        snprintf(name, sizeof name, "%s.%s", search->table, trim(text));
        return take_value(search, name, value);
    }
    search->nesting_indent = *value ? SIZE_MAX : indent;
    snprintf(search->table, sizeof search->table, "%s", trim(text));
    return take_value(search, search->table, value);
}

static kvf_status take_lines(struct search *search, FILE *file)
{
    kvf_status status = KVF_OK;
    char *lines = NULL;
    size_t capacity = 0;
    for (ssize_t length; !status && (length = getline(&lines, &capacity, file)) >= 0;) {
        if (strlen(lines) != (size_t)length)
            status = KVF_FAIL(KVF_ERR_BACKEND,
                              "cannot read %.300s: it holds zero bytes, as UTF-16 does; save it as "
                              "UTF-8",
                              search->path);
        for (char *rest = lines; !status && rest;)
            status = take_line(search, strsep(&rest, "\r\n"));
    }
    if (lines)
        sodium_memzero(lines, capacity);
    free(lines);
    return status;
}

static kvf_status search_file(const struct profile_file *where, struct search *search)
{
    if (!where->path)
        return KVF_OK;
    FILE *file = fopen(where->path, "re");
    if (!file && errno == ENOENT && where->was_chosen && strchr(where->path, '$'))
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "cannot read %.300s: $ is not expanded; write the path out", where->path);
    if (!file && (errno == ENOENT || errno == ENOTDIR || (errno == EACCES && !where->was_chosen)))
        return KVF_OK;
    if (!file)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot read %.300s: %s", where->path, errno_text(errno));
    search->path = where->path;
    kvf_status status = take_lines(search, file);
    if (!status && search->was_found && fseek(file, 0, SEEK_SET) == 0) {
        search->inherits = true;
        search->is_ours = false;
        status = take_lines(search, file);
    }
    fclose(file);
    return status;
}

kvf_status profile_read_file(const struct profile *profile, enum profile_file_kind file,
                             const char *const *names, size_t count, char **values)
{
    struct search search = {.kind = "profile",
                            .section = profile->name,
                            .names = names,
                            .count = count,
                            .values = values};
    return search_file(&profile->files[file], &search);
}

kvf_status profile_read(const struct profile *profile, const char *name, char **value_out)
{
    *value_out = NULL;
    kvf_status status = profile_read_file(profile, CREDENTIALS_FILE, &name, 1, value_out);
    return status || *value_out ? status
                                : profile_read_file(profile, CONFIG_FILE, &name, 1, value_out);
}

kvf_status profile_read_service_endpoint(const struct profile *profile, char **endpoint_out)
{
    static const char *const names[] = {"s3.endpoint_url", "endpoint_url"};
    char *section;
    char *values[COUNT_OF(names)] = {NULL};
    kvf_status status = profile_read(profile, "services", &section);
    struct search search = {.kind = "services",
                            .section = section,
                            .names = names,
                            .count = COUNT_OF(names),
                            .values = values};
    if (!status && section)
        status = search_file(&profile->files[CONFIG_FILE], &search);
    if (!status && section && !search.was_found)
        status = KVF_FAIL(KVF_ERR_BACKEND,
                          "the AWS profile '%.100s' has services = %.100s, but the config file has "
                          "no section [services %.100s]",
                          profile->name, section, section);
    if (!status && !values[0] && values[1])
        status = KVF_FAIL(KVF_ERR_BACKEND,
                          "%.300s: the endpoint_url of [services %.100s] must be indented below "
                          "`s3 =`",
                          search.path, section);
    *endpoint_out = values[0];
    free(values[1]);
    free(section);
    return status;
}

static kvf_status locate_file(const char *variable, const char *usual, struct profile_file *file)
{
    char *chosen;
    kvf_status status = setting_from_variable(variable, &chosen);
    const char *path = chosen ? chosen : usual;
    const char *home = secure_getenv("HOME");
    file->was_chosen = chosen;
    bool is_at_home = strncmp(path, "~/", 2) == 0;
    if (!status && (home || !is_at_home)) {
        char whole[PATH_MAX];
        snprintf(whole, sizeof whole, "%s%s", is_at_home ? home : "", path + is_at_home);
        status = setting_keep(whole, &file->path);
    }
    free(chosen);
    return status;
}

kvf_status profile_locate(struct profile *profile)
{
    kvf_status status = setting_from_variable("AWS_PROFILE", &profile->name);
    if (!status && !profile->name)
        status = setting_from_variable("AWS_DEFAULT_PROFILE", &profile->name);
    if (!status && !profile->name)
        status = setting_keep("default", &profile->name);
    if (!status)
        status = locate_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials",
                             &profile->files[CREDENTIALS_FILE]);
    return status ? status
                  : locate_file("AWS_CONFIG_FILE", "~/.aws/config", &profile->files[CONFIG_FILE]);
}

void profile_free(struct profile *profile)
{
    free(profile->name);
    for (size_t i = 0; i < COUNT_OF(profile->files); i++)
        free(profile->files[i].path);
}
