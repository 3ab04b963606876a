/* Requests to a peer's listener, each on a connection of its own. `secret` may be NULL. */
#ifndef KVF_EXCHANGE_CLIENT_H
#define KVF_EXCHANGE_CLIENT_H

#include "metadata/exchange/tcp_client.h"

kvf_status client_send(const struct host_port *listener, const char *secret, struct kvf_bytes blob);
kvf_status client_fetch(const struct host_port *listener, const char *secret, int cancel_fd,
                        uint64_t timeout_ns, struct writer *blob);
kvf_status client_invalidate(const struct host_port *listener, const char *secret,
                             const kvf_agent *agent);

#endif
