#include "failure.h"
#include "handles.h"

#include <stdlib.h>
#include <string.h>

struct capi_iterator {
    const struct capi_params *params;
    size_t position;
};

capi_status nixl_capi_create_params(struct capi_params **params_out)
{
    REQUIRE(params_out);
    struct capi_params *params = calloc(1, sizeof *params);
    if (!params)
        return NO_MEMORY();
    *params_out = params;
    return CAPI_OK;
}

capi_status nixl_capi_destroy_params(struct capi_params *params)
{
    REQUIRE(params);
    for (size_t i = 0; i < params->entries.count; i++) {
        free(params->entries.items[i].key);
        free(params->entries.items[i].value);
    }
    free(params->entries.items);
    free(params);
    return CAPI_OK;
}

static struct param *find_or_add(struct capi_params *params, const char *key)
{
    for (size_t i = 0; i < params->entries.count; i++) {
        if (strcmp(params->entries.items[i].key, key) == 0)
            return &params->entries.items[i];
    }
    char *copy = RESERVE_ONE_MORE(params->entries) ? strdup(key) : NULL;
    if (!copy)
        return NULL;
    struct param *param = &params->entries.items[params->entries.count++];
    *param = (struct param){.key = copy};
    return param;
}

capi_status nixl_capi_params_add(struct capi_params *params, const char *key, const char *value)
{
    REQUIRE(params, key, value);
    char *copy = strdup(value);
    struct param *param = copy ? find_or_add(params, key) : NULL;
    if (!param) {
        free(copy);
        return NO_MEMORY();
    }
    free(param->value);
    param->value = copy;
    return CAPI_OK;
}

capi_status nixl_capi_params_is_empty(const struct capi_params *params, bool *empty_out)
{
    REQUIRE(params, empty_out);
    *empty_out = !params->entries.count;
    return CAPI_OK;
}

capi_status nixl_capi_params_create_iterator(const struct capi_params *params,
                                             struct capi_iterator **iterator_out)
{
    REQUIRE(params, iterator_out);
    struct capi_iterator *iterator = malloc(sizeof *iterator);
    if (!iterator)
        return NO_MEMORY();
    *iterator = (struct capi_iterator){.params = params};
    *iterator_out = iterator;
    return CAPI_OK;
}

capi_status nixl_capi_params_iterator_next(struct capi_iterator *iterator, const char **key_out,
                                           const char **value_out, bool *more_out)
{
    REQUIRE(iterator, key_out, value_out, more_out);
    const struct capi_params *params = iterator->params;
    if (iterator->position < params->entries.count) {
        const struct param *param = &params->entries.items[iterator->position++];
        *key_out = param->key;
        *value_out = param->value;
    }
    *more_out = iterator->position < params->entries.count;
    return CAPI_OK;
}

capi_status nixl_capi_params_destroy_iterator(struct capi_iterator *iterator)
{
    REQUIRE(iterator);
    free(iterator);
    return CAPI_OK;
}
