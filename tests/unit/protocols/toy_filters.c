/* Two filters that do not commute: one appends a checksum, and the other masks every byte. */
#include "base/codec.h"
#include "base/error.h"
#include "toy.h"

#include <stdlib.h>

static kvf_status append_checksum(void *state, uint64_t sequence, struct kvf_bytes in,
                                  struct span *out)
{
    (void)state;
    if (out->length < in.length + sizeof(uint64_t))
        return KVF_FAIL(KVF_ERR_LIMIT, "no room for the checksum");
    memcpy(out->data, in.data, in.length);
    store_u64(out->data + in.length, checksum(in.data, in.length) + sequence);
    out->length = in.length + sizeof(uint64_t);
    return KVF_OK;
}

static kvf_status verify_checksum(void *state, uint64_t sequence, struct kvf_bytes in,
                                  struct span *out)
{
    (void)state;
    size_t length = in.length - sizeof(uint64_t);
    if (in.length < sizeof(uint64_t) || length > out->length ||
        load_u64((const char *)in.data + length) != checksum(in.data, length) + sequence)
        return KVF_FAIL(KVF_ERR_MISMATCH, "a frame's checksum is wrong");
    memcpy(out->data, in.data, length);
    out->length = length;
    return KVF_OK;
}

const struct filter_ops checksum_filter = {.capability = CAPABILITY_CHECKSUM,
                                           .overhead = sizeof(uint64_t),
                                           .encode = append_checksum,
                                           .decode = verify_checksum};

static kvf_status open_mask(bool is_initiator, void **state_out)
{
    (void)is_initiator;
    uint8_t *key = malloc(1);
    if (!key)
        return FAIL_NO_MEMORY("a key");
    *key = 0x80;
    *state_out = key;
    return KVF_OK;
}

static kvf_status mask(void *key, uint64_t sequence, struct kvf_bytes in, struct span *out)
{
    if (in.length > out->length)
        return KVF_FAIL(KVF_ERR_MISMATCH, "a frame is too long");
    for (size_t i = 0; i < in.length; i++)
        out->data[i] = (char)(((const uint8_t *)in.data)[i] ^ (*(uint8_t *)key | sequence));
    out->length = in.length;
    return KVF_OK;
}

const struct filter_ops mask_filter = {.capability = CAPABILITY_MASK,
                                       .open = open_mask,
                                       .close = free,
                                       .encode = mask,
                                       .decode = mask};
