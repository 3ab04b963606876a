/* Who talks to whom. A flow joins one device of the initiators to one of the targets, and has a
 * buffer at each end. In every scheme there is a flow for each device of the side that has more,
 * and both sides deal the flows to their devices and processes in equal runs. */
#ifndef CLI_BENCH_TOPOLOGY_H
#define CLI_BENCH_TOPOLOGY_H

#include "bench/flags.h"
#include "bench/util.h"

static inline uint64_t flow_count(const struct flags *flags)
{
    return larger(flags->num_initiator_dev, flags->num_target_dev);
}

static inline uint64_t device_count(const struct flags *flags, enum role role)
{
    return role == INITIATOR ? flags->num_initiator_dev : flags->num_target_dev;
}

static inline uint64_t device_of(const struct flags *flags, enum role role, uint64_t flow)
{
    return flow * device_count(flags, role) / flow_count(flags);
}

/* Ranks count the initiators first. */
static inline uint64_t process_count(const struct flags *flags, enum role role)
{
    return flags->has_process_per_device ? device_count(flags, role) : 1;
}

static inline uint64_t rank_count(const struct flags *flags)
{
    return process_count(flags, INITIATOR) + process_count(flags, TARGET);
}

static inline enum role role_of(const struct flags *flags, uint64_t rank)
{
    return rank < process_count(flags, INITIATOR) ? INITIATOR : TARGET;
}

static inline const char *role_name(enum role role)
{
    return role == INITIATOR ? "initiator" : "target";
}

static inline uint64_t flows_per_process(const struct flags *flags, enum role role)
{
    return flow_count(flags) / process_count(flags, role);
}

static inline uint64_t first_flow_of(const struct flags *flags, uint64_t rank)
{
    enum role role = role_of(flags, rank);
    uint64_t index = role == INITIATOR ? rank : rank - process_count(flags, INITIATOR);
    return index * flows_per_process(flags, role);
}

/* One request covers all the flows between two processes. */
static inline uint64_t flows_per_request(const struct flags *flags)
{
    return flags->has_process_per_device ? 1 : flow_count(flags);
}

static inline uint64_t peer_count(const struct flags *flags, enum role role)
{
    return flows_per_process(flags, role) / flows_per_request(flags);
}

#endif
