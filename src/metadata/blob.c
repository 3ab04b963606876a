#include "metadata/blob.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>

#define MAGIC 0x4D46564BU /* "KVFM" */
#define VERSION 2
#define LENGTH_AT 8
#define PREAMBLE_BYTES 16
#define CHECKSUM_BYTES 8
#define REGION_READ_ONLY 1U

void blob_write_head(struct writer *writer, const struct blob *blob)
{
    write_u32(writer, MAGIC);
    write_u32(writer, VERSION);
    write_u64(writer, 0);
    write_bytes(writer, (struct kvf_bytes){blob->name, strlen(blob->name)});
    write_u64(writer, blob->instance);
    write_u64(writer, blob->host);
    write_u64(writer, blob->started_ns);
    write_u64(writer, blob->complete_to);
    write_u32(writer, blob->backend_count);
    for (size_t i = 0; i < blob->backend_count; i++) {
        const struct blob_backend *backend = &blob->backends[i];
        write_bytes(writer, backend->name);
        write_u32(writer, backend->port_count);
        for (size_t port = 0; port < backend->port_count; port++) {
            write_bytes(writer, backend->ports[port].network);
            write_bytes(writer, backend->ports[port].same_host);
        }
    }
    write_u64(writer, blob->region_count);
}

void blob_write_region(struct writer *writer, const struct blob_region *region)
{
    write_u32(writer, region->start.type);
    write_u32(writer, (region->read_only ? REGION_READ_ONLY : 0) | (uint32_t)region->home << 16);
    write_u64(writer, region->start.device);
    write_u64(writer, region->start.address);
    write_u64(writer, region->end);
    write_u64(writer, region->key);
    write_u64(writer, region->serial);
    write_u32(writer, region->backends);
    for (size_t i = 0; i < MOST_BACKENDS; i++) {
        if (region->backends & (1U << i))
            write_bytes(writer, region->hardware_keys[i]);
    }
}

kvf_status blob_finish(struct writer *writer)
{
    size_t length = writer->length + CHECKSUM_BYTES;
    if (length > KVF_MAX_METADATA_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the metadata would take %zu bytes, and the limit is %zu",
                        length, KVF_MAX_METADATA_BYTES);
    if (!writer->failed) {
        store_u64(writer->data + LENGTH_AT, length);
        write_u64(writer, checksum(writer->data, writer->length));
    }
    return writer->failed ? FAIL_NO_MEMORY("metadata") : KVF_OK;
}

bool blob_read_region(struct reader *reader, struct blob_region *region)
{
    uint32_t type = read_u32(reader);
    region->start.type = (kvf_mem_type)type;
    uint32_t flags = read_u32(reader);
    region->read_only = flags & REGION_READ_ONLY;
    region->home = (uint16_t)(flags >> 16);
    region->start.device = read_u64(reader);
    region->start.address = read_u64(reader);
    region->end = read_u64(reader);
    region->key = read_u64(reader);
    region->serial = read_u64(reader);
    region->backends = read_u32(reader);
    for (size_t i = 0; i < MOST_BACKENDS; i++) {
        region->hardware_keys[i] =
            region->backends & (1U << i) ? read_bytes(reader) : (struct kvf_bytes){NULL, 0};
    }
    return !reader->failed && type <= KVF_MEM_FILE && region->start.address < region->end;
}

static bool read_backend(struct reader *reader, struct blob_backend *backend)
{
    backend->name = read_bytes(reader);
    backend->port_count = read_u32(reader);
    if (backend->port_count > MOST_WORKERS)
        return false;
    for (size_t port = 0; port < backend->port_count; port++) {
        backend->ports[port].network = read_bytes(reader);
        backend->ports[port].same_host = read_bytes(reader);
    }
    return !reader->failed;
}

static bool read_body(struct reader *reader, struct blob *blob)
{
    struct kvf_bytes name = read_bytes(reader);
    if (!name.length || name.length > KVF_MAX_NAME_BYTES || memchr(name.data, 0, name.length))
        return false;
    memcpy(blob->name, name.data, name.length);
    blob->name[name.length] = '\0';
    blob->instance = read_u64(reader);
    blob->host = read_u64(reader);
    blob->started_ns = read_u64(reader);
    blob->complete_to = read_u64(reader);

    blob->backend_count = read_u32(reader);
    if (blob->backend_count > MOST_BACKENDS)
        return false;
    for (size_t i = 0; i < blob->backend_count; i++) {
        if (!read_backend(reader, &blob->backends[i]))
            return false;
    }

    blob->region_count = read_u64(reader);
    blob->regions = *reader;
    for (uint64_t i = 0; i < blob->region_count; i++) {
        struct blob_region region;
        if (!blob_read_region(reader, &region) || region.backends >> blob->backend_count)
            return false;
    }
    return !reader->failed && !reader->left;
}

kvf_status blob_parse(struct kvf_bytes encoded, struct blob *blob)
{
    const uint8_t *bytes = encoded.data;
    if (encoded.length > KVF_MAX_METADATA_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the metadata has %zu bytes, and the limit is %zu",
                        encoded.length, KVF_MAX_METADATA_BYTES);
    if (encoded.length < PREAMBLE_BYTES + CHECKSUM_BYTES)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the metadata is truncated: it has only %zu bytes",
                        encoded.length);
    if (load_u32(bytes) != MAGIC)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the metadata is damaged or does not come from kvferry");
    if (load_u64(bytes + LENGTH_AT) != encoded.length)
        return KVF_FAIL(
            KVF_ERR_MISMATCH,
            "the metadata is truncated or damaged: it has %zu bytes and claims %" PRIu64,
            encoded.length, load_u64(bytes + LENGTH_AT));
    size_t checked = encoded.length - CHECKSUM_BYTES;
    if (load_u64(bytes + checked) != checksum(bytes, checked))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the metadata is damaged: its checksum is wrong");
    uint32_t version = load_u32(bytes + 4);
    if (version != VERSION)
        return KVF_FAIL(
            KVF_ERR_MISMATCH,
            "the metadata has format version %u; %s kvferry is too old, since we read %u", version,
            version > VERSION ? "this" : "the peer's", VERSION);

    struct reader reader = {.data = bytes + PREAMBLE_BYTES, .left = checked - PREAMBLE_BYTES};
    if (!read_body(&reader, blob))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the metadata is malformed at byte %zu",
                        checked - reader.left);
    return KVF_OK;
}
