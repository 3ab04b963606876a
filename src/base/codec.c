#include "base/codec.h"

#include "base/error.h"
#include "base/util.h"

#include <pthread.h>
#include <stdlib.h>

bool writer_reserve(struct writer *writer, size_t length)
{
    if (writer->failed || length <= writer->capacity - writer->length)
        return !writer->failed;
    size_t capacity = max_u64(2 * (writer->length + length), 256);
    uint8_t *grown = realloc(writer->data, capacity);
    writer->failed = !grown;
    if (grown) {
        writer->data = grown;
        writer->capacity = capacity;
    }
    return grown;
}

void write_raw(struct writer *writer, const void *data, size_t length)
{
    if (!length || !writer_reserve(writer, length))
        return;
    memcpy(writer->data + writer->length, data, length);
    writer->length += length;
}

void write_u32(struct writer *writer, uint32_t value)
{
    value = htole32(value);
    write_raw(writer, &value, sizeof value);
}

void write_u64(struct writer *writer, uint64_t value)
{
    value = htole64(value);
    write_raw(writer, &value, sizeof value);
}

void write_bytes(struct writer *writer, struct kvf_bytes bytes)
{
    write_u32(writer, (uint32_t)bytes.length);
    write_raw(writer, bytes.data, bytes.length);
}

kvf_status writer_take_text(struct writer *writer, char **text_out)
{
    write_raw(writer, "", 1);
    if (writer->failed) {
        free(writer->data);
        return FAIL_NO_MEMORY("a text");
    }
    *text_out = (char *)writer->data;
    return KVF_OK;
}

const uint8_t *read_raw(struct reader *reader, size_t length)
{
    if (reader->failed || length > reader->left) {
        reader->failed = true;
        return NULL;
    }
    const uint8_t *start = reader->data;
    reader->data += length;
    reader->left -= length;
    return start;
}

uint32_t read_u32(struct reader *reader)
{
    const uint8_t *field = read_raw(reader, sizeof(uint32_t));
    return field ? load_u32(field) : 0;
}

uint64_t read_u64(struct reader *reader)
{
    const uint8_t *field = read_raw(reader, sizeof(uint64_t));
    return field ? load_u64(field) : 0;
}

struct kvf_bytes read_bytes(struct reader *reader)
{
    uint32_t length = read_u32(reader);
    const uint8_t *data = read_raw(reader, length);
    return (struct kvf_bytes){data, data ? length : 0};
}

static uint64_t crc_table[256];

static void fill_crc_table(void)
{
    for (unsigned byte = 0; byte < COUNT_OF(crc_table); byte++) {
        uint64_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ ((crc & 1) ? 0xC96C5795D7870F42ULL : 0);
        crc_table[byte] = crc;
    }
}

uint64_t checksum(const void *data, size_t length)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_crc_table);

    const uint8_t *bytes = data;
    uint64_t crc = UINT64_MAX;
    for (size_t i = 0; i < length; i++)
        crc = crc_table[(crc ^ bytes[i]) & 0xFF] ^ (crc >> 8);
    return ~crc;
}
