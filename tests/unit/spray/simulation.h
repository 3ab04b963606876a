/* Real engines on the simulated network, with flows whose every byte is checked. */
#ifndef KVF_TESTS_SIMULATION_H
#define KVF_TESTS_SIMULATION_H

#include "network.h"
#include "spray/spray.h"

#define MAX_FLOWS 64
#define SIMULATED_PATHS 64

struct end {
    struct flow *flow;
    unsigned host;
    struct spray_conn *conn;
    uint64_t due_ns;
};

struct rdma_write {
    struct spray_send_request request;
    size_t lengths[4];
    uint64_t address;
    bool is_posted;
};

/* One direction of data between two hosts. */
struct flow {
    struct simulation *simulation;
    struct end sender, receiver;
    uint64_t bytes, queued, arrived;
    uint64_t started_ns, finished_ns;

    uint64_t messages_sent, ordered_sent, ordered_arrived;
    uint8_t *times_arrived; /* of each message */
    size_t message_capacity;

    /* The receiver's memory, by cell. Once a cell's write has completed, nothing may land in it. */
    uint8_t *cell_states;
    struct rdma_write writes[16];
    uint32_t generations[SIMULATED_PATHS]; /* a fence shuts a path's old one */
    uint64_t fences, fences_due[SIMULATED_PATHS / 64];
};

struct workload {
    const char *controller;
    uint32_t message_bytes; /* 0: random lengths, half of them ordered */
    bool uses_writes;       /* RDMA writes in place of messages */
};

struct simulation {
    struct network network;
    struct workload workload;
    struct spray_host *hosts[MAX_HOSTS];
    struct flow flows[MAX_FLOWS];
    size_t flow_count;
    uint64_t duplicates_dropped;
    bool stamps_when_read; /* as on queue pairs, which do not tell when a packet came */
};

struct simulation *simulation_open(struct topology topology, struct workload workload,
                                   uint64_t seed);
void simulation_close(struct simulation *simulation);
/* Between those hosts of the first and second leaf. */
struct flow *simulation_connect(struct simulation *simulation, unsigned from, unsigned to);
void flow_start(struct flow *flow, uint64_t bytes);

/* Returns whether every flow is done and confirmed. It stops there, or after that long. */
bool simulation_run(struct simulation *simulation, uint64_t timeout_ns);
void simulation_idle(struct simulation *simulation, uint64_t ns);

/* Sums over all senders and paths since the last call. */
struct path_traffic simulation_take_traffic(struct simulation *simulation);

/* flow.c: the application at each end. */
extern const struct spray_events flow_events;
void flow_feed(struct flow *flow);
void flow_receive_write(struct flow *flow, const struct datagram *datagram);

#endif
