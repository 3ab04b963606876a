/* Prepared lists and requests. */
#include "failure.h"
#include "handles.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct capi_prepared {
    kvf_list *list;
    char *backends; /* for requests whose options name none */
    char peer[KVF_MAX_NAME_BYTES + 1];
};

struct capi_request {
    pthread_mutex_t lock;
    kvf_xfer *xfer; /* NULL once released */
    const char *backend;
    uint64_t message_serial; /* of the message that xfer holds; 0 for none */
    bool notifies_empty;     /* kvferry cannot attach an empty message, so it is sent afterwards */
    bool end_unseen;         /* no call has seen the latest post end */
    bool unpolled;           /* no call has asked how the latest post stands */
    char peer[KVF_MAX_NAME_BYTES + 1];
};

capi_status nixl_capi_prep_xfer_dlist(struct capi_agent *agent, const char *peer,
                                      const struct capi_descs *descs,
                                      struct capi_prepared **prepared_out,
                                      const struct capi_options *options)
{
    REQUIRE(agent, peer, descs, prepared_out);
    struct capi_prepared *prepared = calloc(1, sizeof *prepared);
    if (!prepared)
        return NO_MEMORY();
    capi_status status =
        REPORT(kvf_list_prepare(agent->core, *peer ? peer : NULL, descs->type, descs->descs.items,
                                descs->descs.count, &prepared->list));
    if (!status && backends_of(options)) {
        prepared->backends = strdup(options->backends);
        status = prepared->backends ? CAPI_OK : NO_MEMORY();
    }
    if (status) {
        nixl_capi_release_xfer_dlist_handle(agent, prepared);
        return status;
    }
    snprintf(prepared->peer, sizeof prepared->peer, "%s", peer);
    *prepared_out = prepared;
    return CAPI_OK;
}

/* The Rust crate may have destroyed the agent by now, so this must not look into it. */
capi_status nixl_capi_release_xfer_dlist_handle(struct capi_agent *agent,
                                                struct capi_prepared *prepared)
{
    REQUIRE(agent, prepared);
    kvf_list_destroy(prepared->list);
    free(prepared->backends);
    free(prepared);
    return CAPI_OK;
}

static kvf_status set_notification(struct capi_request *request, const struct capi_options *options)
{
    uint64_t serial = options->notify ? options->message_serial : 0;
    if (serial != request->message_serial) {
        kvf_status status = kvf_xfer_set_notification(request->xfer, options->message.data,
                                                      serial ? options->message.length : 0);
        if (status)
            return status;
        request->message_serial = serial;
    }
    request->notifies_empty = options->notify && !serial;
    return KVF_OK;
}

/* Takes `xfer` over, also when it fails. */
static capi_status wrap(const char *call, kvf_xfer *xfer, const char *peer,
                        const struct capi_options *options, struct capi_request **request_out)
{
    struct capi_request *request = calloc(1, sizeof *request);
    struct kvf_xfer_info info = {.size = sizeof info};
    capi_status status =
        request ? report(call, kvf_xfer_describe(xfer, &info)) : NO_MEMORY_IN(call);
    if (request && !status) {
        request->xfer = xfer;
        request->backend = info.backend;
        snprintf(request->peer, sizeof request->peer, "%s", peer);
        if (options)
            status = report(call, set_notification(request, options));
    }
    if (status) {
        kvf_xfer_destroy(xfer);
        free(request);
        return status;
    }
    pthread_mutex_init(&request->lock, NULL);
    *request_out = request;
    return CAPI_OK;
}

