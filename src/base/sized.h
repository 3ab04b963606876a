/* Structs that begin with their size, as an older or newer caller compiled them. */
#ifndef KVF_BASE_SIZED_H
#define KVF_BASE_SIZED_H

#include <kvferry/kvferry.h>

/* Fills ours, with zeros for what the caller lacks; theirs may be NULL.
 * KVF_ERR_UNSUPPORTED: the caller set a field that this library does not know. */
kvf_status sized_read(void *ours, size_t our_size, const void *theirs);

/* Fills as much as the caller has room for, with zeros for what this library lacks. */
kvf_status sized_write(void *theirs, const void *ours, size_t our_size);

kvf_status check_flags(uint64_t flags, uint64_t known);

#endif
