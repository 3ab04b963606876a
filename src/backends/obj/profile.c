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

static const char *profile_name(void)
{
    const char *name = secure_getenv("AWS_PROFILE");
    if (!name || !*name)
        name = secure_getenv("AWS_DEFAULT_PROFILE");
    return name && *name ? name : "default";
}

/* The config file writes "[profile name]" where the other has "[name]". */
static bool is_our_section(char *heading)
{
    char *end = strchr(heading, ']');
    if (!end)
        return false;
    *end = '\0';
    heading = trim(heading + 1);
    if (strncmp(heading, "profile", 7) == 0 && is_blank(heading[7]))
        heading = trim(heading + 7);
    return strcmp(heading, profile_name()) == 0;
}

static kvf_status search(FILE *file, const char *name, char **value_out)
{
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    kvf_status status = KVF_OK;
    char *line = NULL;
    size_t capacity = 0;
    size_t nesting_indent = SIZE_MAX; /* a name without a value starts a table of a service's own */
    for (bool is_ours = false; !status && !*value_out && getline(&line, &capacity, file) >= 0;) {
        if (strncmp(line, byte_order_mark, 3) == 0)
            memset(line, ' ', 3);
        size_t indent = strspn(line, " \t");
        char *text = trim(line);
        char *sign = strchr(text, '=');
        if (*text == '[') {
            is_ours = is_our_section(text);
            nesting_indent = SIZE_MAX;
        }
        if (!is_ours || !sign || strchr("[#;", *text) || indent > nesting_indent)
            continue;
        *sign = '\0';
        char *value = trim(sign + 1);
        nesting_indent = *value ? SIZE_MAX : indent;
        if (*value && strcasecmp(trim(text), name) == 0) {
            *value_out = strdup(value);
            status = *value_out ? KVF_OK : FAIL_NO_MEMORY("a setting");
        }
    }
    if (line)
        sodium_memzero(line, capacity);
    free(line);
    return status;
}

static kvf_status search_file(const char *variable, const char *usual, const char *name,
                              char **value_out)
{
    char path[PATH_MAX];
    const char *chosen = secure_getenv(variable);
    const char *home = secure_getenv("HOME");
    if (!chosen || !*chosen)
        chosen = usual;
    bool is_at_home = strncmp(chosen, "~/", 2) == 0;
    if (is_at_home && !home)
        return KVF_OK;
    snprintf(path, sizeof path, "%s%s", is_at_home ? home : "", chosen + is_at_home);
    FILE *file = fopen(path, "re");
    if (!file && (errno == ENOENT || errno == ENOTDIR || (errno == EACCES && chosen == usual)))
        return KVF_OK;
    if (!file)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot read %.300s: %s", path, errno_text(errno));
    kvf_status status = search(file, name, value_out);
    fclose(file);
    return status;
}

kvf_status profile_read(const char *name, char **value_out)
{
    *value_out = NULL;
    kvf_status status =
        search_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name, value_out);
    if (status || *value_out)
        return status;
    return search_file("AWS_CONFIG_FILE", "~/.aws/config", name, value_out);
}
