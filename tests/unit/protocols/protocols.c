/* Replaces src/core/protocols.c, with more rows. */
#include "core/agent.h"
#include "toy.h"

extern const struct proto_ops one_copy_proto, mapped_proto, rma_proto, frames_proto,
    frames_target_proto;

const struct proto_ops *const protocols[] = {
    &toy_proto,    &one_copy_proto,      &mapped_proto, &rma_proto,
    &frames_proto, &frames_target_proto, NULL,
};

const struct filter_ops *const filters[] = {&checksum_filter, &mask_filter, NULL};
