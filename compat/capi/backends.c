/* Listing and creating backends. As in NIXL, any refusal of a backend is CAPI_FAILED. */
#include "failure.h"
#include "handles.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct capi_names {
    ARRAY(const char *) names;
};

struct capi_mem_types {
    size_t count;
    capi_mem_type types[CAPI_UNKNOWN_MEMORY];
};

static bool describe_backend(size_t index, struct kvf_backend_info *info)
{
    info->size = sizeof *info;
    return kvf_backend_describe(index, info) == KVF_OK;
}

static bool describe_option(const char *backend, size_t index, struct kvf_option_info *option)
{
    option->size = sizeof *option;
    return kvf_backend_option(backend, index, option) == KVF_OK;
}

static capi_status find_usable(const char *call, const char *name, struct kvf_backend_info *info)
{
    for (size_t i = 0; describe_backend(i, info); i++) {
        if (strcasecmp(info->name, strcasecmp(name, "UCCL") == 0 ? "SPRAY" : name) != 0)
            continue;
        if (info->unavailable)
            return FAIL_IN(call, CAPI_FAILED, "backend %s cannot be used: %s", name,
                           info->unavailable);
        return CAPI_OK;
    }
    return FAIL_IN(call, CAPI_FAILED, "kvferry has no backend '%s'", name);
}

capi_status nixl_capi_get_available_plugins(struct capi_agent *agent, struct capi_names **names_out)
{
    REQUIRE(agent, names_out);
    struct capi_names *list = calloc(1, sizeof *list);
    if (!list)
        return NO_MEMORY();
    struct kvf_backend_info info;
    for (size_t i = 0; describe_backend(i, &info); i++) {
        if (info.unavailable)
            continue;
        if (!RESERVE_ONE_MORE(list->names)) {
            nixl_capi_destroy_string_list(list);
            return NO_MEMORY();
        }
        list->names.items[list->names.count++] = info.name;
    }
    *names_out = list;
    return CAPI_OK;
}

/* A backend's defaults, overridden by `given` unless that is NULL. */
static capi_status collect_params(const char *backend, const struct capi_params *given,
                                  struct capi_params **params_out)
{
    struct capi_params *params;
    capi_status status = nixl_capi_create_params(&params);
    if (status)
        return status;
    struct kvf_option_info option;
    for (size_t i = 0; !status && describe_option(backend, i, &option); i++)
        status = nixl_capi_params_add(params, option.name, option.default_value);
    for (size_t i = 0; !status && given && i < given->entries.count; i++)
        status = nixl_capi_params_add(params, given->entries.items[i].key,
                                      given->entries.items[i].value);
    if (status)
        nixl_capi_destroy_params(params);
    else
        *params_out = params;
    return status;
}

static capi_status describe(const char *call, const struct capi_backend *backend,
                            struct capi_mem_types **types_out, struct capi_params **params_out)
{
    struct capi_mem_types *list = calloc(1, sizeof *list);
    if (!list)
        return NO_MEMORY_IN(call);
    for (unsigned type = CAPI_DRAM; type < CAPI_UNKNOWN_MEMORY; type++) {
        if (backend->mem_types & (1U << type))
            list->types[list->count++] = (capi_mem_type)type;
    }
    capi_status status = collect_params(backend->name, backend->params, params_out);
    if (status)
        free(list);
    else
        *types_out = list;
    return status;
}

capi_status nixl_capi_get_plugin_params(struct capi_agent *agent, const char *name,
                                        struct capi_mem_types **types_out,
                                        struct capi_params **params_out)
{
    REQUIRE(agent, name, types_out, params_out);
    struct kvf_backend_info info;
    capi_status status = find_usable(__func__, name, &info);
    if (status)
        return status;
    struct capi_backend untouched = {.name = info.name, .mem_types = info.mem_types};
    return describe(__func__, &untouched, types_out, params_out);
}

capi_status nixl_capi_get_backend_params(struct capi_agent *agent,
                                         const struct capi_backend *backend,
                                         struct capi_mem_types **types_out,
                                         struct capi_params **params_out)
{
    REQUIRE(agent, backend, types_out, params_out);
    return describe(__func__, backend, types_out, params_out);
}

/* Returns whether to pass a parameter on to kvferry. NIXL accepts any key, and callers hand back
 * all the defaults that they were given, which must not override the environment. */
