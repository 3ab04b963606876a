/* Which UCX was loaded, the devices that it drives, and the RDMA NICs that it does not. */
#include "backends/ucx/ucx.h"
#include "base/text_file.h"

#include <dlfcn.h>
#include <glob.h>

#include <pthread.h>

#include <stdlib.h>
#include <uct/api/uct.h>

#define GPU_MEMORY (1U << UCS_MEMORY_TYPE_CUDA | 1U << UCS_MEMORY_TYPE_ROCM)

static char library_description[PATH_MAX + 64];

static void describe_library(void)
{
    /* The string lies in libucp for certain. A function's address might be that of a stub. */
    const char *version = ucp_get_version_string();
    Dl_info library;
    char path[PATH_MAX];
    bool found = dladdr(version, &library) && realpath(library.dli_fname, path);
    snprintf(library_description, sizeof library_description, "%s (%s)", version,
             found ? path : "path unknown");
}

const char *ucx_describe_library(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_library);
    return library_description;
}

bool ucx_is_at_least(unsigned minor)
{
    unsigned version[3];
    ucp_get_version(&version[0], &version[1], &version[2]);
    return version[0] > 1 || version[1] >= minor;
}

struct device_query {
    const char *domain; /* the only one to open, or NULL for all */
    bool has_verbs, found_domain, registers_gpu_memory;
    struct writer lines;
};

static void list_domain(uct_component_h component, const char *name, struct device_query *query)
{
    uct_md_config_t *config;
    uct_md_h domain;
    if (uct_md_config_read(component, NULL, NULL, &config) != UCS_OK)
        return;
    ucs_status_t result = uct_md_open(component, name, config, &domain);
    uct_config_release(config);
    if (result != UCS_OK)
        return;

    uct_md_attr_t about;
    query->registers_gpu_memory =
        uct_md_query(domain, &about) == UCS_OK &&
        ((about.cap.flags & UCT_MD_FLAG_REG_DMABUF) || (about.cap.reg_mem_types & GPU_MEMORY));

    uct_tl_resource_desc_t *resources;
    unsigned count;
    if (uct_md_query_tl_resources(domain, &resources, &count) == UCS_OK) {
        for (unsigned i = 0; i < count; i++) {
            char line[UCT_DEVICE_NAME_MAX + UCT_TL_NAME_MAX + 4];
            snprintf(line, sizeof line, "%s %s\n", resources[i].dev_name, resources[i].tl_name);
            write_raw(&query->lines, line, strlen(line));
        }
        uct_release_tl_resource_list(resources);
    }
    uct_md_close(domain);
}

static void query_component(uct_component_h component, struct device_query *query)
{
    uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME |
                                                UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    if (uct_component_query(component, &about) != UCS_OK)
        return;
    query->has_verbs |= strcmp(about.name, "ib") == 0;
    if (!about.md_resource_count)
        return;
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    about.md_resources = calloc(about.md_resource_count, sizeof *about.md_resources);
    query->lines.failed |= !about.md_resources;
    if (about.md_resources && uct_component_query(component, &about) == UCS_OK) {
        for (unsigned i = 0; i < about.md_resource_count; i++) {
            const char *name = about.md_resources[i].md_name;
            if (query->domain && strcmp(name, query->domain) != 0)
                continue;
            query->found_domain = true;
            list_domain(component, name, query);
        }
    }
    free(about.md_resources);
}

static ucs_status_t query_devices(struct device_query *query)
{
    uct_component_h *components;
    unsigned count;
    ucs_status_t result = uct_query_components(&components, &count);
    if (result != UCS_OK)
        return result;
    for (unsigned i = 0; i < count; i++)
        query_component(components[i], query);
    uct_release_component_list(components);
    return UCS_OK;
}

static bool has_active_port(const char *nic)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, RDMA_NICS "/%s/ports/*/state", nic);
    glob_t states = {0};
    bool active = false;
    bool listed = glob(pattern, 0, NULL, &states) == 0;
    for (size_t i = 0; listed && !active && i < states.gl_pathc; i++) {
        char state[32];
        read_text_file(state, sizeof state, "%s", states.gl_pathv[i]);
        active = strstr(state, "ACTIVE");
    }
    globfree(&states);
    return active;
}

/* Returns NULL if UCX drives the NIC. UCX names a NIC's memory domain after the NIC. */
static const char *why_undriven(const char *nic)
{
    struct device_query query = {.domain = nic};
    bool is_queried = query_devices(&query) == UCS_OK && !query.lines.failed;
    free(query.lines.data);
    if (!is_queried || query.lines.length)
        return NULL;
    if (!query.has_verbs)
        return "it has no verbs module, or cannot load it. Install kvferry's release wheel, or "
               "choose a UCX with verbs in KVFERRY_UCX";
    if (!query.found_domain)
        return "its libibverbs has no provider for the NIC, or /dev/infiniband is not accessible";
    return "it finds no transport on the NIC. Check `ulimit -l`; iWARP is not supported";
}

bool ucx_nic_takes_gpu_memory(const char *nic)
{
    struct device_query query = {.domain = nic};
    query_devices(&query);
    free(query.lines.data);
    return query.registers_gpu_memory;
}

static void check_nics(void)
{
    glob_t nics = {0};
    bool listed = glob(RDMA_NICS "/*", 0, NULL, &nics) == 0;
    for (size_t i = 0; listed && i < nics.gl_pathc; i++) {
        const char *nic = nics.gl_pathv[i] + strlen(RDMA_NICS "/");
        const char *why = has_active_port(nic) ? why_undriven(nic) : NULL;
        if (why)
            kvf_log(KVF_LOG_WARN, "UCX %s cannot drive the RDMA NIC %s: %s", ucx_describe_library(),
                    nic, why);
    }
    globfree(&nics);
}

void ucx_warn_of_undriven_nics(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, check_nics);
}

kvf_status ucx_list_devices(char **text_out)
{
    ucx_warn_of_undriven_nics();
    struct device_query query = {.domain = NULL};
    ucs_status_t result = query_devices(&query);
    if (result != UCS_OK)
        return FAIL_UCX(result, "list its components");
    return writer_take_text(&query.lines, text_out);
}

bool host_has_rdma_device(void)
{
    glob_t nics = {0};
    bool found = glob(RDMA_NICS "/*", 0, NULL, &nics) == 0;
    globfree(&nics);
    return found;
}

void ucx_warn_of_tcp(struct ucx_backend *backend, const char *why)
{
    if (!atomic_exchange(&backend->warned_of_tcp, true) && host_has_rdma_device())
        kvf_log(KVF_LOG_WARN,
                "this host has an RDMA device, but UCX reaches a peer over TCP: %s. Check UCX_TLS "
                "and UCX_NET_DEVICES on both sides, and that `kvferry info` lists the device",
                why);
}
