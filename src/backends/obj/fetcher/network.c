/* Left alone, aws-c-auth takes STS's endpoint for a host's bare name, with TLS on port 443. It also
 * waits for ever for an answer, and does not tell why a server refused. Its providers take a table
 * of HTTP functions, and three of those are wrapped here. */
#include "backends/obj/fetcher/network.h"

#include "backends/obj/fetcher/answer.h"

#include <aws/common/uri.h>
#include <aws/http/connection_manager.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/tls_channel_handler.h>
#include <stdlib.h>
#include <string.h>

#define SILENCE_MS 5000

/* The library keeps this layout to itself, so network_open() checks it. */
struct aws_auth_http_system_vtable {
    struct aws_http_connection_manager *(*new_manager)(
        struct aws_allocator *allocator, const struct aws_http_connection_manager_options *options);
    void (*release_manager)(void);
    void (*connect)(struct aws_http_connection_manager *manager,
                    aws_http_connection_manager_on_connection_setup_fn *callback, void *owner);
    void (*release_connection)(void);
    struct aws_http_stream *(*make_request)(struct aws_http_connection *connection,
                                            const struct aws_http_make_request_options *options);
    void (*more[6])(void);
};

struct http_answer http_answer;

/* One provider is at work at a time, with one request. */
static struct aws_uri sts;
static bool asks_sts;
static struct aws_http_make_request_options request;
static aws_http_connection_manager_on_connection_setup_fn *on_connection;

/* s2n would hold the failure back for up to half a minute. */
static void take_handshake(struct aws_channel_handler *handler, struct aws_channel_slot *slot,
                           int error, void *unused)
{
    (void)handler;
    (void)slot;
    (void)unused;
    if (error)
        fail("%s. Is the server's certificate trusted by the host, or in ca_bundle?",
             aws_error_str(error));
}

static struct aws_http_connection_manager *
new_manager(struct aws_allocator *allocator,
            const struct aws_http_connection_manager_options *given)
{
    static const struct proxy_env_var_settings no_proxy = {.env_var_type = AWS_HPEV_DISABLE};
    struct aws_http_connection_manager_options options = *given;
    struct aws_tls_connection_options tls = {0};
    options.proxy_ev_settings = &no_proxy;
    options.response_first_byte_timeout_ms = SILENCE_MS;
    bool has_tls = given->tls_connection_options;
    if (asks_sts) {
        has_tls = aws_byte_cursor_eq_c_str(&sts.scheme, "https");
        options.host = sts.host_name;
        options.port = has_tls ? 443 : 80;
        options.port = sts.port ? sts.port : options.port;
    }
    if (has_tls) {
        aws_tls_connection_options_init_from_ctx(&tls, given->tls_connection_options->ctx);
        aws_tls_connection_options_set_server_name(&tls, allocator, &options.host);
        tls.on_negotiation_result = take_handshake;
    }
    options.tls_connection_options = has_tls ? &tls : NULL;
    struct aws_http_connection_manager *manager =
        aws_http_connection_manager_new(allocator, &options);
    aws_tls_connection_options_clean_up(&tls);
    return manager;
}

static void take_connection(struct aws_http_connection *connection, int error, void *owner)
{
    http_answer = (struct http_answer){.error = error};
    on_connection(connection, error, owner);
}

static void get_connection(struct aws_http_connection_manager *manager,
                           aws_http_connection_manager_on_connection_setup_fn *callback,
                           void *owner)
{
    on_connection = callback;
    aws_http_connection_manager_acquire_connection(manager, take_connection, owner);
}

static int take_body(struct aws_http_stream *stream, const struct aws_byte_cursor *data,
                     void *owner)
{
    if (data->len >= sizeof http_answer.text - http_answer.length)
        return aws_raise_error(AWS_ERROR_SHORT_BUFFER);
    memcpy(http_answer.text + http_answer.length, data->ptr, data->len);
    http_answer.length += data->len;
    return request.on_response_body(stream, data, owner);
}

static void take_end(struct aws_http_stream *stream, int error, void *owner)
{
    aws_http_stream_get_incoming_response_status(stream, &http_answer.status);
    http_answer.status = http_answer.status < 0 ? 0 : http_answer.status;
    http_answer.error = error;
    request.on_complete(stream, error, owner);
}

static struct aws_http_stream *make_request(struct aws_http_connection *connection,
                                            const struct aws_http_make_request_options *given)
{
    struct aws_http_make_request_options options = *given;
    request = *given;
    http_answer = (struct http_answer){.status = 0};
    options.on_response_body = take_body;
    options.on_complete = take_end;
    return aws_http_connection_make_request(connection, &options);
}

static struct aws_client_bootstrap *new_bootstrap(struct aws_allocator *allocator)
{
    struct aws_event_loop_group *loop = aws_event_loop_group_new_default(allocator, 1, NULL);
    if (!loop)
        return NULL;
    struct aws_host_resolver_default_options names = {.max_entries = 4, .el_group = loop};
    struct aws_client_bootstrap_options options = {
        .event_loop_group = loop,
        .host_resolver = aws_host_resolver_new_default(allocator, &names)};
    return options.host_resolver ? aws_client_bootstrap_new(allocator, &options) : NULL;
}

/* Without a bundle, aws-c-io looks for the host's certificates where distributions keep them. */
static struct aws_tls_ctx *new_tls(struct aws_allocator *allocator, const char *ca_bundle)
{
    struct aws_tls_ctx_options options;
    aws_tls_ctx_options_init_default_client(&options, allocator);
    if (*ca_bundle &&
        aws_tls_ctx_options_override_default_trust_store_from_path(&options, NULL, ca_bundle))
        return NULL;
    return aws_tls_client_ctx_new(allocator, &options);
}

struct network network_open(const char *sts_url, const char *ca_bundle)
{
    static struct aws_auth_http_system_vtable functions;
    struct aws_allocator *allocator = aws_default_allocator();
    functions = *g_aws_credentials_provider_http_function_table;
    if (functions.new_manager != aws_http_connection_manager_new ||
        functions.connect != aws_http_connection_manager_acquire_connection ||
        functions.make_request != aws_http_connection_make_request)
        fail("this version of aws-c-auth is not supported; build with 1.0");
    functions.new_manager = new_manager;
    functions.connect = get_connection;
    functions.make_request = make_request;

    asks_sts = sts_url;
    if (asks_sts) {
        struct aws_byte_cursor text = aws_byte_cursor_from_c_str(sts_url);
        /* The variable becomes the Host header. */
        if (aws_uri_init_parse(&sts, allocator, &text) ||
            setenv("AWS_ENDPOINT_URL_STS", strstr(sts_url, "://") + 3, 1))
            fail("the endpoint is malformed");
    }
    struct network network = {new_bootstrap(allocator), NULL, &functions};
    if (!network.bootstrap)
        fail("%s", aws_error_str(aws_last_error()));
    network.tls = new_tls(allocator, ca_bundle);
    if (!network.tls)
        fail("cannot read the certificates to trust, in %s", *ca_bundle ? ca_bundle : "/etc");
    return network;
}
