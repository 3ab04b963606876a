/* The store that the settings name. */
#ifndef KVF_EXCHANGE_STORE_H
#define KVF_EXCHANGE_STORE_H

#include "metadata/exchange/driver.h"

struct store {
    const struct store_driver *driver; /* NULL when no store is set */
    const char *name;
    struct store_config config;
    uint64_t timeout_ns; /* how long a send or a fetch keeps trying */
    int cancel_fd;
};

/* Touches no network. Call store_destroy() even after a failure. */
kvf_status store_configure(struct store *store);
void store_destroy(struct store *store);

/* Takes text of KVF_MAX_NAME_BYTES at most. */
struct key_part key_part(const char *text);

#endif
