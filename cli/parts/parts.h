/* What this installation lacks, for `kvferry info` and the doctor. */
#ifndef CLI_PARTS_PARTS_H
#define CLI_PARTS_PARTS_H

#include <stddef.h>

/* Calls `tell` for each missing part, and returns their number. It loads UCX. */
size_t list_missing_parts(void (*tell)(const char *part, const char *cure));

#endif
