#ifndef KVF_TESTS_DEVICE_TOY_H
#define KVF_TESTS_DEVICE_TOY_H

#include "device/device.h"

extern const struct device_ops toy_device_ops;

/* The toy's memory. The CPU faults on its addresses, and tests reach its bytes with toy_bytes(). */
#define TOY_BYTES (8 * MIB)
uint64_t toy_memory(void);
/* Returns a host address unchanged. */
void *toy_bytes(uint64_t address);

#endif
