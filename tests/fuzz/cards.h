/* RDMA cards in memory, in place of libibverbs, named memory0 and up. Each gives a new queue pair
 * its lowest free number. */
#ifndef KVF_TESTS_FUZZ_CARDS_H
#define KVF_TESTS_FUZZ_CARDS_H

#include <stddef.h>

#define MOST_SIMULATED_CARDS 3

struct card_plan {
    unsigned count;
    unsigned unreachable;    /* a mask of cards that no queue pair can be connected to or from */
    unsigned writes_to_lose; /* lost RDMA writes make the library renew pairs and check keys */
    struct tamperer *sends;  /* NULL: they arrive as they were sent */
};

void cards_reset(struct card_plan wanted); /* before each run */
size_t cards_count_writes(void);
size_t cards_count_failed_connections(void);
size_t cards_count_connected_pairs(unsigned card);

#endif