capi_status nixl_capi_make_xfer_req(struct capi_agent *agent, capi_op op,
                                    const struct capi_prepared *local, const int *local_indices,
                                    size_t local_count, const struct capi_prepared *remote,
                                    const int *remote_indices, size_t remote_count,
                                    struct capi_request **request_out,
                                    const struct capi_options *options)
{
    REQUIRE(agent, local, local_indices, remote, remote_indices, request_out);
    size_t count = local_count;
    if (!count || count != remote_count)
        return FAIL(
            CAPI_INVALID,
            "%zu local and %zu remote indices: a request needs as many of each, and at least one",
            local_count, remote_count);
    int64_t *indices = reallocarray(NULL, count, 2 * sizeof *indices);
    if (!indices)
        return NO_MEMORY();
    for (size_t i = 0; i < count; i++) {
        indices[i] = local_indices[i];
        indices[count + i] = remote_indices[i];
    }
    struct kvf_xfer_opts opts = {
        .size = sizeof opts,
        .flags = options && options->skip_merge ? KVF_XFER_NO_MERGE : 0,
        .backends = backends_of(options),
    };
    if (!opts.backends)
        opts.backends = local->backends ? local->backends : remote->backends;
    kvf_xfer *xfer;
    capi_status status = REPORT(kvf_xfer_pick((kvf_op)op, local->list, indices, remote->list,
                                              indices + count, count, &opts, &xfer));
    free(indices);
    return status ? status : wrap(__func__, xfer, remote->peer, options, request_out);
}

/* As in NIXL, this never merges, and any refusal of the request is CAPI_FAILED. */
capi_status nixl_capi_create_xfer_req(struct capi_agent *agent, capi_op op,
                                      const struct capi_descs *local,
                                      const struct capi_descs *remote, const char *peer,
                                      struct capi_request **request_out,
                                      const struct capi_options *options)
{
    REQUIRE(agent, local, remote, peer, request_out);
    if (local->descs.count != remote->descs.count)
        return FAIL(CAPI_FAILED, "%zu local descriptors cannot pair with %zu remote ones",
                    local->descs.count, remote->descs.count);
    struct kvf_xfer_opts opts = {
        .size = sizeof opts, .flags = KVF_XFER_NO_MERGE, .backends = backends_of(options)};
    kvf_xfer *xfer;
    if (REPORT(kvf_xfer_create(agent->core, (kvf_op)op, local->type, local->descs.items, peer,
                               remote->type, remote->descs.items, local->descs.count, &opts,
                               &xfer)))
        return CAPI_FAILED;
    return wrap(__func__, xfer, peer, options, request_out);
}

static capi_status lock_live(const char *call, const struct capi_agent *agent,
                             struct capi_request *request)
{
    REQUIRE_IN(call, agent, request);
    pthread_mutex_lock(&request->lock);
    if (request->xfer)
        return CAPI_OK;
    pthread_mutex_unlock(&request->lock);
    return FAIL_IN(call, CAPI_INVALID, "the request has been released");
}

static capi_status unlock(struct capi_request *request, capi_status status)
{
    pthread_mutex_unlock(&request->lock);
    return status;
}

/* Acts on the end of a post once, however often it is polled. */
static capi_status observe(const char *call, struct capi_agent *agent, struct capi_request *request,
                           kvf_status status)
{
    if (status == KVF_ERR_NOT_POSTED)
        return report(call, status);
    if (status == KVF_IN_PROGRESS || !request->end_unseen)
        return translate(status);
    request->end_unseen = false;
    if (!status && request->notifies_empty)
        status = kvf_notification_send(agent->core, request->peer, "", 0, request->backend);
    return report(call, status);
}

static capi_status test(const char *call, struct capi_agent *agent, struct capi_request *request)
{
    request->unpolled = false;
    return observe(call, agent, request, kvf_xfer_test(request->xfer));
}

capi_status nixl_capi_post_xfer_req(struct capi_agent *agent, struct capi_request *request,
                                    const struct capi_options *options)
{
    capi_status status = lock_live(__func__, agent, request);
    if (status)
        return status;
    if (request->end_unseen && test(__func__, agent, request) == CAPI_IN_PROGRESS)
        return unlock(
            request, FAIL(CAPI_FAILED, "the request to peer '%s' is still running", request->peer));
    if (options)
        status = REPORT(set_notification(request, options));
    if (!status) {
        request->end_unseen = true;
        request->unpolled = true;
        status = observe(__func__, agent, request, kvf_xfer_post(request->xfer));
    }
    return unlock(request, status);
}

