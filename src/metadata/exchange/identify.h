#ifndef KVF_EXCHANGE_IDENTIFY_H
#define KVF_EXCHANGE_IDENTIFY_H

#include <kvferry/backend.h>

/* Checks that the blob is sound, and that it describes `peer`; if not, KVF_ERR_NOT_FOUND. */
kvf_status identify_blob(struct kvf_bytes encoded, const char *peer, uint64_t *instance_out);

#endif
