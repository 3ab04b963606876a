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
    const char *variables[3];
    const char *in_profile;
};

kvf_status setting_keep(const char *text, char **value_out)
{
    *value_out = text && *text ? strdup(text) : NULL;
    return *value_out || !text || !*text ? KVF_OK : FAIL_NO_MEMORY("a setting");
}

static kvf_status look_up(const kvf_options *options, const struct account *account,
                          struct source source, char **value_out)
{
    kvf_status status = setting_keep(kvf_option_text(options, source.option), value_out);
    for (size_t i = 0; !status && !*value_out && i < COUNT_OF(source.variables); i++)
        status = setting_keep(source.variables[i] ? secure_getenv(source.variables[i]) : NULL,
                              value_out);
    if (status || *value_out || !source.in_profile)
        return status;
    return profile_read(&account->profile, &source.in_profile, 1, value_out);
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

static kvf_status read_endpoint(const kvf_options *options, struct account *account)
{
    const struct source source = {
        "endpoint_override",
        {"AWS_ENDPOINT_OVERRIDE", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"},
        "endpoint_url"};
    char *endpoint;
    kvf_status status = look_up(options, account, source, &endpoint);
    account->bucket_in_host = kvf_option_number(options, "use_virtual_addressing");
    if (!status && !endpoint)
        status = KVF_FAIL(KVF_ERR_BACKEND,
                          "OBJ needs an endpoint: the option endpoint_override, or "
                          "AWS_ENDPOINT_URL. Amazon's is https://s3.%s.amazonaws.com",
                          account->region);
    if (!status)
        status = parse_endpoint(endpoint, kvf_option_text(options, "scheme"), account);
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
