/* A simulated two-leaf network in virtual time. The same seed gives the same run.
 *
 *   hosts 0 to N-1 -- leaf ==[ spines ]== leaf -- hosts N to 2N-1 */
#ifndef KVF_TESTS_NETWORK_H
#define KVF_TESTS_NETWORK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_SPINES 16
#define MAX_HOSTS 128
#define US UINT64_C(1000)

/* Rates are in bytes/ns. */
struct topology {
    unsigned hosts_per_leaf, spines;
    double host_rate, spine_rate;
    double queue_bytes;
    double burst_bytes; /* that an idle link passes at once, as a token bucket does */
    uint64_t hop_ns;
    uint64_t host_lag_ns; /* a host reads a packet up to this long after it came */
    uint32_t mtu;
};

/* Chances for each packet that crosses a spine, in either direction. */
struct spine_faults {
    double loss, duplication, reordering;
    uint64_t delay_ns;
    uint32_t mtu; /* 0: the topology's */
    double rate;  /* likewise */
};

struct datagram {
    unsigned from, to, hop, path;
    uint64_t route; /* hashed to pick the spine */
    uint64_t arrived_ns;
    void *end; /* the receiving one */
    uint32_t length, wire_length;
    bool is_write;
    uint32_t immediate, generation;
    uint64_t address;
    uint8_t bytes[];
};

struct event {
    uint64_t at_ns, serial;
    struct datagram *datagram;
};

struct network {
    struct topology topology;
    struct spine_faults faults[MAX_SPINES];
    uint64_t now_ns, random, serial;
    uint64_t sent, overflowed;
    uint64_t spine_bytes[MAX_SPINES];

    double uplink_free[MAX_HOSTS], downlink_free[MAX_HOSTS];
    double spine_free[MAX_SPINES][2][2]; /* by direction and hop */
    uint64_t host_free[MAX_HOSTS];
    struct event *events; /* a heap */
    size_t event_count, event_capacity;
};

/* Takes the datagram, which is from malloc. */
void network_send(struct network *network, struct datagram *datagram);
/* The next one that a host reads by then, or NULL with the clock at that time. The caller frees it.
 */
struct datagram *network_run_until(struct network *network, uint64_t deadline_ns);
void network_close(struct network *network);

#endif
