/* Asking a storage backend which files or objects exist. */
#include "failure.h"
#include "handles.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct capi_answers {
    kvf_mem_type type;
    ARRAY(struct kvf_stored) found;
};

capi_status nixl_capi_query_mem(struct capi_agent *agent, const struct capi_descs *regions,
                                struct capi_answers *answers, const struct capi_options *options)
{
    REQUIRE(agent, regions, answers);
    if (!backends_of(options))
        return FAIL(CAPI_INVALID, "the options must name the backend to ask");
    size_t count = regions->descs.count;
    if (!RESERVE(answers->found, count))
        return NO_MEMORY();
    if (REPORT(kvf_storage_query(agent->core, regions->type, names_of(regions), count,
                                 options->backends, answers->found.items)))
        return CAPI_FAILED;
    answers->type = regions->type;
    answers->found.count = count;
    return CAPI_OK;
}

capi_status nixl_capi_create_query_resp_list(struct capi_answers **answers_out)
{
    REQUIRE(answers_out);
    struct capi_answers *answers = calloc(1, sizeof *answers);
    if (!answers)
        return NO_MEMORY();
    *answers_out = answers;
    return CAPI_OK;
}

capi_status nixl_capi_destroy_query_resp_list(struct capi_answers *answers)
{
    REQUIRE(answers);
    free(answers->found.items);
    free(answers);
    return CAPI_OK;
}

capi_status nixl_capi_query_resp_list_size(const struct capi_answers *answers, size_t *count_out)
{
    REQUIRE(answers, count_out);
    *count_out = answers->found.count;
    return CAPI_OK;
}

capi_status nixl_capi_query_resp_list_has_value(const struct capi_answers *answers, size_t index,
                                                bool *found_out)
{
    REQUIRE(answers, found_out);
    if (index >= answers->found.count)
        return OUT_OF_RANGE(index, answers->found.count);
    *found_out = answers->found.items[index].exists;
    return CAPI_OK;
}

static capi_status add_number(struct capi_params *params, const char *key, int64_t number)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, number);
    return nixl_capi_params_add(params, key, text);
}

capi_status nixl_capi_query_resp_list_get_params(const struct capi_answers *answers, size_t index,
                                                 struct capi_params **params_out)
{
    REQUIRE(answers, params_out);
    if (index >= answers->found.count)
        return OUT_OF_RANGE(index, answers->found.count);
    const struct kvf_stored *found = &answers->found.items[index];
    if (!found->exists)
        return FAIL(CAPI_INVALID, "nothing was found for descriptor %zu", index);
    struct capi_params *params;
    capi_status status = nixl_capi_create_params(&params);
    if (status)
        return status;
    status = add_number(params, "size", (int64_t)found->length);
    if (!status && answers->type != KVF_MEM_OBJECT)
        status = add_number(params, "mode", found->mode);
    if (!status)
        status = add_number(params, "mtime", found->modified_s);
    if (status)
        nixl_capi_destroy_params(params);
    else
        *params_out = params;
    return status;
}
