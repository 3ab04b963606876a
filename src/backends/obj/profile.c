/* AWS's shared credentials and config files. */
#include "backends/obj/obj.h"

#include <limits.h>
#include <sodium.h>
#include <stdlib.h>

#define NO_BREAK_SPACE "\xC2\xA0"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct search {
    const char *path, *section;
    const char *const *names;
    size_t count;
    char **values;
    bool is_ours;          /* the current section */
    size_t nesting_indent; /* a name without a value starts a table of a service's own */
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
static bool is_our_section(char *heading, const char *section)
{
    char *end = strchr(heading, ']');
    if (!end)
        return false;
    *end = '\0';
    heading = trim(heading + 1);
    if (strncmp(heading, "profile", 7) == 0 && blank_bytes(heading + 7))
        heading = trim(heading + 7);
    return strcmp(heading, section) == 0;
}

static kvf_status take_value(struct search *search, const char *name, const char *value)
{
    for (size_t i = 0; i < search->count; i++) {
        if (strcasecmp(name, search->names[i]) != 0)
            continue;
        if (!search->values[i])
            return setting_keep(value, &search->values[i]);
        if (strcmp(search->values[i], value) != 0)
            kvf_log(KVF_LOG_WARN, "%s sets %s twice for the profile '%s'; the first counts",
                    search->path, search->names[i], search->section);
    }
    return KVF_OK;
}

static kvf_status take_line(struct search *search, char *line)
{
    size_t indent = strspn(line, " \t");
    char *text = trim(line);
    if (*text == '[') {
        search->is_ours = is_our_section(text, search->section);
        search->nesting_indent = SIZE_MAX;
    }
    char *sign = strpbrk(text, "=:");
    if (!search->is_ours || !sign || strchr("[#;", *text) || indent > search->nesting_indent)
        return KVF_OK;
    *sign = '\0';
    const char *value = bare_value(sign + 1);
    search->nesting_indent = *value ? SIZE_MAX : indent;
    return take_value(search, trim(text), value);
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

static kvf_status search_file(const struct profile *profile, const struct profile_file *where,
                              const char *const *names, size_t count, char **values)
{
    if (!where->path)
        return KVF_OK;
    FILE *file = fopen(where->path, "re");
    if (!file && (errno == ENOENT || errno == ENOTDIR || (errno == EACCES && !where->was_chosen)))
        return KVF_OK;
    if (!file)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot read %.300s: %s", where->path, errno_text(errno));
    struct search search = {.path = where->path,
                            .section = profile->name,
                            .names = names,
                            .count = count,
                            .values = values};
    kvf_status status = take_lines(&search, file);
    fclose(file);
    for (size_t i = 1; !values[0] && i < count; i++) {
        free(values[i]);
        values[i] = NULL;
    }
    return status;
}

kvf_status profile_read(const struct profile *profile, const char *const *names, size_t count,
                        char **values)
{
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && !values[0] && i < COUNT_OF(profile->files); i++)
        status = search_file(profile, &profile->files[i], names, count, values);
    return status;
}

static kvf_status locate_file(const char *variable, const char *usual, struct profile_file *file)
{
    const char *path = secure_getenv(variable);
    const char *home = secure_getenv("HOME");
    file->was_chosen = path && *path;
    if (!file->was_chosen)
        path = usual;
    bool is_at_home = strncmp(path, "~/", 2) == 0;
    if (is_at_home && !home)
        return KVF_OK;
    char whole[PATH_MAX];
    snprintf(whole, sizeof whole, "%s%s", is_at_home ? home : "", path + is_at_home);
    return setting_keep(whole, &file->path);
}

kvf_status profile_locate(struct profile *profile)
{
    const char *name = secure_getenv("AWS_PROFILE");
    if (!name || !*name)
        name = secure_getenv("AWS_DEFAULT_PROFILE");
    kvf_status status = setting_keep(name && *name ? name : "default", &profile->name);
    if (!status)
        status =
            locate_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", &profile->files[0]);
    return status ? status : locate_file("AWS_CONFIG_FILE", "~/.aws/config", &profile->files[1]);
}

void profile_free(struct profile *profile)
{
    free(profile->name);
    for (size_t i = 0; i < COUNT_OF(profile->files); i++)
        free(profile->files[i].path);
}
