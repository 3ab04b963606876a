/* AWS's shared credentials and config files. AWS's C reader skips or refuses spellings that its
 * command line takes, such as a quoted name or a key in capitals, and a skipped key could mean
 * another identity. So each line is tidied for it first. */
#include "backends/obj/ini.h"
#include "backends/obj/obj.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>

#define BLANKS " \t"
#define MAX_NAME_BYTES 256

/* Text from a web page brings no-break spaces, and Windows a byte order mark. */
static void blank_out(char *text, const char *mark)
{
    for (char *at = strstr(text, mark); at; at = strstr(at, mark))
        memset(at, ' ', strlen(mark));
}

static char *trim(char *text)
{
    while (*text == ' ' || *text == '\t')
        text++;
    for (size_t length = strlen(text); length && strchr(BLANKS, text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* A comment needs a blank before it, since a secret may hold # or ;. */
static char *without_comment(char *text)
{
    for (char *at = strpbrk(text, BLANKS); at; at = strpbrk(at + 1, BLANKS)) {
        if (at[1] == '#' || at[1] == ';')
            at[1] = '\0';
    }
    return trim(text);
}

static char *without_quotes(char *text)
{
    char *end = *text == '"' || *text == '\'' ? strchr(text + 1, *text) : NULL;
    if (!end || end[1])
        return text;
    *end = '\0';
    return text + 1;
}

static char *tidy_heading(char *to, char *name)
{
    char *blank = strpbrk(name, BLANKS);
    struct word kind = {name, blank ? (int)(blank - name) : 0};
    bool is_services = word_is(kind, "services");
    if (blank && (is_services || word_is(kind, "profile")))
        name = without_quotes(trim(blank));
    to = stpcpy(to, is_services ? "[services " : "[profile ");
    return stpcpy(uri_encode(to, name, false), "]\n");
}

/* Writes up to six times the text's length. False if a heading has no end. */
static bool tidy(char *to, char *text)
{
    blank_out(text, "\xC2\xA0");
    blank_out(text, "\xEF\xBB\xBF");
    for (size_t outer_indent = SIZE_MAX; text;) {
        char *line = strsep(&text, "\r\n");
        size_t indent = 0;
        for (; *line == ' ' || *line == '\t'; line++)
            indent++;
        char *rest = line;
        strsep(&rest, *line == '[' ? "]" : "=:");
        if (*line == '[') {
            if (!rest)
                return false;
            to = tidy_heading(to, trim(line + 1));
            outer_indent = SIZE_MAX;
        } else if (rest && *line != '#' && *line != ';') {
            const char *value = without_comment(rest);
            if (indent > outer_indent)
                *to++ = ' ';
            else
                outer_indent = *value ? SIZE_MAX : indent;
            for (line = trim(line); *line; line++)
                *to++ = (char)tolower((unsigned char)*line);
            to = stpcpy(stpcpy(stpcpy(to, " ="), value), "\n");
        }
    }
    return true;
}

static void parse_file(struct settings *settings, enum profile_file_kind kind, char *text)
{
    char *tidied = settings_reserve(settings, 6 * strlen(text) + 16);
    if (!tidied)
        return;
    kvf_status status =
        tidy(tidied, text) ? ini_open(tidied, &settings->files[kind]) : KVF_ERR_INVALID;
    if (status == KVF_ERR_INVALID)
        settings_fail(
            settings,
            "cannot read %.300s: a heading lacks its ], or a value its name or its [section]",
            settings->profile->files[kind].path);
    else
        settings->status = status;
}

static void load_file(struct settings *settings, enum profile_file_kind kind)
{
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
    char *text = NULL;
    size_t capacity = 0;
    ssize_t length = getdelim(&text, &capacity, '\0', file);
    if (length < 0 && !feof(file))
        settings_fail(settings, "cannot read %.300s: %s", where->path, errno_text(errno));
    else if (length > 0 && !text[length - 1])
        settings_fail(settings,
                      "cannot read %.300s: it holds zero bytes, as UTF-16 does; save it as UTF-8",
                      where->path);
    else if (length > 0)
        parse_file(settings, kind, text);
    if (text)
        explicit_bzero(text, capacity);
    free(text);
    fclose(file);
}

void profile_load(struct settings *settings)
{
    for (enum profile_file_kind kind = CREDENTIALS_FILE; kind < PROFILE_FILES; kind++)
        load_file(settings, kind);
}

void profile_unload(struct settings *settings)
{
    for (enum profile_file_kind kind = CREDENTIALS_FILE; kind < PROFILE_FILES; kind++)
        ini_close(settings->files[kind]);
}

static struct word find(struct settings *settings, enum profile_file_kind file, struct ini_key key)
{
    struct word value = {NULL, 0};
    if (settings->status || !settings->files[file] || strlen(key.section) > MAX_NAME_BYTES)
        return value;
    char section[3 * MAX_NAME_BYTES + 1];
    uri_encode(section, key.section, false);
    key.section = section;
    settings->status = ini_find(settings->files[file], key, &value);
    return value;
}

static const char *read_key(struct settings *settings, enum profile_file_kind file,
                            struct ini_key key)
{
    struct word value = find(settings, file, key);
    /* As in botocore, every section has the keys of [DEFAULT]. */
    if (!value.text &&
        find(settings, file, (struct ini_key){key.in_services, key.section, NULL, NULL}).text)
        value = find(settings, file, (struct ini_key){false, "DEFAULT", key.name, key.nested_name});
    char *text = value.length ? settings_format(settings, "%.*s", value.length, value.text) : NULL;
    if (text && strcmp(key.name, "credential_process") != 0) /* those are the shell's */
        text = without_quotes(text);
    return text && *text ? text : NULL;
}

const char *profile_read_file(struct settings *settings, enum profile_file_kind file,
                              const char *profile, const char *name)
{
    bool is_nested = strncmp(name, "s3.", 3) == 0;
    return read_key(
        settings, file,
        (struct ini_key){false, profile, is_nested ? "s3" : name, is_nested ? name + 3 : NULL});
}

const char *profile_read(struct settings *settings, const char *profile, const char *name)
{
    const char *value = profile_read_file(settings, CREDENTIALS_FILE, profile, name);
    return value ? value : profile_read_file(settings, CONFIG_FILE, profile, name);
}

void profile_require(struct settings *settings, const char *profile)
{
    struct ini_key key = {.section = profile};
    if (!find(settings, CREDENTIALS_FILE, key).text && !find(settings, CONFIG_FILE, key).text)
        settings_fail(settings, "neither of AWS's files has the profile '%.100s'", profile);
}

const char *profile_read_service_endpoint(struct settings *settings, const char *service)
{
    const char *section = profile_read(settings, settings->profile->name, "services");
    if (!section)
        return NULL;
    if (!find(settings, CONFIG_FILE, (struct ini_key){true, section, NULL, NULL}).text)
        settings_fail(settings,
                      "the AWS profile '%.100s' has services = %.100s, but the config file has "
                      "no section [services %.100s]",
                      settings->profile->name, section, section);
    const char *endpoint =
        read_key(settings, CONFIG_FILE, (struct ini_key){true, section, service, "endpoint_url"});
    if (!endpoint &&
        find(settings, CONFIG_FILE, (struct ini_key){true, section, "endpoint_url", NULL}).text)
        settings_fail(settings,
                      "the endpoint_url of [services %.100s] must be indented below `%s =`",
                      section, service);
    return endpoint;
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
    profile->was_chosen = strcmp(profile->name, "default") != 0;
    profile->files[CREDENTIALS_FILE] =
        locate_file(settings, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
    profile->files[CONFIG_FILE] = locate_file(settings, "AWS_CONFIG_FILE", "~/.aws/config");
}
