#ifndef KVF_CORE_DEVICES_H
#define KVF_CORE_DEVICES_H

#include "device/device.h"

/* Ends with NULL. */
extern const struct device_ops *const device_kinds[];

#endif
