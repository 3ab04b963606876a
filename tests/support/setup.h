/* The ways to connect two agents, and the route that each must give. */
#ifndef KVF_TESTS_SETUP_H
#define KVF_TESTS_SETUP_H

#include "support/pool.h"

enum end {
    HERE, /* the initiator */
    THERE
};

struct setup {
    const char *name;
    const char *backend;
    kvf_route small_route, large_route; /* for host memory */
    const char *reason;                 /* part of the route's reason */
    uint32_t agent_flags;
    enum pool_kind memory[2];
    bool cuda_ipc;
    bool gpudirect;   /* the NIC reaches VRAM, as under guest/gpudirect.sh */
    bool may_use_rma; /* KVF_ROUTE_DIRECT passes in place of the routes above */
    bool many_cpus[2];
    bool on_hip[2]; /* that end's process uses the fake HIP, not CUDA */
    struct kvf_param params[4];
};

/* With DRAM at both ends, or here where the other is storage. */
const struct setup *setup_named(const char *name);
/* For any backend that loads, with its default options. NULL if none has that name. */
const struct setup *setup_for_backend(const char *name);
/* From text such as "pinned-vram" or "hip_vram-vram", which also chooses this process's GPU.
 * Returns false if that names no pair. */
bool setup_choose_memory(struct setup *setup, const char *names);
void setup_name_memory(const struct setup *setup, enum end first, char *names, size_t capacity);
kvf_agent *setup_agent(const struct setup *setup, const char *name, int64_t stall_timeout_ms);

static inline kvf_mem_type setup_type(const struct setup *setup, enum end end)
{
    return pool_type(setup->memory[end]);
}

static inline bool setup_is_storage(const struct setup *setup)
{
    return pool_is_stored(setup->memory[THERE]);
}

static inline bool setup_has_vram(const struct setup *setup)
{
    return setup_type(setup, HERE) == KVF_MEM_VRAM || setup_type(setup, THERE) == KVF_MEM_VRAM;
}

/* One that the other end can map. */
static inline bool setup_has_allocation(const struct setup *setup)
{
    return setup->small_route == KVF_ROUTE_SHARED_MEMORY && !setup_has_vram(setup) &&
           (setup->memory[HERE] == POOL_ALLOCATED || setup->memory[THERE] == POOL_ALLOCATED);
}

/* Whether the initiator maps the target's pool. */
bool setup_maps_target(const struct setup *setup);
void setup_expect_route(const struct setup *setup, kvf_xfer *xfer, size_t longest_block);

#endif
