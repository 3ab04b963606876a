/* RDMA NICs in memory, in place of libibverbs, named memory0 and up. Each gives a new queue pair
 * its lowest free number. */
#ifndef KVF_TESTS_FUZZ_FAKE_NICS_H
#define KVF_TESTS_FUZZ_FAKE_NICS_H

#include <infiniband/verbs.h>
#include <stdbool.h>

#define MAX_FAKE_NICS 32

struct fake_nic_plan {
    unsigned count;
    unsigned unreachable;     /* a mask of NICs that no queue pair can be connected to or from */
    unsigned writes_to_lose;  /* lost RDMA writes make the library replace QPs and check keys */
    struct tamperer *sends;   /* NULL: they arrive as they were sent */
    const char *const *names; /* NULL, or in place of the usual ones */
    bool is_roce;
    uint8_t lmc; /* up to 2 */
};

/* What the NICs have seen since the reset. */
struct fake_nic_use {
    uint32_t senders, receivers; /* masks of the NICs of RDMA writes that landed */
    uint32_t with_queues;        /* a mask of those that got a completion channel */
    uint8_t lids[MAX_FAKE_NICS]; /* for each, a mask of its LIDs that a write went to */
    struct ibv_ah_attr last_route;
    size_t relaxed_regions, strict_regions;
};
extern struct fake_nic_use fake_nic_use;

void fake_nics_reset(struct fake_nic_plan wanted); /* before each run */
void fake_nics_cut(uint32_t nics); /* from now on they are unreachable, and carry nothing */
void fake_nics_refuse_memory(uint32_t nics); /* from now on they register none */
size_t fake_nics_count_writes(void);
size_t fake_nics_count_failed_connections(void);
size_t fake_nics_count_connected_pairs(unsigned nic);

#endif
