/* What a test sets and reads of unix_wire.c. */
#ifndef KVF_TESTS_UNIX_WIRE_H
#define KVF_TESTS_UNIX_WIRE_H

#include <stdatomic.h>

enum unix_wire_fault {
    UNIX_WIRE_WORKS,
    UNIX_WIRE_DROPS_ALL,
    UNIX_WIRE_INITIATOR_CANNOT_OPEN,
    UNIX_WIRE_INITIATOR_CANNOT_CONNECT,
    UNIX_WIRE_TARGET_CANNOT_CONNECT,
};

extern const struct spray_wire_ops unix_wire;
extern _Atomic enum unix_wire_fault unix_wire_fault;
extern atomic_size_t unix_wire_received_bytes;

#endif
