/* Where the agent meets the storage engine: its backends, its files and its queries. */
#include "core/agent.h"
#include "core/descriptor.h"

#include <fcntl.h>
#include <stdlib.h>

kvf_status backend_open_storage(kvf_agent *agent, struct backend *backend)
{
    const struct storage_config config = {.ops = &backend->type->storage,
                                          .backend = backend->state,
                                          .backend_name = backend->type->ops.name,
                                          .backend_index = backend->index,
                                          .stall_ns = agent->shared.stall_ns,
                                          .threaded = agent->threaded};
    backend->lacks_cores = agent->cpus <= SCARCE_CPUS;
    return storage_open(&config, &backend->storage);
}

static const struct kvf_file *file_of(const struct region *region)
{
    return region->handles[__builtin_ctz(region->backends)].handle;
}

/* All regions with one id must have the same name and flags. */
static kvf_status check_id(kvf_agent *agent, const struct kvf_file *file)
{
    const struct region *region =
        region_map_on_device(&agent->shared.regions, file->type, file->id);
    const struct kvf_file *holder = region ? file_of(region) : file;
    if (strcmp(holder->name ? holder->name : "", file->name ? file->name : "") != 0)
        return KVF_FAIL(KVF_ERR_BACKEND, "%s cannot have id %" PRIu64 ", which is %s",
                        file_label(file).text, file->id, file_label(holder).text);
    if ((holder->open_flags ^ file->open_flags) & ~O_CREAT) /* which only matters when opening */
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "%s already has id %" PRIu64 " with other flags; give it a second id",
                        file_label(file).text, file->id);
    return KVF_OK;
}

/* Requests live on through a repeated registration, unless the name now means another file. */
static void inherit_stamp(kvf_agent *agent, struct region *region)
{
    const struct region *earlier =
        region_map_exact(&agent->shared.regions, region->start, region->end, region->backends);
    if (earlier && file_of(earlier)->fingerprint == file_of(region)->fingerprint)
        region->stamp = earlier->stamp;
}

kvf_status agent_open_file(kvf_agent *agent, struct region *region, const char *name,
                           uint32_t backends)
{
    char spare[24];
    struct kvf_file parsed;
    kvf_status status =
        file_name_parse(region->start.type, region->start.device, name, spare, &parsed);
    if (!status)
        status = check_id(agent, &parsed);
    if (status)
        return status;
    region->key = mix_u64(region->serial); /* no peer ever learns it */
    for (unsigned i = 0; i < region->handle_count; i++) {
        struct kvf_file *file;
        if (!(backends & (1U << i)))
            continue;
        status = storage_file_open(agent->backends[i]->storage, &parsed, &file);
        if (status)
            return status;
        region->handles[i].handle = file;
        region->backends |= 1U << i;
    }
    inherit_stamp(agent, region);
    return KVF_OK;
}

static kvf_status find_query_backend(kvf_agent *agent, const char *backends, kvf_mem_type type,
                                     struct storage **storage_out)
{
    struct backend_choice choice;
    kvf_status status = agent_choose_backends(agent, backends, &choice);
    for (unsigned i = 0; !status && i < choice.count; i++) {
        const struct backend *backend = agent->backends[choice.order[i]];
        if (backend->type->storage.query && is_storage_type(type) &&
            (backend->type->mem_types & (1U << type))) {
            *storage_out = backend->storage;
            return KVF_OK;
        }
    }
    if (status)
        return status;
    return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%s%s does not offer memory queries for %s memory",
                    backends && *backends ? "backend " : "the agent", backends ? backends : "",
                    mem_type_name(type));
}

/* A file's name may be a plain path, or one as it is registered. */
static kvf_status strip_flags(kvf_mem_type type, const char *const *names, size_t count,
                              const char **plain)
{
    for (size_t i = 0; i < count; i++) {
        char spare[24];
        struct kvf_file parsed;
        if (!names[i] || (type == KVF_MEM_OBJECT && !*names[i]))
            return KVF_FAIL(KVF_ERR_INVALID, "name %zu of the query is empty", i);
        kvf_status status = file_name_parse(type, 0, names[i], spare, &parsed);
        if (status)
            return status;
        plain[i] = parsed.name ? parsed.name : names[i];
    }
    return KVF_OK;
}

kvf_status kvf_storage_query(kvf_agent *agent, kvf_mem_type type, const char *const *names,
                             size_t count, const char *backends, struct kvf_stored *answers)
{
    struct storage *storage = NULL;
    kvf_status status = check_mem_type(type);
    if (!status)
        status = agent_check_open(agent);
    if (!status)
        status = find_query_backend(agent, backends, type, &storage);
    if (!status && count && (!names || !answers))
        status = KVF_FAIL(KVF_ERR_INVALID, "the names or the answers are NULL");
    if (status || !count)
        return agent_result(agent, status);

    const char **plain = (const char **)calloc(count, sizeof *plain);
    struct kvf_stored *found = calloc(count, sizeof *found);
    status = plain && found ? strip_flags(type, names, count, plain) : FAIL_NO_MEMORY("a query");
    if (!status)
        status = storage_query(storage, plain, count, found);
    if (!status)
        memcpy(answers, found, count * sizeof *found);
    free((void *)plain);
    free(found);
    return agent_result(agent, status);
}
