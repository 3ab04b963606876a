/* Little-endian fields. A reader or writer that fails once stays failed, so check at the end. */
#ifndef KVF_BASE_CODEC_H
#define KVF_BASE_CODEC_H

#include <kvferry/backend.h>

#include <endian.h>
#include <stdlib.h>
#include <string.h>

static inline uint32_t load_u32(const void *from)
{
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return le32toh(value);
}

static inline uint64_t load_u64(const void *from)
{
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return le64toh(value);
}

static inline void store_u32(void *to, uint32_t value)
{
    value = htole32(value);
    memcpy(to, &value, sizeof value);
}

static inline void store_u64(void *to, uint64_t value)
{
    value = htole64(value);
    memcpy(to, &value, sizeof value);
}

/* Copies bytes to *storage, and moves that past them. */
static inline struct kvf_bytes keep_bytes(char **storage, struct kvf_bytes bytes)
{
    struct kvf_bytes kept = {*storage, bytes.length};
    if (bytes.length)
        memcpy(*storage, bytes.data, bytes.length);
    *storage += bytes.length;
    return kept;
}

/* Start it zeroed, and free `data` afterwards. */
struct writer {
    uint8_t *data;
    size_t length, capacity;
    bool failed;
};

/* Frees the data, and leaves an empty writer. */
static inline void writer_reset(struct writer *writer)
{
    free(writer->data);
    *writer = (struct writer){0};
}

bool writer_reserve(struct writer *writer, size_t length); /* so that writing it cannot fail */
void write_raw(struct writer *writer, const void *data, size_t length);
void write_u32(struct writer *writer, uint32_t value);
void write_u64(struct writer *writer, uint64_t value);
void write_bytes(struct writer *writer, struct kvf_bytes bytes); /* with its length before it */

/* Terminates what was written and hands it over, or frees it on failure. */
kvf_status writer_take_text(struct writer *writer, char **text_out);

struct reader {
    const uint8_t *data;
    size_t left;
    bool failed;
};

/* Reading past the end fails the reader, and returns NULL, zero or empty bytes. */
const uint8_t *read_raw(struct reader *reader, size_t length);
uint32_t read_u32(struct reader *reader);
uint64_t read_u64(struct reader *reader);
struct kvf_bytes read_bytes(struct reader *reader);

/* CRC-64/XZ. */
uint64_t checksum(const void *data, size_t length);

#endif
