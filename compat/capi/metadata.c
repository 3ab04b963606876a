#include "failure.h"
#include "handles.h"

#include <stdlib.h>
#include <string.h>

/* As in NIXL, only the empty list carries the addresses. */
static struct kvf_metadata_opts partial_opts(const struct capi_descs *regions,
                                             const struct capi_options *options)
{
    return (struct kvf_metadata_opts){
        .size = sizeof(struct kvf_metadata_opts),
        .flags = KVF_METADATA_PARTIAL | (regions->descs.count ? KVF_METADATA_NO_ADDRESSES : 0),
        .backends = backends_of(options),
        .regions = regions->descs.items,
        .region_count = regions->descs.count,
        .type = regions->type,
    };
}

/* Outputs are copied, because the caller uses free() and not kvf_free(). */
static capi_status export_blob(const char *call, struct capi_agent *agent,
                               const struct kvf_metadata_opts *opts, void **blob_out,
                               size_t *length_out)
{
    REQUIRE_IN(call, agent, blob_out, length_out);
    void *blob;
    size_t length;
    capi_status status = report(call, kvf_metadata_export(agent->core, opts, &blob, &length));
    if (status)
        return status;
    if (copy_bytes(blob, length, blob_out))
        *length_out = length;
    else
        status = NO_MEMORY_IN(call);
    kvf_free(blob);
    return status;
}

capi_status nixl_capi_get_local_md(struct capi_agent *agent, void **blob_out, size_t *length_out)
{
    return export_blob(__func__, agent, NULL, blob_out, length_out);
}

capi_status nixl_capi_get_local_partial_md(struct capi_agent *agent,
                                           const struct capi_descs *regions, void **blob_out,
                                           size_t *length_out, const struct capi_options *options)
{
    REQUIRE(regions);
    struct kvf_metadata_opts opts = partial_opts(regions, options);
    return export_blob(__func__, agent, &opts, blob_out, length_out);
}

capi_status nixl_capi_load_remote_md(struct capi_agent *agent, const void *blob, size_t length,
                                     char **peer_out)
{
    REQUIRE(agent, blob, peer_out);
    if (!length)
        return FAIL(CAPI_INVALID, "the metadata is empty");
    char *name;
    capi_status status = REPORT(kvf_peer_add(agent->core, blob, length, &name));
    if (status)
        return status;
    char *copy = strdup(name);
    kvf_free(name);
    if (!copy)
        return NO_MEMORY();
    *peer_out = copy;
    return CAPI_OK;
}

capi_status nixl_capi_invalidate_remote_md(struct capi_agent *agent, const char *peer)
{
    REQUIRE(agent, peer);
    kvf_status status = kvf_peer_remove(agent->core, peer);
    /* The Rust crate removes every peer that it ever had, so one that is gone is not logged. */
    return status == KVF_ERR_NOT_FOUND ? CAPI_NOT_FOUND : REPORT(status);
}

/* Callers poll this call after a fetch. So "no" is not logged, but a fetch that failed is reported.
 */
capi_status nixl_capi_check_remote_md(struct capi_agent *agent, const char *peer,
                                      const struct capi_descs *descs)
{
    static const struct capi_descs none = {.type = KVF_MEM_DRAM};
    REQUIRE(agent, peer);
    if (!descs)
        descs = &none;
    kvf_status status =
        kvf_peer_check(agent->core, peer, descs->type, descs->descs.items, descs->descs.count);
    if (status != KVF_ERR_NOT_FOUND && status != KVF_ERR_DISCONNECTED)
        return REPORT(status);
    return REPORT(kvf_exchange_wait(agent->exchange, peer, 0)) < CAPI_OK ? CAPI_FAILED
                                                                         : CAPI_NOT_FOUND;
}

static const char *host_of(const struct capi_options *options)
{
    return options ? options->host : NULL;
}

static int port_of(const struct capi_options *options)
{
    return options ? options->port : 0;
}

capi_status nixl_capi_send_local_md(struct capi_agent *agent, const struct capi_options *options)
{
    REQUIRE(agent);
    return REPORT(
        kvf_exchange_send(agent->exchange, host_of(options), port_of(options), NULL, NULL));
}

capi_status nixl_capi_send_local_partial_md(struct capi_agent *agent,
                                            const struct capi_descs *regions,
                                            const struct capi_options *options)
{
    REQUIRE(agent, regions);
    struct kvf_metadata_opts opts = partial_opts(regions, options);
    return REPORT(
        kvf_exchange_send(agent->exchange, host_of(options), port_of(options), NULL, &opts));
}

capi_status nixl_capi_fetch_remote_md(struct capi_agent *agent, const char *peer,
                                      const struct capi_options *options)
{
    REQUIRE(agent, peer);
    return REPORT(
        kvf_exchange_fetch(agent->exchange, peer, host_of(options), port_of(options), NULL));
}

capi_status nixl_capi_invalidate_local_md(struct capi_agent *agent,
                                          const struct capi_options *options)
{
    REQUIRE(agent);
    return REPORT(kvf_exchange_invalidate(agent->exchange, host_of(options), port_of(options)));
}
