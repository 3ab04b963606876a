/* The process's budget of descriptors for connections that only add speed. They get a quarter of
 * `ulimit -n` at most, and none of its last eighth, so those that are needed still find one. */
#ifndef KVF_SYS_SPARE_FDS_H
#define KVF_SYS_SPARE_FDS_H

#include <kvferry/kvferry.h>

/* Any thread. `open_fd` is any open descriptor. KVF_ERR_LIMIT: there are not so many to spare. */
kvf_status spare_fds_take(unsigned count, int open_fd);
void spare_fds_return(unsigned count);

/* `ulimit -n`, or the largest number if there is none. */
uint64_t descriptor_limit(void);

#endif
