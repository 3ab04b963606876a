/* Fetches one set of credentials with aws-c-auth; see protocol.h.
 *
 * It is a program of its own since that library starts threads that a fork() would lose, aborts
 * when memory is short, cannot stop a credential_process, and brings a TLS library and a libcrypto
 * that may clash with the application's. */
#include "backends/obj/fetcher/answer.h"
#include "backends/obj/fetcher/network.h"
#include "backends/obj/fetcher/protocol.h"

#include <aws/common/date_time.h>
#include <aws/sdkutils/aws_profile.h>
#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The other providers try again by themselves. */
#define WEB_IDENTITY_ATTEMPTS 3

static char **arguments;
static char **step;

static bool step_is(const char *kind)
{
    return strcmp(step[STEP_KIND], kind) == 0;
}

static const char *sts_url(void)
{
    return step_is(KIND_ROLE) || step_is(KIND_WEB_IDENTITY) ? arguments[ARG_STS_URL] : NULL;
}

static struct aws_byte_cursor text_of(const char *text)
{
    return aws_byte_cursor_from_c_str(text);
}

/* So that a provider reads no file of its own accord. */
static struct aws_profile_collection *profile_with(const char *command)
{
    char *text;
    if (asprintf(&text, "[default]\ncredential_process = %s\n", command) < 0)
        fail("out of memory");
    struct aws_byte_buf buffer = aws_byte_buf_from_c_str(text);
    struct aws_profile_collection *profiles =
        aws_profile_collection_new_from_buffer(aws_default_allocator(), &buffer, AWS_PST_CONFIG);
    free(text);
    return profiles;
}

static struct aws_credentials_provider *new_role_provider(const struct network *network,
                                                          const struct aws_credentials *source)
{
    struct aws_allocator *allocator = aws_default_allocator();
    if (!source)
        fail("it has no source");
    struct aws_credentials_provider_static_options keys = {
        .access_key_id = aws_credentials_get_access_key_id(source),
        .secret_access_key = aws_credentials_get_secret_access_key(source),
        .session_token = aws_credentials_get_session_token(source)};
    struct aws_credentials_provider_sts_options options = {
        .bootstrap = network->bootstrap,
        .tls_ctx = network->tls,
        .function_table = network->functions,
        .creds_provider = aws_credentials_provider_new_static(allocator, &keys),
        .role_arn = text_of(step[STEP_ROLE]),
        .session_name = text_of(step[STEP_SESSION_NAME]),
        .external_id = text_of(step[STEP_INPUT]),
        .duration_seconds = (uint16_t)strtoul(step[STEP_SECONDS], NULL, 10),
        .profile_collection_cached = profile_with("")};
    return aws_credentials_provider_new_sts(allocator, &options);
}

static struct aws_credentials_provider *new_provider(const struct aws_credentials *source)
{
    struct aws_allocator *allocator = aws_default_allocator();
    if (step_is(KIND_KEYS))
        return aws_credentials_provider_new_environment(
            allocator, &(struct aws_credentials_provider_environment_options){{NULL, NULL}});
    if (step_is(KIND_PROCESS))
        return aws_credentials_provider_new_process(
            allocator, &(struct aws_credentials_provider_process_options){
                           .profile_to_use = text_of("default"),
                           .config_profile_collection_cached = profile_with(step[STEP_INPUT])});

    setenv("AWS_REGION", arguments[ARG_REGION], 1);
    struct network network = network_open(sts_url(), arguments[ARG_CA_BUNDLE]);
    if (step_is(KIND_CONTAINER))
        return aws_credentials_provider_new_ecs_from_environment(
            allocator, &(struct aws_credentials_provider_ecs_environment_options){
                           .bootstrap = network.bootstrap,
                           .tls_ctx = network.tls,
                           .function_table = network.functions});
    if (step_is(KIND_INSTANCE))
        return aws_credentials_provider_new_imds(allocator,
                                                 &(struct aws_credentials_provider_imds_options){
                                                     .bootstrap = network.bootstrap,
                                                     .function_table = network.functions,
                                                     .imds_endpoint = text_of(step[STEP_INPUT])});
    if (step_is(KIND_ROLE))
        return new_role_provider(&network, source);
    if (access(step[STEP_INPUT], R_OK) != 0)
        fail("cannot read the token: %s", strerror(errno));
    return aws_credentials_provider_new_sts_web_identity(
        allocator, &(struct aws_credentials_provider_sts_web_identity_options){
                       .bootstrap = network.bootstrap,
                       .tls_ctx = network.tls,
                       .function_table = network.functions,
                       .region = text_of(arguments[ARG_REGION]),
                       .role_arn = text_of(step[STEP_ROLE]),
                       .role_session_name = text_of(step[STEP_SESSION_NAME]),
                       .token_file_path = text_of(step[STEP_INPUT])});
}

