/* What a key-value store must offer. etcd's driver is a separate shared object.
 *
 * An agent's entries belong to a session, which lasts from its first send until it invalidates.
 * A random token names the session, and a marker in the store holds it. Peers keep the agent for as
 * long as the marker has the token that they fetched under. A store that has lost its data gets the
 * same token back, so a restart looks different from an invalidation.
 */
#ifndef KVF_EXCHANGE_DRIVER_H
#define KVF_EXCHANGE_DRIVER_H

#include "base/codec.h"

/* Changes with the structs below. */
#define ETCD_DRIVER_SYMBOL "kvf_etcd_driver_3"

/* How long a watch may be silent before it checks that the store is still there. */
#define WATCH_QUIET_NS (10 * SECOND)

/* No session has this token, since etcd's lease IDs are signed. */
#define ANY_TOKEN UINT64_MAX

/* An agent's name or a label as it stands in a key: '/' and '%' are percent-encoded. */
struct key_part {
    char text[3 * KVF_MAX_NAME_BYTES + 1];
};

struct store_config {
    char *endpoints;
    char *prefix; /* NULL for the default */
    uint64_t lease_s;
    uint64_t timeout_ns; /* for one request */
    /* For etcd, and NULL where they are not set. The last three are the paths of PEM files. */
    char *user, *password, *ca_file, *cert_file, *key_file;
};

/* One thread at a time uses a connection. It reaches the store when needed, and again after a
 * failure. KVF_ERR_DISCONNECTED means that trying again may help. */
struct store_driver {
    /* With transactions, both kinds of erasing do nothing unless the marker still has `token`, and
     * erase_marker() erases all the agent's entries too. */
    bool has_transactions;

    /* Checks the configuration, which outlives the connection. Once cancel_fd, which may be -1, is
     * readable, calls give KVF_ERR_CANCELED. */
    kvf_status (*open)(const struct store_config *config, int cancel_fd, void **connection_out);
    void (*close)(void *connection);

    /* The token is zero when there is no marker. */
    kvf_status (*read_marker)(void *connection, const char *agent, uint64_t *token_out);
    kvf_status (*write_marker)(void *connection, const char *agent, uint64_t token);
    /* Erasing a marker also notifies the watches. */
    kvf_status (*erase_marker)(void *connection, const char *agent, uint64_t token);
    /* Keeps a session from expiring. NULL where none does. */
    kvf_status (*renew)(void *connection, uint64_t token);

    /* Leaves the blob empty when there is no such entry. */
    kvf_status (*read)(void *connection, const char *agent, const char *label, struct writer *blob);
    kvf_status (*write)(void *connection, const char *agent, const char *label, uint64_t token,
                        struct kvf_bytes blob);
    kvf_status (*erase)(void *connection, const char *agent, const char *label, uint64_t token);

    /* From its return on, next_erased() reports each marker that is erased, or fails. */
    kvf_status (*watch)(void *connection);
    /* KVF_IN_PROGRESS: nothing yet. It returns that by the deadline, or when wake_fd is readable.
     */
    kvf_status (*next_erased)(void *connection, int wake_fd, uint64_t deadline,
                              struct key_part *agent_out);
};

extern const struct store_driver tcpstore_driver;
KVF_API extern const struct store_driver kvf_etcd_driver_3; /* in the module */

#endif
