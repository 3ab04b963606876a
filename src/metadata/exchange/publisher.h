/* Our own entries in the store. A thread keeps them alive, and puts them back if they get lost. */
#ifndef KVF_EXCHANGE_PUBLISHER_H
#define KVF_EXCHANGE_PUBLISHER_H

#include "metadata/exchange/store.h"

struct publisher;

kvf_status publisher_create(const struct store *store, kvf_agent *agent,
                            struct publisher **publisher_out);

/* Raise the store's cancel_fd first. */
void publisher_destroy(struct publisher *publisher);

kvf_status publisher_send(struct publisher *publisher, const char *label, struct kvf_bytes blob);
kvf_status publisher_invalidate(struct publisher *publisher);

#endif
