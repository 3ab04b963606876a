/* Agents, made through the wrapper alone. */
#ifndef KVF_TESTS_CAPI_SIDE_H
#define KVF_TESTS_CAPI_SIDE_H

#include "library.h"

#define BLOCK ((size_t)4096)
#define BLOCKS 256
#define SIDE_BYTES (BLOCKS * BLOCK)

struct side {
    const char *name;
    struct capi_agent *agent;
    struct capi_backend *backend;
    struct capi_descs *regions;
    char *memory; /* registered, and random */
};

/* The initiator knows the target, and has telemetry. */
struct sides {
    struct side initiator;
    struct side target;
};

extern const char *backend_under_test;

int sides_set_up(void **state);
int sides_tear_down(void **state);
#define WITH_SIDES(test) cmocka_unit_test_setup_teardown(test, sides_set_up, sides_tear_down)

void side_open(struct side *side, const char *name, struct capi_config config);
void side_close(struct side *side);
void side_learn(struct side *side, const struct side *peer);
struct capi_backend *add_backend(struct capi_agent *agent, const char *name);

/* `count` blocks, from the first on. */
struct capi_descs *blocks_of(const struct side *side, size_t count);
struct capi_options *options_with_message(const void *message, size_t length);
struct capi_request *create_request(const struct sides *sides, capi_op op, size_t blocks,
                                    const struct capi_options *options);
capi_status await_request(struct capi_agent *agent, struct capi_request *request);
void run_request(struct capi_agent *agent, struct capi_request *request,
                 const struct capi_options *options);
void drop_request(struct capi_agent *agent, struct capi_request *request);

/* Adds to the map until it holds exactly `count` messages from the sender. */
void await_messages(struct capi_agent *agent, struct capi_notifs *map, const char *sender,
                    size_t count, const struct capi_options *options);
void expect_message(const struct capi_notifs *map, const char *sender, size_t index,
                    const void *wanted, size_t wanted_length);

#endif
