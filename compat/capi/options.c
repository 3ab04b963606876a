#include "failure.h"
#include "handles.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_LISTENER_PORT 8888

capi_status nixl_capi_create_opt_args(struct capi_options **options_out)
{
    REQUIRE(options_out);
    struct capi_options *options = malloc(sizeof *options);
    if (!options)
        return NO_MEMORY();
    *options = (struct capi_options){.port = DEFAULT_LISTENER_PORT};
    *options_out = options;
    return CAPI_OK;
}

capi_status nixl_capi_destroy_opt_args(struct capi_options *options)
{
    REQUIRE(options);
    free(options->backends);
    free(options->message.data);
    free(options->custom.data);
    free(options->host);
    free(options);
    return CAPI_OK;
}

bool options_include(const struct capi_options *options, const char *backend)
{
    for (const char *name = options->backends; name && *name; name += *name == ',') {
        size_t length = strcspn(name, ",");
        if (length == strlen(backend) && memcmp(name, backend, length) == 0)
            return true;
        name += length;
    }
    return false;
}

capi_status nixl_capi_opt_args_add_backend(struct capi_options *options,
                                           const struct capi_backend *backend)
{
    REQUIRE(options, backend);
    if (options_include(options, backend->name))
        return CAPI_OK;
    const char *earlier = options->backends;
    char *joined;
    if (asprintf(&joined, "%s%s%s", earlier ? earlier : "", earlier ? "," : "", backend->name) < 0)
        return NO_MEMORY();
    free(options->backends);
    options->backends = joined;
    return CAPI_OK;
}

static capi_status set_bytes(const char *call, struct bytes *bytes, const void *data, size_t length)
{
    if (length)
        REQUIRE_IN(call, data);
    void *copy;
    if (!copy_bytes(data, length, &copy))
        return NO_MEMORY_IN(call);
    free(bytes->data);
    *bytes = (struct bytes){copy, length};
    return CAPI_OK;
}

static capi_status get_bytes(const char *call, const struct bytes *bytes, void **data_out,
                             size_t *length_out)
{
    REQUIRE_IN(call, data_out, length_out);
    if (!copy_bytes(bytes->data, bytes->length, data_out))
        return NO_MEMORY_IN(call);
    *length_out = bytes->length;
    return CAPI_OK;
}

capi_status nixl_capi_opt_args_set_notif_msg(struct capi_options *options, const void *data,
                                             size_t length)
{
    static atomic_uint_least64_t last_serial;
    REQUIRE(options);
    if (length > KVF_MAX_NOTIFICATION_BYTES)
        return FAIL(CAPI_INVALID, "a notification of %zu bytes is over the limit of %zu", length,
                    KVF_MAX_NOTIFICATION_BYTES);
    capi_status status = set_bytes(__func__, &options->message, data, length);
    if (!status)
        options->message_serial = length ? ++last_serial : 0;
    return status;
}

capi_status nixl_capi_opt_args_get_notif_msg(const struct capi_options *options, void **data_out,
                                             size_t *length_out)
{
    REQUIRE(options);
    return get_bytes(__func__, &options->message, data_out, length_out);
}

capi_status nixl_capi_opt_args_set_custom_param(struct capi_options *options, const void *data,
                                                size_t length)
{
    REQUIRE(options);
    return set_bytes(__func__, &options->custom, data, length);
}

capi_status nixl_capi_opt_args_get_custom_param(const struct capi_options *options, void **data_out,
                                                size_t *length_out)
{
    REQUIRE(options);
    return get_bytes(__func__, &options->custom, data_out, length_out);
}

capi_status nixl_capi_opt_args_set_has_notif(struct capi_options *options, bool notify)
{
    REQUIRE(options);
    options->notify = notify;
    return CAPI_OK;
}

capi_status nixl_capi_opt_args_get_has_notif(const struct capi_options *options, bool *notify_out)
{
    REQUIRE(options, notify_out);
    *notify_out = options->notify;
    return CAPI_OK;
}

capi_status nixl_capi_opt_args_set_skip_desc_merge(struct capi_options *options, bool skip)
{
    REQUIRE(options);
    options->skip_merge = skip;
    return CAPI_OK;
}

capi_status nixl_capi_opt_args_get_skip_desc_merge(const struct capi_options *options,
                                                   bool *skip_out)
{
    REQUIRE(options, skip_out);
    *skip_out = options->skip_merge;
    return CAPI_OK;
}

capi_status nixl_capi_opt_args_set_ip_addr(struct capi_options *options, const char *host)
{
    REQUIRE(options, host);
    char *copy = strdup(host);
    if (!copy)
        return NO_MEMORY();
    free(options->host);
    options->host = copy;
    return CAPI_OK;
}

capi_status nixl_capi_opt_args_set_port(struct capi_options *options, uint16_t port)
{
    REQUIRE(options);
    options->port = port;
    return CAPI_OK;
}
