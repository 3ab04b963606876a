/* The endpoint and its settings: from the options, else the variables, else the profile. No
 * address is ever guessed, and no metadata service is asked. */
#include "backends/obj/obj.h"
#include "base/text.h"

#include <stdlib.h>

#define DEFAULT_ATTEMPTS 5
#define MOST_ATTEMPTS 20
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

struct source {
    const char *option;
    const char *variables[2];
    const char *in_profile;
};

kvf_status setting_keep(const char *text, char **value_out)
{
    *value_out = text && *text ? strdup(text) : NULL;
    return *value_out || !text || !*text ? KVF_OK : FAIL_NO_MEMORY("a setting");
}

kvf_status setting_from_variable(const char *name, char **value_out)
{
    char *in_file = NULL;
    *value_out = NULL;
    kvf_status status = getenv(name) ? KVF_OK : kvf_setting(name, &in_file);
    if (!status)
        status = setting_keep(in_file ? in_file : secure_getenv(name), value_out);
    kvf_free(in_file);
    return status;
}

static kvf_status look_up(const kvf_options *options, const struct account *account,
                          struct source source, char **value_out)
{
    kvf_status status =
        setting_keep(source.option ? kvf_option_text(options, source.option) : NULL, value_out);
    for (size_t i = 0; !status && !*value_out && i < COUNT_OF(source.variables); i++)
        status =
            source.variables[i] ? setting_from_variable(source.variables[i], value_out) : KVF_OK;
    if (status || *value_out || !source.in_profile)
        return status;
    return profile_read(&account->profile, source.in_profile, value_out);
}

/* For a switch of AWS's that chooses another server than the one that we would use. */
static kvf_status refuse_switch(const struct account *account, const char *variable,
                                const char *key, const char *why)
{
    char *text;
    bool is_on = false;
    kvf_status status = look_up(NULL, account, (struct source){NULL, {variable}, key}, &text);
    if (!status && text && (!parse_boolean(text, &is_on) || is_on)) {
        const char *in_environment = variable ? secure_getenv(variable) : NULL;
        status = KVF_FAIL(KVF_ERR_BACKEND, "%s is '%.40s', but %s",
                          in_environment && *in_environment ? variable : key, text, why);
    }
    free(text);
    return status;
}

static bool is_a_name(const char *text)
{
    size_t length = strlen(text);
    return length <= 255 && strspn(text, NAME_LETTERS) == length && *text != '.';
}

static bool is_authority(const char *text, size_t length)
{
    const char *end = text + length;
    const char *port = text + strspn(text, NAME_LETTERS);
    if (*text == '[') {
        port = text + 1 + strspn(text + 1, "0123456789abcdefABCDEF:.");
        if (*port++ != ']')
            return false;
    }
    if (port == text || port == end)
        return port != text;
    char *after = NULL;
    bool has_digits = *port == ':' && strspn(port + 1, "0123456789");
    unsigned long number = has_digits ? strtoul(port + 1, &after, 10) : 0;
    return after == end && number >= 1 && number <= UINT16_MAX;
}

/* The endpoint is not quoted, since a malformed one may hold a password. */
static kvf_status parse_endpoint(const char *endpoint, const char *scheme, struct account *account)
{
    const char *authority = endpoint;
    if (strncasecmp(endpoint, "http://", 7) == 0 || strncasecmp(endpoint, "https://", 8) == 0) {
        scheme = endpoint[4] == ':' ? "http" : "https";
        authority += strlen(scheme) + 3;
    }
    size_t length = strcspn(authority, "/");
    if (length > 300 || !is_authority(authority, length) || strlen(authority + length) > 1)
        return KVF_FAIL(KVF_ERR_BACKEND, "OBJ's endpoint must be [http:// or https://]host[:port], "
                                         "without a user, a password or a path");
    /* No name can be put in front of an address. */
    if (*authority == '[' || strspn(authority, "0123456789.:") == length)
        account->bucket_in_host = false;
    char *origin;
    if (asprintf(&origin, "%s://%s%s%.*s", scheme, account->bucket_in_host ? account->bucket : "",
                 account->bucket_in_host ? "." : "", (int)length, authority) < 0)
        return FAIL_NO_MEMORY("a setting");
    account->origin = origin;
    account->host = origin + strlen(scheme) + 3;
    return KVF_OK;
}

/* In botocore's order. Only a plugin of the AWS CLI reads a profile's own s3.endpoint_url. */
static kvf_status find_configured_endpoint(const struct account *account, char **endpoint_out)
{
    const struct source variables = {NULL, {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, NULL};
    kvf_status status = refuse_switch(account, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                                      "ignore_configured_endpoint_urls",
                                      "OBJ has no default endpoint; give it endpoint_override");
    if (!status)
        status = look_up(NULL, account, variables, endpoint_out);
    if (!status && !*endpoint_out)
        status = profile_read_service_endpoint(&account->profile, endpoint_out);
    if (status || *endpoint_out)
        return status;
    char *nested = NULL;
    status = profile_read(&account->profile, "endpoint_url", endpoint_out);
    if (!status)
        status = profile_read(&account->profile, "s3.endpoint_url", &nested);
    if (!status && nested && (!*endpoint_out || strcmp(nested, *endpoint_out) != 0))
        status = KVF_FAIL(KVF_ERR_BACKEND,
                          "the AWS profile '%.100s' has an endpoint_url below `s3 =`, which counts "
                          "only in a [services] section; move it there, or into the profile itself",
                          account->profile.name);
    free(nested);
    return status;
}

/* AWS's tools refuse these beside any endpoint. We let one pass that is of the kind asked for. */
static kvf_status check_endpoint_kind(const struct account *account, const char *endpoint)
{
    static const struct {
        const char *variable, *key, *in_host;
    } kinds[] = {
        {"AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint", "fips"},
        {"AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint", "dualstack"},
        {NULL, "s3.use_dualstack_endpoint", "dualstack"},
        {NULL, "s3.use_accelerate_endpoint", "accelerate"},
    };
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < COUNT_OF(kinds); i++) {
        char why[200];
        snprintf(why, sizeof why, "OBJ's endpoint %.100s has no '%s' in its name; change either",
                 endpoint, kinds[i].in_host);
        if (!strcasestr(endpoint, kinds[i].in_host))
            status = refuse_switch(account, kinds[i].variable, kinds[i].key, why);
    }
    return status;
}

