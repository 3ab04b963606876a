/* Stands in for libfabric, with one provider that keeps the rules of EFA's datagram endpoints: the
 * strictest of versions 1.17 and 2.6. It aborts when one is broken. Link with
 * --wrap=libfabric_load. Packets reach the endpoints of this process. */
#ifndef KVF_TESTS_FAKE_EFA_H
#define KVF_TESTS_FAKE_EFA_H

#include <stdatomic.h>
#include <stddef.h>

#define FAKE_EFA_MTU 8928
#define FAKE_EFA_MAX_ENDPOINTS 32

enum fake_nic_fault {
    FAKE_NIC_WORKS,
    FAKE_NIC_DROPS,          /* what it sends */
    FAKE_NIC_FAILS_SENDS,    /* in their completions */
    FAKE_NIC_HANGS,          /* its sends never complete */
    FAKE_NIC_HAS_NO_ADDRESS, /* no address vector takes its GID */
    FAKE_NIC_FAULTS
};

struct fake_efa {
    unsigned nics; /* named rdmap0 and so on */
    _Atomic enum fake_nic_fault first_nics_fault;
    atomic_int calls_until_failure; /* of those that open something; 0 for none to fail */

    atomic_uint loads, polls, open_objects, addresses;
    atomic_uint opened_nics;    /* a mask */
    atomic_uint endpoint_pairs; /* that have carried a packet, in either direction */
    atomic_size_t longest_packet;
};

extern struct fake_efa fake_efa;

/* Only while nothing is open. */
void fake_efa_reset(unsigned nics);
/* Delivers a packet to every endpoint. */
void fake_efa_broadcast(const void *packet, size_t length);

#endif
