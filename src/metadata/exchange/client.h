/* Requests to a peer's listener, each on a connection of its own. `secret` may be NULL. */
#ifndef KVF_EXCHANGE_CLIENT_H
#define KVF_EXCHANGE_CLIENT_H

#include "metadata/exchange/wire.h"

kvf_status client_send(const struct endpoint *listener, const char *secret, struct kvf_bytes blob);
kvf_status client_fetch(const struct endpoint *listener, const char *secret, int cancel_fd,
                        struct writer *blob);
kvf_status client_invalidate(const struct endpoint *listener, const char *secret,
                             const kvf_agent *agent);

#endif