static kvf_status read_addressing(const kvf_options *options, struct account *account)
{
    const char *option = kvf_option_text(options, "use_virtual_addressing");
    if (*option && !parse_boolean(option, &account->bucket_in_host))
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "OBJ's use_virtual_addressing is '%.40s'; it takes true or false", option);
    char *style = NULL;
    kvf_status status =
        *option ? KVF_OK : profile_read(&account->profile, "s3.addressing_style", &style);
    if (!status && style) {
        account->bucket_in_host = strcasecmp(style, "virtual") == 0;
        if (!account->bucket_in_host && strcasecmp(style, "path") != 0 &&
            strcasecmp(style, "auto") != 0)
            status = KVF_FAIL(KVF_ERR_BACKEND,
                              "addressing_style is '%.40s'; it takes auto, path or virtual", style);
    }
    free(style);
    return status;
}

static kvf_status read_endpoint(const kvf_options *options, struct account *account)
{
    const struct source override = {"endpoint_override", {"AWS_ENDPOINT_OVERRIDE"}, NULL};
    char *endpoint;
    kvf_status status = look_up(options, account, override, &endpoint);
    if (!status && !endpoint)
        status = find_configured_endpoint(account, &endpoint);
    if (!status && !endpoint)
        status = KVF_FAIL(KVF_ERR_BACKEND,
                          "OBJ needs an endpoint: the option endpoint_override, AWS_ENDPOINT_URL, "
                          "or endpoint_url in the AWS profile '%.100s'. Amazon's is "
                          "https://s3.%s.amazonaws.com",
                          account->profile.name, account->region);
    if (!status)
        status = read_addressing(options, account);
    if (!status)
        status = parse_endpoint(endpoint, kvf_option_text(options, "scheme"), account);
    if (!status)
        status = check_endpoint_kind(account, endpoint);
    free(endpoint);
    return status;
}

static kvf_status read_names(const kvf_options *options, struct account *account)
{
    const struct source region = {"region", {"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"};
    kvf_status status =
        look_up(options, account, (struct source){"bucket", {"AWS_DEFAULT_BUCKET"}, NULL},
                &account->bucket);
    if (!status)
        status = look_up(options, account, region, &account->region);
    if (!status && !account->region)
        status = setting_keep("us-east-1", &account->region);
    if (status)
        return status;
    if (!account->bucket)
        return KVF_FAIL(KVF_ERR_BACKEND, "OBJ needs the option bucket, or AWS_DEFAULT_BUCKET");
    bool bucket_is_sound = is_a_name(account->bucket);
    if (!bucket_is_sound || !is_a_name(account->region))
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "OBJ's %s '%.100s' must be up to 255 letters, digits, dots and dashes",
                        bucket_is_sound ? "region" : "bucket",
                        bucket_is_sound ? account->region : account->bucket);
    return KVF_OK;
}

static kvf_status read_attempts(const kvf_options *options, struct account *account)
{
    char *text;
    uint64_t attempts = DEFAULT_ATTEMPTS;
    kvf_status status =
        look_up(options, account,
                (struct source){"max_attempts", {"AWS_MAX_ATTEMPTS"}, "max_attempts"}, &text);
    if (!status && text &&
        (!parse_number(text, &attempts) || !attempts || attempts > MOST_ATTEMPTS))
        status = KVF_FAIL(KVF_ERR_BACKEND, "OBJ's max_attempts is '%.40s'; it takes 1 to %d", text,
                          MOST_ATTEMPTS);
    account->attempts = (unsigned)attempts;
    free(text);
    return status;
}

kvf_status account_read(const kvf_options *options, struct account *account)
{
    pthread_mutex_init(&account->lock, NULL);
    kvf_status status = profile_locate(&account->profile);
    if (!status)
        status = read_names(options, account);
    if (!status)
        status = read_endpoint(options, account);
    if (!status)
        status = credentials_read(options, account);
    if (!status)
        status = read_attempts(options, account);
    if (!status)
        status =
            look_up(options, account, (struct source){"ca_bundle", {"AWS_CA_BUNDLE"}, "ca_bundle"},
                    &account->ca_bundle);
    return status;
}

void account_free(struct account *account)
{
    free(account->origin);
    free(account->bucket);
    free(account->region);
    free(account->ca_bundle);
    credentials_drop(account->credentials);
    profile_free(&account->profile);
    pthread_mutex_destroy(&account->lock);
}
