/* An agent's description of itself, as a metadata blob. */
#include "base/sized.h"
#include "core/agent.h"
#include "core/descriptor.h"
#include "metadata/peers.h"

#include <stdlib.h>

/* Of a partial blob, with two more for each region, so that a peer forgets as fast as it learns. */
#define MAX_DEAD_RANGES 32

static void write_backend(struct writer *writer, const struct backend *backend, bool with_addresses)
{
    unsigned port_count = with_addresses ? backend->worker_count : 0;
    blob_write_backend(writer, backend->type->ops.name, port_count);
    for (unsigned i = 0; i < port_count; i++) {
        const kvf_port *ports = backend->workers[i].ports;
        struct port_addresses port = {ports[PORT_NETWORK].address, ports[PORT_SAME_HOST].address};
        blob_write_port(writer, port,
                        backend->type->ops.tcp_interfaces ? &ports[PORT_OWN_TCP].address : NULL);
    }
}

static kvf_status write_regions(const kvf_agent *agent, const struct kvf_metadata_opts *opts,
                                const struct backend_choice *choice, struct writer *writer,
                                uint64_t *count)
{
    const struct region_map *map = &agent->shared.regions;
    if (!(opts->flags & KVF_METADATA_PARTIAL)) {
        for (const struct region *region = NULL; (region = region_map_next(map, region));) {
            if (region->backends & choice->mask) {
                blob_write_region(writer, region, choice->order, choice->count);
                ++*count;
            }
        }
        return KVF_OK;
    }
    for (size_t i = 0; i < opts->region_count; i++) {
        struct kvf_desc desc = opts->regions[i];
        if (!desc.length)
            continue;
        const struct region *region =
            region_map_exact(map, desc_start(opts->type, desc), desc.address + desc.length, 0);
        if (!region || !(region->backends & choice->mask))
            return KVF_FAIL(KVF_ERR_NOT_FOUND, "cannot export %s region %zu " DESC_FORMAT ": %s",
                            mem_type_name(opts->type), i, DESC_FIELDS(desc),
                            region ? "it is registered with other backends"
                                   : "no registration has exactly that range");
        blob_write_region(writer, region, choice->order, choice->count);
        ++*count;
    }
    return KVF_OK;
}

static kvf_status encode(const kvf_agent *agent, const struct kvf_metadata_opts *opts,
                         struct writer *writer)
{
    struct backend_choice choice;
    kvf_status status = agent_choose_network(agent, opts->backends, &choice);
    if (status)
        return status;
    if (!choice.count)
        return KVF_FAIL(KVF_ERR_INVALID, "agent '%s' has no backend that can reach peers",
                        agent->shared.name);

    struct blob blob = {.instance = agent->shared.instance,
                        .host = agent->host,
                        .started_ns = agent->started_ns,
                        .backend_count = choice.count};
    memcpy(blob.name, agent->shared.name, sizeof blob.name);
    blob_write_head(writer, &blob);
    for (unsigned i = 0; i < choice.count; i++)
        write_backend(writer, agent->backends[choice.order[i]],
                      !(opts->flags & KVF_METADATA_NO_ADDRESSES));
    size_t max_dead =
        opts->flags & KVF_METADATA_PARTIAL ? MAX_DEAD_RANGES + 2 * opts->region_count : SIZE_MAX;
    dead_serials_write(&agent->dead_serials, max_dead, writer);

    struct writer regions = {0};
    status = write_regions(agent, opts, &choice, &regions, &blob.region_count);
    if (!status)
        status = blob_finish(writer, &regions, blob.region_count);
    free(regions.data);
    return status;
}

static kvf_status export_and_unlock(kvf_agent *agent, const struct kvf_metadata_opts *opts,
                                    void **blob_out, size_t *length_out)
{
    struct writer writer = {0};
    kvf_status status = agent_check_open(agent);
    if (!status)
        status = encode(agent, opts, &writer);
    pthread_mutex_unlock(&agent->setup_lock);
    if (status) {
        free(writer.data);
        return status;
    }
    *blob_out = writer.data;
    *length_out = writer.length;
    return KVF_OK;
}

kvf_status kvf_metadata_export(kvf_agent *agent, const struct kvf_metadata_opts *user_opts,
                               void **blob_out, size_t *length_out)
{
    if (!blob_out || !length_out)
        return KVF_FAIL(KVF_ERR_INVALID, "blob_out or length_out is NULL");
    struct kvf_metadata_opts opts;
    kvf_status status = sized_read(&opts, sizeof opts, user_opts);
    if (!status)
        status = check_flags(opts.flags, KVF_METADATA_PARTIAL | KVF_METADATA_NO_ADDRESSES);
    if (!status && opts.region_count && (!opts.regions || !(opts.flags & KVF_METADATA_PARTIAL)))
        status = KVF_FAIL(KVF_ERR_INVALID, "region_count needs regions and KVF_METADATA_PARTIAL");
    if (!status)
        status = agent_lock_setup(agent);
    return status ? status : export_and_unlock(agent, &opts, blob_out, length_out);
}

kvf_status agent_export_at_once(kvf_agent *agent, void **blob_out, size_t *length_out)
{
    if (pthread_mutex_trylock(&agent->setup_lock))
        return KVF_IN_PROGRESS;
    return export_and_unlock(agent, &(struct kvf_metadata_opts){0}, blob_out, length_out);
}
