/* An RDMA card in memory, in place of libibverbs. What its queue pairs send is tampered with. */
#ifndef KVF_TESTS_FUZZ_CARDS_H
#define KVF_TESTS_FUZZ_CARDS_H

#include "fuzz.h"

/* Before each run. Lost RDMA writes make the library renew pairs and check keys. */
void cards_reset(struct tamperer *sends, unsigned writes_to_lose);
size_t cards_count_writes(void);

#endif
