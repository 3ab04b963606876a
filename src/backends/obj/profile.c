/* AWS's shared credentials and config files. */
#include "backends/obj/obj.h"

#include <limits.h>
#include <stdlib.h>

#define NO_BREAK_SPACE "\xC2\xA0"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct search {
    struct settings *settings;
    const char *path;
    const char *kind, *section; /* as in "[kind section]" */
    const char *const *names;
    size_t count;
    const char **values;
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
static void take_value(struct search *search, const char *name, const char *value)
{
    for (size_t i = 0; i < search->count; i++) {
        if (strcasecmp(name, search->names[i]) != 0)
            continue;
        if (!search->values[i])
            search->values[i] = settings_keep(search->settings, value);
        else if (!search->inherits && strcmp(search->values[i], value) != 0)
            settings_fail(search->settings, "%.300s sets %s twice for the %s '%.100s'; remove one",
                          search->path, search->names[i], search->kind, search->section);
    }
}

static void take_line(struct search *search, char *line)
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
        return;
    *sign = '\0';
    const char *value = bare_value(sign + 1);
    if (indent > search->nesting_indent) {
        char name[2 * sizeof search->table];
        snprintf(name, sizeof name, "%s.%s", search->table, trim(text));
        take_value(search, name, value);
    } else {
        search->nesting_indent = *value ? SIZE_MAX : indent;
        snprintf(search->table, sizeof search->table, "%s", trim(text));
        take_value(search, search->table, value);
    }
}

static void take_lines(struct search *search, FILE *file)
{
    char *lines = NULL;
    size_t capacity = 0;
    for (ssize_t length;
         !search->settings->status && (length = getline(&lines, &capacity, file)) >= 0;) {
        if (strlen(lines) != (size_t)length)
            settings_fail(
                search->settings,
                "cannot read %.300s: it holds zero bytes, as UTF-16 does; save it as UTF-8",
                search->path);
        for (char *rest = lines; rest;)
            take_line(search, strsep(&rest, "\r\n"));
    }
    if (lines)
        explicit_bzero(lines, capacity);
    free(lines);
}

static void search_file(struct search *search, enum profile_file_kind kind)
{
    struct settings *settings = search->settings;
    const struct profile_file *where = &settings->profile->files[kind];
    if (settings->status || !where->path)
        return;
    FILE *file = fopen(where->path, "re");
    if (!file) {
        if (errno == ENOENT && where->was_chosen && strchr(where->path, '$'))
            settings_fail(settings, "cannot read %.300s: $ is not expanded; write the path out",
                          where->path);
        else if (errno != ENOENT && errno != ENOTDIR && (errno != EACCES || where->was_chosen))
            settings_fail(settings, "cannot read %.300s: %s", where->path, errno_text(errno));
        return;
    }
    search->path = where->path;
    take_lines(search, file);
    if (search->was_found && fseek(file, 0, SEEK_SET) == 0) {
        search->inherits = true;
        search->is_ours = false;
        take_lines(search, file);
    }
    fclose(file);
}

void profile_read_file(struct settings *settings, enum profile_file_kind file,
                       const char *const *names, size_t count, const char **values)
{
    struct search search = {.settings = settings,
                            .kind = "profile",
                            .section = settings->profile->name,
                            .names = names,
                            .count = count,
                            .values = values};
    search_file(&search, file);
}

const char *profile_read(struct settings *settings, const char *name)
{
    const char *value = NULL;
    for (enum profile_file_kind file = CREDENTIALS_FILE; !value && file < PROFILE_FILES; file++)
        profile_read_file(settings, file, &name, 1, &value);
    return settings->status ? NULL : value;
}

const char *profile_read_service_endpoint(struct settings *settings)
{
    static const char *const names[] = {"s3.endpoint_url", "endpoint_url"};
    const char *section = profile_read(settings, "services");
    if (!section)
        return NULL;
    const char *values[COUNT_OF(names)] = {NULL};
    struct search search = {.settings = settings,
                            .kind = "services",
                            .section = section,
                            .names = names,
                            .count = COUNT_OF(names),
                            .values = values};
    search_file(&search, CONFIG_FILE);
    if (!search.was_found)
        settings_fail(settings,
                      "the AWS profile '%.100s' has services = %.100s, but the config file has "
                      "no section [services %.100s]",
                      settings->profile->name, section, section);
    if (!values[0] && values[1])
        settings_fail(settings,
                      "%.300s: the endpoint_url of [services %.100s] must be indented below `s3 =`",
                      search.path, section);
    return settings->status ? NULL : values[0];
}

static struct profile_file locate_file(struct settings *settings, const char *variable,
                                       const char *usual)
{
    const char *chosen = settings_variable(settings, variable);
    struct profile_file file = {.path = chosen ? chosen : usual, .was_chosen = chosen};
    if (strncmp(file.path, "~/", 2) == 0) {
        const char *home = secure_getenv("HOME");
        char whole[PATH_MAX] = "";
        if (home)
            snprintf(whole, sizeof whole, "%s%s", home, file.path + 1);
        file.path = settings_keep(settings, whole);
    }
    return file;
}

void profile_locate(struct settings *settings, struct profile *profile)
{
    const char *name = settings_variable(settings, "AWS_PROFILE");
    if (!name)
        name = settings_variable(settings, "AWS_DEFAULT_PROFILE");
    profile->name = name ? name : "default";
    profile->files[CREDENTIALS_FILE] =
        locate_file(settings, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
    profile->files[CONFIG_FILE] = locate_file(settings, "AWS_CONFIG_FILE", "~/.aws/config");
}
