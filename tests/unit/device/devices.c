/* Replaces src/core/devices.c, with one more row. */
#include "core/devices.h"

#include "toy.h"

extern const struct device_ops cuda_device_ops;

const struct device_ops *const device_kinds[] = {
    &cuda_device_ops,
    &toy_device_ops,
    NULL,
};
