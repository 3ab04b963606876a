/* Recognising NVIDIA's NIXL, which shares our listener's frames and our stores' keys. */
#ifndef KVF_METADATA_NVIDIA_H
#define KVF_METADATA_NVIDIA_H

#include "base/codec.h"

#define NVIDIA_MAGIC "nixlSerDes|"
#define NVIDIA_MAGIC_BYTES (sizeof NVIDIA_MAGIC - 1)
#define NVIDIA_CURE "Both ends must run kvferry: install it there, and set KVFERRY_REPLACE_NIXL=1"

static inline bool is_nvidia_blob(const void *data, size_t length)
{
    return length >= NVIDIA_MAGIC_BYTES && memcmp(data, NVIDIA_MAGIC, NVIDIA_MAGIC_BYTES) == 0;
}

#endif
