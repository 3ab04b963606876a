/* Memory views. No backend offers them, but a program that misses a symbol
 * aborts, so these refuse as NIXL does for a backend without them. */
#include "failure.h"
#include "handles.h"

#define NO_VIEWS "kvferry has no memory views for GPU kernels"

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
