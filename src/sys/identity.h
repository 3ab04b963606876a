#ifndef KVF_SYS_IDENTITY_H
#define KVF_SYS_IDENTITY_H

#include <kvferry/kvferry.h>

/* Up to 256 unguessable bytes. */
kvf_status random_bytes(void *bytes, size_t length);

/* An unguessable number that is never zero. */
kvf_status random_id(uint64_t *id_out);

/* Equal for processes under one running kernel. Zero where /proc does not say. */
kvf_status host_id(uint64_t *id_out);

/* Equal for threads that share a kernel and a network namespace, and so a loopback interface. */
kvf_status network_id(uint64_t *id_out);

#endif
