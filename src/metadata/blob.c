#include "metadata/blob.h"

#include "base/error.h"
#include "metadata/nvidia.h"

#include <inttypes.h>

#define MAGIC 0x4D46564BU /* "KVFM" */
#define VERSION 4
#define LENGTH_AT 8
#define PREAMBLE_BYTES 16
#define CHECKSUM_BYTES 8
#define REGION_READ_ONLY 1U
#define REGION_CROSSES_HOSTS 2U
#define REGION_MAPPABLE 4U

void blob_write_head(struct writer *writer, const struct blob *blob)
{
    write_u32(writer, MAGIC);
    write_u32(writer, VERSION);
    write_u64(writer, 0);
    write_bytes(writer, (struct kvf_bytes){blob->name, strlen(blob->name)});
    write_u64(writer, blob->instance);
    write_u64(writer, blob->host);
    write_u64(writer, blob->started_ns);
    write_u32(writer, blob->backend_count);
}

void blob_write_backend(struct writer *writer, const char *name, uint32_t port_count)
{
    write_bytes(writer, (struct kvf_bytes){name, strlen(name)});
    write_u32(writer, port_count);
}

void blob_write_port(struct writer *writer, struct port_addresses port,
                     const struct kvf_bytes *own_tcp)
{
    if (own_tcp)
        write_u32(writer, (uint32_t)(2 * sizeof(uint32_t) + port.network.length + own_tcp->length));
    write_bytes(writer, port.network);
    if (own_tcp)
        write_bytes(writer, *own_tcp);
    write_bytes(writer, port.same_host);
}

void blob_write_dead(struct writer *writer, struct serial_range range)
{
    write_u64(writer, range.first);
    write_u64(writer, range.last);
}

void blob_write_region(struct writer *regions, const struct region *region, const uint8_t *order,
                       unsigned backend_count)
{
    write_u32(regions, region->start.type);
    write_u32(regions, (region->read_only ? REGION_READ_ONLY : 0) |
                           (region->crosses_hosts ? REGION_CROSSES_HOSTS : 0) |
                           (region->is_mappable ? REGION_MAPPABLE : 0) |
                           (uint32_t)region->domain << 16);
    write_u64(regions, region->start.device);
    write_u64(regions, region->start.address);
    write_u64(regions, region->end);
    write_u64(regions, region->key);
    write_u64(regions, region->serial);
    uint32_t listed = 0;
    for (unsigned i = 0; i < backend_count; i++)
        listed |= (region->backends >> order[i] & 1U) << i;
    write_u32(regions, listed);
    for (unsigned i = 0; i < backend_count; i++) {
        if (listed & (1U << i))
            write_bytes(regions, region->handles[order[i]].rkey);
    }
}

kvf_status blob_finish(struct writer *writer, const struct writer *regions, uint64_t region_count)
{
    write_u64(writer, region_count);
    write_raw(writer, regions->data, regions->length);
    writer->failed |= regions->failed;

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

struct serial_range blob_read_dead(struct reader *reader)
{
    uint64_t first = read_u64(reader);
    return (struct serial_range){first, read_u64(reader)};
}

bool blob_read_region(struct reader *reader, struct region *region,
                      struct kvf_bytes rkeys[MAX_BACKENDS])
{
    uint32_t type = read_u32(reader);
    region->start.type = (kvf_mem_type)type;
    uint32_t flags = read_u32(reader);
    region->read_only = flags & REGION_READ_ONLY;
    region->crosses_hosts = flags & REGION_CROSSES_HOSTS;
    region->is_mappable = flags & REGION_MAPPABLE;
    region->domain = (uint16_t)(flags >> 16);
    region->start.device = read_u64(reader);
    region->start.address = read_u64(reader);
    region->end = read_u64(reader);
    region->key = read_u64(reader);
    region->serial = read_u64(reader);
    region->backends = read_u32(reader);
    for (size_t i = 0; i < MAX_BACKENDS; i++)
        rkeys[i] = region->backends & (1U << i) ? read_bytes(reader) : (struct kvf_bytes){NULL, 0};
    return !reader->failed && type <= KVF_MEM_FILE && region->start.address < region->end;
}

struct port_addresses blob_port(const struct blob_backend *backend, uint32_t index)
{
    struct reader reader = backend->ports;
    for (uint32_t skipped = 0; skipped < 2 * index; skipped++)
        read_bytes(&reader);
    struct kvf_bytes network = read_bytes(&reader);
    return (struct port_addresses){network, read_bytes(&reader)};
}

static bool read_backend(struct reader *reader, struct blob_backend *backend)
{
    backend->name = read_bytes(reader);
    backend->port_count = read_u32(reader);
    if (backend->port_count > MAX_WORKERS)
        return false;
    backend->ports = *reader;
    for (uint32_t field = 0; field < 2 * backend->port_count; field++)
        read_bytes(reader);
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

    blob->backend_count = read_u32(reader);
    if (blob->backend_count > MAX_BACKENDS)
        return false;
    for (size_t i = 0; i < blob->backend_count; i++) {
        if (!read_backend(reader, &blob->backends[i]))
            return false;
    }

    blob->dead_count = read_u64(reader);
    blob->dead = *reader;
    for (uint64_t i = 0; i < blob->dead_count; i++) {
        struct serial_range range = blob_read_dead(reader);
        if (reader->failed || range.first > range.last)
            return false;
    }

    blob->region_count = read_u64(reader);
    blob->regions = *reader;
    for (uint64_t i = 0; i < blob->region_count; i++) {
        struct region region;
        struct kvf_bytes rkeys[MAX_BACKENDS];
        if (!blob_read_region(reader, &region, rkeys) || region.backends >> blob->backend_count)
            return false;
    }
    return !reader->failed && !reader->left;
}

kvf_status blob_parse(struct kvf_bytes encoded, struct blob *blob)
{
    const uint8_t *bytes = encoded.data;
    if (is_nvidia_blob(bytes, encoded.length))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the metadata comes from NVIDIA's NIXL. " NVIDIA_CURE);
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
