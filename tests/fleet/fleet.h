/* What the fleet's tests share. Their agents are all in this process, on the route under test. */
#ifndef KVF_TESTS_FLEET_H
#define KVF_TESTS_FLEET_H

#include "support/neighbours.h"
#include "support/setup.h"

#define eventually(condition)                                                                      \
    for (int waited_ms = 0; !(condition); waited_ms += 2, sleep_ms(2))                             \
    (waited_ms < PATIENCE_MS ? (void)0 : give_up(#condition, __FILE__, __LINE__))

extern const struct setup *route; /* set by main() */

/* With one variable set while it is made, unless `value` is NULL. */
kvf_agent *agent_with(const char *name, const char *variable, const char *value);
kvf_agent *plain_agent(const char *name);
/* It does nothing between calls, as if it were frozen. */
kvf_agent *threadless_agent(const char *name);

/* All of the pool. */
kvf_xfer *make_pool_xfer(const struct neighbours *both, kvf_op op);
/* Runs that with a notification, and destroys it. */
kvf_status move_and_notify(const struct neighbours *both, kvf_op op);
void expect_notification(kvf_agent *agent, const char *sender, const void *message, size_t length);
void expect_no_notification(kvf_agent *agent);

size_t heap_bytes(void);
size_t open_descriptors(void);

/* Each runs a group of tests, and returns how many failed. */
int test_access(void);
int test_limits(void);
int test_recovery(void);
int test_strangers(void);

#endif
