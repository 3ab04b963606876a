/* What the kernel tells in /sys and /proc. Paths are printf formats. */
#ifndef CLI_DOCTOR_KERNEL_H
#define CLI_DOCTOR_KERNEL_H

#include <glob.h>
#include <stdbool.h>

#define PATH_FORMAT __attribute__((format(printf, 1, 2)))

struct line {
    char text[256];
};

/* A file's first line, which is empty if it cannot be read. */
struct line read_line(const char *path, ...) PATH_FORMAT;

/* The number that a file starts with, or -1. */
long long read_number(const char *path, ...) PATH_FORMAT;

/* What follows `key` on the first line of the file that starts with it, without leading blanks. */
struct line read_field(const char *key, const char *path);

bool path_exists(const char *path, ...) PATH_FORMAT;

/* The matches, sorted. The caller calls globfree(). */
glob_t find_paths(const char *pattern, ...) PATH_FORMAT;

/* Only a capability in the first user namespace lifts a limit. */
bool has_capability(unsigned number);

/* Warns if the PCIe link of the device in that folder of /sys has fewer lanes than it could. */
void check_pcie_link(const char *name, const char *folder);

#endif
