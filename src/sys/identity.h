#ifndef KVF_SYS_IDENTITY_H
#define KVF_SYS_IDENTITY_H

#include <kvferry/kvferry.h>

/* An unguessable number that is never zero. */
kvf_status random_id(uint64_t *id_out);

/* Equal for processes under one running kernel. Zero where /proc does not say. */
uint64_t host_id(void);

/* Equal for threads that also share a network namespace, and so a loopback interface. */
uint64_t network_id(void);

#endif
