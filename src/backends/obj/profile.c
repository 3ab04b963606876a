/* AWS's shared credentials and config files. */
#include "backends/obj/obj.h"

#include <limits.h>
#include <sodium.h>
#include <stdlib.h>

static bool is_blank(char letter)
{
    return letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n';
}

static char *trim(char *text)
{
    while (is_blank(*text))
        text++;
    char *end = text;
    for (char *at = text; *at; at++)
        end = is_blank(*at) ? end : at + 1;
    *end = '\0';
    return text;
}

/* The config file writes "[profile name]" where the other has "[name]". */
static bool is_our_section(char *heading, const char *section)
{
    char *end = strchr(heading, ']');
    if (!end)
        return false;
    *end = '\0';
    heading = trim(heading + 1);
    if (strncmp(heading, "profile", 7) == 0 && is_blank(heading[7]))
        heading = trim(heading + 7);
    return strcmp(heading, section) == 0;
}

static kvf_status search(FILE *file, const char *section, const char *const *names, size_t count,
                         char **values)
{
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    kvf_status status = KVF_OK;
    char *line = NULL;
    size_t capacity = 0;
    size_t nesting_indent = SIZE_MAX; /* a name without a value starts a table of a service's own */
    for (bool is_ours = false; !status && getline(&line, &capacity, file) >= 0;) {
        if (strncmp(line, byte_order_mark, 3) == 0)
            memset(line, ' ', 3);
        size_t indent = strspn(line, " \t");
        char *text = trim(line);
        char *sign = strchr(text, '=');
        if (*text == '[') {
            is_ours = is_our_section(text, section);
            nesting_indent = SIZE_MAX;
        }
        if (!is_ours || !sign || strchr("[#;", *text) || indent > nesting_indent)
            continue;
        *sign = '\0';
        char *value = trim(sign + 1);
        nesting_indent = *value ? SIZE_MAX : indent;
        for (size_t i = 0; i < count; i++) {
            if (!values[i] && strcasecmp(trim(text), names[i]) == 0)
                status = setting_keep(value, &values[i]);
        }
    }
    if (line)
        sodium_memzero(line, capacity);
    free(line);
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
    kvf_status status = search(file, profile->name, names, count, values);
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
