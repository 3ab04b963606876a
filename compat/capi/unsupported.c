/* Memory queries and memory views. No backend offers them, but a program that misses a symbol
 * aborts, so these refuse as NIXL does for a backend without them. */
#include "failure.h"
#include "handles.h"

#include <stdlib.h>

#define NO_VIEWS "kvferry has no memory views for GPU kernels"

struct capi_answers {
    size_t count; /* zero, as no query succeeds */
};

capi_status nixl_capi_query_mem(struct capi_agent *agent, const struct capi_descs *regions,
                                struct capi_answers *answers, const struct capi_options *options)
{
    REQUIRE(agent, regions, answers);
    if (!backends_of(options))
        return FAIL(CAPI_INVALID, "the options must name the backend to ask");
    return FAIL(CAPI_FAILED, "backend %s does not answer memory queries", options->backends);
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
    free(answers);
    return CAPI_OK;
}

capi_status nixl_capi_query_resp_list_size(const struct capi_answers *answers, size_t *count_out)
{
    REQUIRE(answers, count_out);
    *count_out = answers->count;
    return CAPI_OK;
}

capi_status nixl_capi_query_resp_list_has_value(const struct capi_answers *answers, size_t index,
                                                bool *found_out)
{
    REQUIRE(answers, found_out);
    return OUT_OF_RANGE(index, answers->count);
}

capi_status nixl_capi_query_resp_list_get_params(const struct capi_answers *answers, size_t index,
                                                 struct capi_params **params_out)
{
    REQUIRE(answers, params_out);
    return OUT_OF_RANGE(index, answers->count);
}

capi_status nixl_capi_prep_mem_view_local(struct capi_agent *agent, const struct capi_descs *descs,
                                          struct capi_view **view_out,
                                          const struct capi_options *options)
{
    (void)options;
    REQUIRE(agent, descs, view_out);
    return FAIL(CAPI_FAILED, NO_VIEWS);
}

capi_status nixl_capi_prep_mem_view_remote(struct capi_agent *agent, const struct capi_descs *descs,
                                           struct capi_view **view_out,
                                           const struct capi_options *options)
{
    (void)options;
    REQUIRE(agent, descs, view_out);
    return FAIL(CAPI_FAILED, NO_VIEWS);
}

capi_status nixl_capi_release_mem_view(struct capi_agent *agent, struct capi_view *view)
{
    REQUIRE(agent, view);
    return FAIL(CAPI_INVALID, NO_VIEWS);
}
