/* The JSON gateway carries keys and values in base64. */
#ifndef KVF_ETCD_BASE64_H
#define KVF_ETCD_BASE64_H

#include "base/codec.h"

#include <jansson.h>

/* NULL when memory runs out. */
json_t *base64_encode(const void *data, size_t length);

/* Appends. Returns false for anything but a base64 string, or when memory runs out. */
bool base64_decode(const json_t *string, struct writer *bytes);

#endif
