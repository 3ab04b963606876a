/* What the fleet's tests share. Their agents are all in this process, on the route under test. */
#ifndef KVF_TESTS_FLEET_H
#define KVF_TESTS_FLEET_H

#include "support/neighbours.h"
#include "support/setup.h"

extern const struct setup *route; /* set by main() */

/* Makes an agent with one variable set, unless `value` is NULL. */
kvf_agent *agent_with(const char *name, const char *variable, const char *value);
kvf_agent *plain_agent(const char *name);
/* The agent does nothing between calls, as if it were frozen. */
kvf_agent *threadless_agent(const char *name);

/* A request over the whole pool. */
kvf_xfer *make_pool_xfer(const struct neighbours *both, kvf_op op);
/* Moves the whole pool, with a notification. */
kvf_status move_and_notify(const struct neighbours *both, kvf_op op);
void expect_notification(kvf_agent *agent, const char *sender, const void *message, size_t length);
void expect_no_notification(kvf_agent *agent);

size_t heap_bytes(void);

/* Each runs a group of tests, and returns how many failed. */
int test_access(void);
int test_limits(void);
int test_recovery(void);
int test_unauthenticated(void);

#endif
