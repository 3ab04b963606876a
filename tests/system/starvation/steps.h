/* An application's set-up, from nothing to its first transfer, in steps that can be repeated. */
#ifndef KVF_TESTS_STEPS_H
#define KVF_TESTS_STEPS_H

#include "support/testing.h"

#include <kvferry/exchange.h>

#define MEMORY_BYTES (64 * KIB)

struct plan {
    const char *name, *backend;
    kvf_route route;
    uint32_t agent_flags;
    bool uses_store;
    bool uses_listener;
    const char *exporter;
    const char *object;        /* the key of an object that takes the file's place */
    const char *first_faulted; /* a step; other plans cover those before it */
    struct kvf_param params[2];
};

struct side {
    kvf_agent *agent;
    kvf_exchange *exchange;
    kvf_list *list;
    unsigned char memory[MEMORY_BYTES];
};

struct application {
    const struct plan *plan;
    struct side initiator, target; /* with storage, the target has no agent */
    char file[64];
    void *blob;
    size_t blob_length;
    kvf_xfer *xfer;
};

struct step {
    const char *name;
    kvf_status (*take)(struct application *application, struct side *side);
    bool on_target;
    bool involves_target; /* which may be the one that fails, and can then only hang up */
};

/* The lists of steps end with a NULL name. */
const struct step *steps_of(const struct plan *plan);

/* Gives the plan's object these contents. */
void object_store(const struct plan *plan, unsigned char contents[MEMORY_BYTES]);

void application_close(struct application *application);

#endif
