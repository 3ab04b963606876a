/* RDMA NICs in memory, in place of libibverbs, named memory0 and up. Each gives a new queue pair
 * its lowest free number. */
#ifndef KVF_TESTS_FUZZ_FAKE_NICS_H
#define KVF_TESTS_FUZZ_FAKE_NICS_H

#include <stddef.h>

#define MAX_FAKE_NICS 3

struct fake_nic_plan {
    unsigned count;
    unsigned unreachable;    /* a mask of NICs that no queue pair can be connected to or from */
    unsigned writes_to_lose; /* lost RDMA writes make the library replace QPs and check keys */
    struct tamperer *sends;  /* NULL: they arrive as they were sent */
};

void fake_nics_reset(struct fake_nic_plan wanted); /* before each run */
size_t fake_nics_count_writes(void);
size_t fake_nics_count_failed_connections(void);
size_t fake_nics_count_connected_pairs(unsigned nic);

#endif
