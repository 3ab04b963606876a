/* The handles that more than one file looks into. */
#ifndef KVF_CAPI_HANDLES_H
#define KVF_CAPI_HANDLES_H

#include "nixl_capi.h"
#include "storage.h"

#include <kvferry/exchange.h>
#include <kvferry/kvferry.h>

#include <pthread.h>

struct param {
    char *key;
    char *value;
};

struct capi_params {
    ARRAY(struct param) entries;
};

/* The agent owns its backends' handles, because the Rust crate does not destroy every one that it
 * is given. */
struct capi_backend {
    struct capi_backend *next;
    const char *name; /* static */
    uint32_t mem_types;
    struct capi_params *params;
};

struct notifications {
    struct kvf_notification **items;
    size_t count;
    size_t capacity;
};

struct capi_agent {
    kvf_agent *core;
    kvf_exchange *exchange;
    bool has_telemetry; /* of requests, which NIXL_TELEMETRY_ENABLE=n does not take away */
    pthread_mutex_t backends_lock;
    struct capi_backend *backends;
    pthread_mutex_t inbox_lock;
    struct notifications inbox; /* received, but not by a backend that the caller asked for */
};

struct capi_descs {
    kvf_mem_type type;
    ARRAY(struct kvf_desc) descs;
    ARRAY(char *) names; /* empty, or a path, a key or NULL for each descriptor */
};

static inline const char *const *names_of(const struct capi_descs *list)
{
    return list->names.count ? (const char *const *)list->names.items : NULL;
}

struct bytes {
    void *data;
    size_t length;
};

struct capi_options {
    char *backends; /* names with commas between them, or NULL */
    bool notify;
    bool skip_merge;
    struct bytes message;
    uint64_t message_serial; /* new with each message, so that a repost can skip an old one */
    struct bytes custom;
    char *host;
    uint16_t port;
};

static inline const char *backends_of(const struct capi_options *options)
{
    return options ? options->backends : NULL;
}

/* Whether the options name this backend. */
bool options_include(const struct capi_options *options, const char *backend);

/* NULL if the agent has no such backend. */
struct capi_backend *agent_find_backend(struct capi_agent *agent, const char *name);

#endif
