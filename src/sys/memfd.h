/* Nameless memory that one process creates, and passes to another as a descriptor. */
#ifndef KVF_SYS_MEMFD_H
#define KVF_SYS_MEMFD_H

#include <kvferry/kvferry.h>

/* The caller closes the descriptor. */
kvf_status memfd_open(size_t bytes, int *fd_out);

/* Maps one of that length, which may come from a peer. A forked child does not get the mapping. */
kvf_status memfd_map(int fd, size_t bytes, void **memory_out);

/* Tells a memfd from all others. 0 for a bad descriptor, and for a file with holes, which would be
 * filled at the cost of whoever maps it. */
uint64_t memfd_identify(int fd);

/* Fills in the page tables of a part of a mapping, so that copies do not fault. */
void memfd_populate(void *start, size_t bytes);

#endif
