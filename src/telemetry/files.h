/* The directories and mapped files that exporters write. */
#ifndef KVF_TELEMETRY_FILES_H
#define KVF_TELEMETRY_FILES_H

#include <kvferry/kvferry.h>

#include <sys/types.h>

/* Creates it, and those above it, where they are missing. */
kvf_status directory_open(const char *path, mode_t mode, int *fd_out);

/* Allocates the file first, since a full disk would otherwise show as SIGBUS. A forked child does
 * not get the mapping. NULL, with errno set, on failure. */
void *file_map(int fd, size_t bytes);

#endif
