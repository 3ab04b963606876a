/* Peers that come from the store. A thread removes each when its session ends. */
#ifndef KVF_EXCHANGE_FOLLOWER_H
#define KVF_EXCHANGE_FOLLOWER_H

#include "metadata/exchange/store.h"

struct follower;

kvf_status follower_create(const struct store *store, kvf_agent *agent,
                           struct follower **follower_out);

/* Raise the store's cancel_fd, and let all fetches return, first. */
void follower_destroy(struct follower *follower);

/* One attempt; see fetch_attempt. */
kvf_status follower_fetch(struct follower *follower, const char *name, const char *label,
                          bool *is_permanent);

#endif