capi_status nixl_capi_get_xfer_status(struct capi_agent *agent, struct capi_request *request)
{
    capi_status status = lock_live(__func__, agent, request);
    return status ? status : unlock(request, test(__func__, agent, request));
}

/* Rounds up, because callers divide by durations. */
static uint64_t whole_microseconds(uint64_t nanoseconds)
{
    return nanoseconds ? (nanoseconds - 1) / 1000 + 1 : 1;
}

capi_status nixl_capi_get_xfer_telemetry(struct capi_agent *agent, struct capi_request *request,
                                         struct capi_telemetry *telemetry)
{
    REQUIRE(agent, telemetry);
    if (!agent->has_telemetry)
        return FAIL(CAPI_NO_TELEMETRY, "set capture_telemetry or NIXL_TELEMETRY_ENABLE");
    capi_status status = lock_live(__func__, agent, request);
    if (status)
        return status;
    struct kvf_xfer_info info = {.size = offsetof(struct kvf_xfer_info, bytes_done)};
    status = test(__func__, agent, request);
    if (!status)
        status = REPORT(kvf_xfer_describe(request->xfer, &info));
    if (!status) {
        *telemetry = (struct capi_telemetry){
            .start_us = info.start_ns / 1000,
            .post_us = whole_microseconds(info.post_ns),
            .transfer_us = whole_microseconds(info.transfer_ns),
            .bytes = info.bytes,
            .descriptors = info.descriptors,
        };
    }
    return unlock(request, status);
}

capi_status nixl_capi_estimate_xfer_cost(struct capi_agent *agent, struct capi_request *request,
                                         const struct capi_options *options,
                                         int64_t *duration_us_out, int64_t *margin_us_out,
                                         capi_cost_method *method_out)
{
    (void)options;
    REQUIRE(duration_us_out, margin_us_out, method_out);
    capi_status status = lock_live(__func__, agent, request);
    if (status)
        return status;
    uint64_t duration_ns;
    uint64_t margin_ns;
    status = REPORT(kvf_xfer_estimate(request->xfer, &duration_ns, &margin_ns));
    if (!status) {
        *duration_us_out = (int64_t)whole_microseconds(duration_ns);
        *margin_us_out = (int64_t)(margin_ns / 1000);
        *method_out = CAPI_COST_FROM_BACKEND;
    }
    return unlock(request, status);
}

capi_status nixl_capi_query_xfer_backend(struct capi_agent *agent, struct capi_request *request,
                                         struct capi_backend **backend_out)
{
    REQUIRE(backend_out);
    capi_status status = lock_live(__func__, agent, request);
    if (status)
        return status;
    struct capi_backend *backend = agent_find_backend(agent, request->backend);
    if (backend)
        *backend_out = backend;
    else
        status = FAIL(CAPI_INVALID, "the request belongs to another agent");
    return unlock(request, status);
}

capi_status nixl_capi_release_xfer_req(struct capi_agent *agent, struct capi_request *request)
{
    capi_status status = lock_live(__func__, agent, request);
    if (status)
        return status;
    bool unpolled = request->unpolled;
    /* NIXL lets an unpolled request finish, so a program that was written for it may expect the
     * data. */
    if (request->end_unseen && test(__func__, agent, request) == CAPI_IN_PROGRESS && unpolled)
        log_warning(__func__,
                    "the running request to peer '%s' was never polled, and releasing cancels it "
                    "and its notification; call get_xfer_status until it has ended",
                    request->peer);
    status = REPORT(kvf_xfer_destroy(request->xfer));
    if (!status)
        request->xfer = NULL;
    return unlock(request, status);
}

capi_status nixl_capi_destroy_xfer_req(struct capi_request *request)
{
    REQUIRE(request);
    if (request->xfer)
        return FAIL(CAPI_WRONG_STATE, "the request has not been released");
    pthread_mutex_destroy(&request->lock);
    free(request);
    return CAPI_OK;
}
