/* Finding NVIDIA's NIXL at the other end of a listener's connection. */
#ifndef KVF_EXCHANGE_NVIDIA_PEER_H
#define KVF_EXCHANGE_NVIDIA_PEER_H

#include "metadata/exchange/session.h"
#include "metadata/exchange/tcp_client.h"

kvf_status fail_nvidia_listener(const struct tcp_client *tcp);

/* Call it after a request that NIXL would not answer. If the listener stays silent for a while,
 * this finds out whose it is. KVF_ERR_MISMATCH: NVIDIA's. The request's deadline stays as it is. */
kvf_status rule_out_nvidia_listener(const struct tcp_client *tcp);

/* Warns, and returns true, if the request that has just arrived is one of NVIDIA's NIXL. */
bool warn_of_nvidia_client(const struct session *session);

#endif
