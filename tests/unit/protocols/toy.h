#ifndef KVF_TESTS_TOY_PROTOCOL_H
#define KVF_TESTS_TOY_PROTOCOL_H

#include "conn/agent.h"

#define CAPABILITY_TOY_PROTOCOL (UINT64_C(1) << 61)
#define CAPABILITY_CHECKSUM (UINT64_C(1) << 62)
#define CAPABILITY_MASK (UINT64_C(1) << 63)

extern const struct proto_ops toy_proto;
extern const struct filter_ops checksum_filter, mask_filter;

extern uint64_t toy_min_block; /* set by the test */
extern atomic_size_t toy_open_conns;

#endif
