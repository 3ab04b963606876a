/* Where the agent meets the storage engine: its backends, its files and its queries. */
#include "core/agent.h"
#include "core/descriptor.h"
#include "sys/thread.h"

#include <fcntl.h>
#include <stdlib.h>

/* Follows a file's region. All regions with one id have the same. */
struct naming {
    int flags;
    char label[];
};

kvf_status backend_open_storage(kvf_agent *agent, struct backend *backend)
{
    const struct storage_config config = {.ops = backend->type->ops.storage,
                                          .backend = backend->state,
                                          .backend_name = backend->type->ops.name,
                                          .backend_index = backend->index,
                                          .regions = &agent->shared.regions,
                                          .stall_ns = agent->shared.stall_ns,
                                          .threaded = agent->threaded};
    backend->lacks_cores = agent->cpus <= SCARCE_CPUS;
    return storage_open(&config, &backend->storage);
}

static struct naming *naming_of(const struct region *region)
{
    return (struct naming *)(region->hardware + region->hardware_count);
}

void agent_close_file(kvf_agent *agent, struct region *region)
{
    for (unsigned i = 0; i < region->hardware_count; i++) {
        const struct backend *backend = agent->backends[i];
        if (region->backends & (1U << i))
            backend->type->ops.storage->file_close(backend->state, region->hardware[i].handle);
    }
    free(region);
}

static kvf_status open_on_backends(kvf_agent *agent, struct region *region,
                                   const struct file_name *name, uint32_t backends)
{
    for (unsigned i = 0; i < region->hardware_count; i++) {
        const struct backend *backend = agent->backends[i];
        if (!(backends & (1U << i)))
            continue;
        struct stored_file *file;
        kvf_status status = backend->type->ops.storage->file_open(backend->state, name, &file);
        if (status)
            return KVF_FAIL(status, "%.200s: %s", naming_of(region)->label, kvf_last_error());
        file->label = naming_of(region)->label;
        region->hardware[i].handle = file;
        region->backends |= 1U << i;
    }
    return KVF_OK;
}

static kvf_status new_file_region(kvf_agent *agent, const struct file_name *name,
                                  struct region **region_out)
{
    char *label = file_name_label(name);
    if (!label)
        return FAIL_NO_MEMORY("a region");
    const struct region *holder =
        region_map_on_device(&agent->shared.regions, name->type, name->id);
    int flags = name->open_flags & ~O_CREAT; /* which makes no difference once the file is open */
    kvf_status status = KVF_OK;
    if (holder && strcmp(naming_of(holder)->label, label) != 0)
        status = KVF_FAIL(KVF_ERR_BACKEND, "%.200s cannot have id %" PRIu64 ", which is %.200s",
                          label, name->id, naming_of(holder)->label);
    else if (holder && naming_of(holder)->flags != flags)
        status = KVF_FAIL(KVF_ERR_BACKEND,
                          "%.200s already has id %" PRIu64 " with other flags; give it a second id",
                          label, name->id);
    struct region *region =
        status ? NULL : region_new(agent->backend_count, sizeof(struct naming) + strlen(label) + 1);
    if (region) {
        naming_of(region)->flags = flags;
        memcpy(naming_of(region)->label, label, strlen(label) + 1);
        *region_out = region;
    }
    free(label);
    return status || region ? status : FAIL_NO_MEMORY("a region");
}

static uint64_t fingerprint_of(const struct region *region)
{
    const struct stored_file *file = region->hardware[__builtin_ctz(region->backends)].handle;
    return file->fingerprint;
}

/* Requests live on through a repeated registration, unless the name now means another file. */
static void inherit_stamp(kvf_agent *agent, struct region *region)
{
    const struct region *earlier =
        region_map_exact(&agent->shared.regions, region->start, region->end, region->backends);
    if (earlier && fingerprint_of(earlier) == fingerprint_of(region))
        region->stamp = earlier->stamp;
}

kvf_status agent_open_file(kvf_agent *agent, kvf_mem_type type, struct kvf_desc desc,
                           const char *name, uint32_t backends, struct region **region_out)
{
    char spare[24];
    struct file_name parsed;
    struct region *region = NULL;
    kvf_status status = file_name_parse(type, desc.device, name, spare, &parsed);
    if (!status)
        status = new_file_region(agent, &parsed, &region);
    if (status)
        return status;
    region->start = desc_start(type, desc);
    region->end = desc.address + desc.length;
    region->serial = ++agent->last_serial;
    region->key = mix_u64(region->serial); /* no peer ever learns it */
    status = open_on_backends(agent, region, &parsed, backends);
    if (status) {
        agent_close_file(agent, region);
        return status;
    }
    inherit_stamp(agent, region);
    *region_out = region;
    return KVF_OK;
}

static kvf_status find_answerer(kvf_agent *agent, const char *backends, kvf_mem_type type,
                                struct storage **storage_out)
{
    struct backend_choice choice;
    kvf_status status = agent_choose_backends(agent, backends, &choice);
    for (unsigned i = 0; !status && i < choice.count; i++) {
        const struct backend *backend = agent->backends[choice.order[i]];
        if (is_storage_type(type) && (backend->type->mem_types & (1U << type))) {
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
        struct file_name parsed;
        if (!names[i] || (type == KVF_MEM_OBJECT && !*names[i]))
            return KVF_FAIL(KVF_ERR_INVALID, "name %zu of the query is empty", i);
        kvf_status status = file_name_parse(type, 0, names[i], spare, &parsed);
        if (status)
            return status;
        plain[i] = parsed.text ? parsed.text : names[i];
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
        status = find_answerer(agent, backends, type, &storage);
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
