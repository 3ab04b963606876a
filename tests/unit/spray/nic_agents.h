/* Two agents on simulated NICs. They have no threads and time is virtual, so each test decides what
 * crosses what. */
#ifndef KVF_TESTS_UNIT_SPRAY_NIC_AGENTS_H
#define KVF_TESTS_UNIT_SPRAY_NIC_AGENTS_H

#include "../../fuzz/fake_nics.h"
#include "support/testing.h"

#define BLOCK 512 /* so that a window holds more writes than a worker handles in one turn */
#define POOL (128 * KIB)

extern kvf_agent *initiator, *target;

/* With up to four parameters, and no memory. */
kvf_agent *open_agent(const char *name, const struct kvf_param *params);
int close_agents(void **state);

/* The NICs refuse a write to a region's first byte, so a pool has one before it. */
struct pool {
    uint8_t guard, bytes[POOL];
};
void register_pool(kvf_agent *agent, struct pool *pool);

kvf_xfer *start_between(kvf_op op, struct pool *ours, struct pool *theirs);
kvf_status finish(kvf_xfer *xfer, bool target_runs); /* and destroys it */
void expect_move_between(kvf_op op, struct pool *ours, struct pool *theirs);
const char *last_route_reason(void);

#endif