static bool is_choice(const char *call, const char *backend, const struct param *param)
{
    struct kvf_option_info option;
    for (size_t i = 0; describe_option(backend, i, &option); i++) {
        if (strcmp(option.name, param->key) == 0)
            return strcmp(option.default_value, param->value) != 0;
    }
    if (*param->value)
        log_warning(call, "backend %s has no parameter '%s'", backend, param->key);
    return false;
}

static capi_status start(const char *call, struct capi_agent *agent, struct capi_backend *backend)
{
    const struct capi_params *params = backend->params;
    struct kvf_param *choices = calloc(params->entries.count + 1, sizeof *choices);
    if (!choices)
        return NO_MEMORY_IN(call);
    size_t count = 0;
    for (size_t i = 0; i < params->entries.count; i++) {
        const struct param *param = &params->entries.items[i];
        if (is_choice(call, backend->name, param))
            choices[count++] = (struct kvf_param){param->key, param->value};
    }
    pthread_mutex_lock(&agent->backends_lock);
    capi_status status =
        report(call, kvf_agent_add_backend(agent->core, backend->name, choices, count));
    if (!status) {
        backend->next = agent->backends;
        agent->backends = backend;
    }
    pthread_mutex_unlock(&agent->backends_lock);
    free(choices);
    return status ? CAPI_FAILED : CAPI_OK;
}

capi_status nixl_capi_create_backend(struct capi_agent *agent, const char *name,
                                     const struct capi_params *params,
                                     struct capi_backend **backend_out)
{
    REQUIRE(agent, name, params, backend_out);
    struct kvf_backend_info info;
    capi_status status = find_usable(__func__, name, &info);
    if (status)
        return status;
    struct capi_backend *backend = malloc(sizeof *backend);
    if (!backend)
        return NO_MEMORY();
    *backend = (struct capi_backend){.name = info.name, .mem_types = info.mem_types};
    status = collect_params(info.name, params, &backend->params);
    if (!status)
        status = start(__func__, agent, backend);
    if (status) {
        if (backend->params)
            nixl_capi_destroy_params(backend->params);
        free(backend);
        return status;
    }
    *backend_out = backend;
    return CAPI_OK;
}

/* As in NIXL, the backend itself lasts as long as its agent. */
capi_status nixl_capi_destroy_backend(struct capi_backend *backend)
{
    REQUIRE(backend);
    return CAPI_OK;
}

struct capi_backend *agent_find_backend(struct capi_agent *agent, const char *name)
{
    pthread_mutex_lock(&agent->backends_lock);
    struct capi_backend *backend = agent->backends;
    while (backend && strcmp(backend->name, name) != 0)
        backend = backend->next;
    pthread_mutex_unlock(&agent->backends_lock);
    return backend;
}

capi_status nixl_capi_string_list_size(const struct capi_names *names, size_t *count_out)
{
    REQUIRE(names, count_out);
    *count_out = names->names.count;
    return CAPI_OK;
}

capi_status nixl_capi_string_list_get(const struct capi_names *names, size_t index,
                                      const char **name_out)
{
    REQUIRE(names, name_out);
    if (index >= names->names.count)
        return OUT_OF_RANGE(index, names->names.count);
    *name_out = names->names.items[index];
    return CAPI_OK;
}

capi_status nixl_capi_destroy_string_list(struct capi_names *names)
{
    REQUIRE(names);
    free(names->names.items);
    free(names);
    return CAPI_OK;
}

capi_status nixl_capi_mem_list_size(const struct capi_mem_types *types, size_t *count_out)
{
    REQUIRE(types, count_out);
    *count_out = types->count;
    return CAPI_OK;
}

capi_status nixl_capi_mem_list_is_empty(const struct capi_mem_types *types, bool *empty_out)
{
    REQUIRE(types, empty_out);
    *empty_out = !types->count;
    return CAPI_OK;
}

capi_status nixl_capi_mem_list_get(const struct capi_mem_types *types, size_t index,
                                   capi_mem_type *type_out)
{
    REQUIRE(types, type_out);
    if (index >= types->count)
        return OUT_OF_RANGE(index, types->count);
    *type_out = types->types[index];
    return CAPI_OK;
}

capi_status nixl_capi_destroy_mem_list(struct capi_mem_types *types)
{
    REQUIRE(types);
    free(types);
    return CAPI_OK;
}