static struct {
    sem_t is_ready;
    struct aws_credentials *credentials;
    int error;
} outcome;

static void take_outcome(struct aws_credentials *credentials, int error, void *unused)
{
    (void)unused;
    if (credentials)
        aws_credentials_acquire(credentials);
    outcome.credentials = credentials;
    outcome.error = error;
    sem_post(&outcome.is_ready);
}

/* Of a server's words only the code is told, since the rest may quote a token. */
static _Noreturn void fail_with_outcome(void)
{
    char code[49] = "";
    const char *element = strstr(http_answer.text, "<Code>");
    if (element)
        sscanf(element, "<Code>%48[A-Za-z]", code);
    if (step_is(KIND_PROCESS))
        fail("it failed, or printed no credentials; run it by hand to see why");
    if (http_answer.status >= 300)
        fail("the server refused (HTTP %d%s%s)", http_answer.status, *code ? " " : "", code);
    int error = http_answer.error ? http_answer.error : outcome.error;
    fail("%s", error ? aws_error_str(error) : "the answer has no credentials");
}

static const struct aws_credentials *run_step(const struct aws_credentials *source)
{
    answer_set_subject(step[STEP_DESCRIPTION], sts_url());
    struct aws_credentials_provider *provider = new_provider(source);
    if (!provider)
        fail("%s", aws_error_str(aws_last_error()));
    for (unsigned attempts = 1;; attempts++) {
        http_answer = (struct http_answer){.status = 0};
        if (aws_credentials_provider_get_credentials(provider, take_outcome, NULL))
            fail("%s", aws_error_str(aws_last_error()));
        while (sem_wait(&outcome.is_ready) != 0) {
        }
        if (outcome.credentials)
            return outcome.credentials;
        if (!step_is(KIND_WEB_IDENTITY) || attempts == WEB_IDENTITY_ATTEMPTS ||
            (http_answer.status && http_answer.status < 500))
            fail_with_outcome();
        usleep(attempts * 100000);
    }
}

/* For a role, aws-c-auth assumes that STS grants the time that was asked for. */
static uint64_t expiry_of(const struct aws_credentials *credentials)
{
    const char *element = strstr(http_answer.text, "<Expiration>");
    char text[64];
    struct aws_date_time date;
    if (step_is(KIND_ROLE) && element && sscanf(element, "<Expiration>%63[^<]", text) == 1) {
        struct aws_byte_cursor cursor = text_of(text);
        if (!aws_date_time_init_from_str_cursor(&date, &cursor, AWS_DATE_FORMAT_ISO_8601))
            return (uint64_t)aws_date_time_as_epoch_secs(&date);
    }
    return aws_credentials_get_expiration_timepoint_seconds(credentials);
}

int main(int count, char **values)
{
    if (count <= ARG_STEPS || (count - ARG_STEPS) % STEP_ARGUMENTS) {
        fputs("kvferry's OBJ backend runs this program, to fetch its credentials.\n", stderr);
        return 2;
    }
    arguments = values;
    step = values + ARG_STEPS;
#ifdef SYS_close_range
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0); /* the application's */
#endif
    answer_watch();
    sem_init(&outcome.is_ready, 0, 0);
    aws_auth_library_init(aws_default_allocator());

    const struct aws_credentials *credentials = run_step(NULL);
    while (step[STEP_ARGUMENTS]) {
        step += STEP_ARGUMENTS;
        credentials = run_step(credentials);
    }
    succeed(credentials, expiry_of(credentials));
}
