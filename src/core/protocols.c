/* The protocols, best first, and the filters, in the order in which they encode. */
#include "core/agent.h"

extern const struct proto_ops one_copy_proto, one_copy_target_proto, mapped_proto, rma_proto,
    packed_proto, rma_small_proto, packed_shared_proto, frames_proto, packed_target_proto,
    frames_target_proto;

const struct proto_ops *const protocols[] = {
    &one_copy_proto,
    &mapped_proto,
    &rma_proto,
    &packed_proto,
    &rma_small_proto,
    &packed_shared_proto,
    &frames_proto,
    /* These only serve peers. */
    &one_copy_target_proto,
    &packed_target_proto,
    &frames_target_proto,
    NULL,
};

const struct filter_ops *const filters[] = {
    NULL,
};
