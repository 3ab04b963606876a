/* Makes sure that touching mapped memory cannot raise SIGBUS. */
#ifndef KVF_SYS_BACKING_H
#define KVF_SYS_BACKING_H

#include "sys/pages.h"

#include <kvferry/kvferry.h>

/* Has the file system allocate the holes of mapped files in the range, for reading or, if `write`,
 * for writing too. It leaves anonymous memory alone, and reads in no file that is only to be read.
 * `access` is what probe_pages() said, and is lowered to that of the range's weakest mapping.
 * KVF_ERR_INVALID: the range passes a file's end, or its file system has no room. */
kvf_status reserve_backing(uint64_t address, uint64_t length, bool write, enum page_access *access);

#endif
