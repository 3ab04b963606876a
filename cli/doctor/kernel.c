#include "doctor/kernel.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text_file.h"
#include "doctor/findings.h"

#define EXPAND_PATH(name, format)                                                                  \
    char name[PATH_MAX];                                                                           \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    vsnprintf(name, sizeof(name), format, arguments);                                              \
    va_end(arguments)

struct line read_field(const char *key, const char *path)
{
    struct line found = {""};
    char text[16 << 10];
    read_text_file(text, sizeof text, "%s", path);
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        line += strlen(key);
        snprintf(found.text, sizeof found.text, "%.*s", (int)sizeof found.text - 1,
                 line + strspn(line, " \t"));
        break;
    }
    return found;
}

struct line read_line(const char *path, ...)
{
    EXPAND_PATH(expanded, path);
    return read_field("", expanded);
}

long long read_number(const char *path, ...)
{
    EXPAND_PATH(expanded, path);
    struct line line = read_field("", expanded);
    char *end;
    long long number = strtoll(line.text, &end, 0);
    return end == line.text ? -1 : number;
}

bool path_exists(const char *path, ...)
{
    EXPAND_PATH(expanded, path);
    return access(expanded, F_OK) == 0;
}

glob_t find_paths(const char *pattern, ...)
{
    EXPAND_PATH(expanded, pattern);
    glob_t paths = {0};
    glob(expanded, 0, NULL, &paths);
    return paths;
}

bool has_capability(unsigned number)
{
    struct line effective = read_field("CapEff:", "/proc/self/status");
    struct line users = read_line("/proc/self/uid_map");
    bool is_first_namespace = !*users.text || strstr(users.text, " 4294967295");
    return is_first_namespace && (strtoull(effective.text, NULL, 16) >> number & 1);
}

/* The speed is not judged, since an idle GPU lowers it. */
void check_pcie_link(const char *name, const char *folder)
{
    long long lanes = read_number("%s/current_link_width", folder);
    long long max_lanes = read_number("%s/max_link_width", folder);
    /* A virtual function tells 0, and an unknown width is 255. */
    if (lanes > 0 && lanes < max_lanes && max_lanes <= 32) {
        report(WARNING, "%s has a PCIe link of x%lld, and could have x%lld", name, lanes,
               max_lanes);
        advise("Reseat it, or move it to a slot with all lanes");
    }
}
