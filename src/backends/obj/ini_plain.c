/* Stands in for AWS's profile reader in a build without it, so that plain keys and endpoints in
 * ~/.aws serve there too. */
#include "backends/obj/ini.h"

#include <string.h>

const bool has_aws_auth = false;

kvf_status ini_open(const char *text, struct ini **ini_out)
{
    *ini_out = (struct ini *)text;
    return KVF_OK;
}

void ini_close(struct ini *ini)
{
    (void)ini;
}

/* Returns what follows the three texts at the start of the line, or NULL. */
static const char *after(const char *line, const char *before, const char *name, const char *end)
{
    const char *const parts[] = {before, name, end};
    for (size_t i = 0; line && i < 3; i++)
        line = strncmp(line, parts[i], strlen(parts[i])) == 0 ? line + strlen(parts[i]) : NULL;
    return line;
}

kvf_status ini_find(struct ini *ini, struct ini_key key, struct word *value_out)
{
    const char *found = NULL;
    bool in_section = false;
    bool in_key = false;
    for (const char *line = (const char *)ini; *line; line = strchr(line, '\n') + 1) {
        if (*line == '[')
            in_section =
                after(line, key.in_services ? "[services " : "[profile ", key.section, "]");
        if (!in_section)
            continue;
        const char *value = key.name ? after(line, "", key.name, " =") : "";
        in_key = *line == ' ' ? in_key : value != NULL;
        if (key.nested_name)
            value = in_key ? after(line, " ", key.nested_name, " =") : NULL;
        found = value ? value : found;
    }
    *value_out = (struct word){found, found ? (int)strcspn(found, "\n") : 0};
    return KVF_OK;
}
