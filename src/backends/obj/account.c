/* The endpoint and its settings: from the options, else the variables, else the profile. No
 * address is ever guessed, and no metadata service is asked. */
#include "backends/obj/obj.h"
#include "base/text.h"

#include <stdlib.h>

#define DEFAULT_ATTEMPTS 5
#define MAX_ATTEMPTS 20

struct source {
    const char *option;
    const char *variables[2];
    const char *in_profile;
};

static const char *look_up(struct settings *settings, struct source source)
{
    const char *value = NULL;
    if (source.option)
        value = settings_keep(settings, kvf_option_text(settings->options, source.option));
    for (size_t i = 0; !value && i < COUNT_OF(source.variables) && source.variables[i]; i++)
        value = settings_variable(settings, source.variables[i]);
    return value || !source.in_profile ? value : profile_read(settings, source.in_profile);
}

/* For a switch of AWS's that chooses another server than the one that we would use. */
static void refuse_switch(struct settings *settings, const char *variable, const char *key,
                          const char *why)
{
    const char *text = look_up(settings, (struct source){NULL, {variable}, key});
    bool is_on;
    if (!text || (parse_boolean(text, &is_on) && !is_on))
        return;
    const char *in_environment = variable ? secure_getenv(variable) : NULL;
    settings_fail(settings, "%s is '%.40s', but %s",
                  in_environment && *in_environment ? variable : key, text, why);
}

static void check_name(struct settings *settings, const char *what, const char *name)
{
    size_t length = strlen(name);
    if (length > 255 || strspn(name, NAME_LETTERS) != length || *name == '.')
        settings_fail(settings,
                      "OBJ's %s '%.100s' must be up to 255 letters, digits, dots and dashes", what,
                      name);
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
static void parse_endpoint(struct settings *settings, const char *endpoint, struct account *account)
{
    const char *scheme = kvf_option_text(settings->options, "scheme");
    const char *authority = endpoint;
    if (strncasecmp(endpoint, "http://", 7) == 0 || strncasecmp(endpoint, "https://", 8) == 0) {
        scheme = endpoint[4] == ':' ? "http" : "https";
        authority += strlen(scheme) + 3;
    }
    size_t length = strcspn(authority, "/");
    if (length > 300 || !is_authority(authority, length) || strlen(authority + length) > 1)
        settings_fail(settings, "OBJ's endpoint must be [http:// or https://]host[:port], "
                                "without a user, a password or a path");
    /* No name can be put in front of an address. */
    if (*authority == '[' || strspn(authority, "0123456789.:") == length)
        account->bucket_in_host = false;
    char origin[600];
    snprintf(origin, sizeof origin, "%s://%s%s%.*s", scheme,
             account->bucket_in_host ? account->bucket : "", account->bucket_in_host ? "." : "",
             (int)length, authority);
    account->origin = settings_keep(settings, origin);
    account->host = settings_keep(settings, origin + strlen(scheme) + 3);
}

/* In botocore's order. Only a plugin of the AWS CLI reads a profile's own s3.endpoint_url. */
static const char *find_configured_endpoint(struct settings *settings)
{
    refuse_switch(settings, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                  "ignore_configured_endpoint_urls",
                  "OBJ has no default endpoint; give it endpoint_override");
    const char *endpoint =
        look_up(settings, (struct source){NULL, {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, NULL});
    if (!endpoint)
        endpoint = profile_read_service_endpoint(settings);
    if (endpoint)
        return endpoint;
    endpoint = profile_read(settings, "endpoint_url");
    const char *nested = profile_read(settings, "s3.endpoint_url");
    if (nested && (!endpoint || strcmp(nested, endpoint) != 0))
        settings_fail(settings,
                      "the AWS profile '%.100s' has an endpoint_url below `s3 =`, which counts "
                      "only in a [services] section; move it there, or into the profile itself",
                      settings->profile->name);
    return endpoint;
}

/* AWS's tools refuse these switches beside any endpoint. OBJ takes one of the kind asked for. */
static void check_endpoint_kind(struct settings *settings, const char *endpoint)
{
    static const struct {
        const char *variable, *key, *in_host;
    } kinds[] = {
        {"AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint", "fips"},
        {"AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint", "dualstack"},
        {NULL, "s3.use_dualstack_endpoint", "dualstack"},
        {NULL, "s3.use_accelerate_endpoint", "accelerate"},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        char why[200];
        snprintf(why, sizeof why, "OBJ's endpoint %.100s has no '%s' in its name; change either",
                 endpoint, kinds[i].in_host);
        if (!strcasestr(endpoint, kinds[i].in_host))
            refuse_switch(settings, kinds[i].variable, kinds[i].key, why);
    }
}

static bool wants_bucket_in_host(struct settings *settings)
{
    const char *option = kvf_option_text(settings->options, "use_virtual_addressing");
    if (*option) {
        bool is_on = false;
        if (!parse_boolean(option, &is_on))
            settings_fail(settings,
                          "OBJ's use_virtual_addressing is '%.40s'; it takes true or false",
                          option);
        return is_on;
    }
    const char *style = profile_read(settings, "s3.addressing_style");
    if (!style || strcasecmp(style, "path") == 0 || strcasecmp(style, "auto") == 0)
        return false;
    if (strcasecmp(style, "virtual") != 0)
        settings_fail(settings, "addressing_style is '%.40s'; it takes auto, path or virtual",
                      style);
    return true;
}

static void read_endpoint(struct settings *settings, struct account *account)
{
    const char *endpoint =
        look_up(settings, (struct source){"endpoint_override", {"AWS_ENDPOINT_OVERRIDE"}, NULL});
    if (!endpoint)
        endpoint = find_configured_endpoint(settings);
    if (!endpoint) {
        settings_fail(settings,
                      "OBJ needs an endpoint: the option endpoint_override, AWS_ENDPOINT_URL, "
                      "or endpoint_url in the AWS profile '%.100s'. Amazon's is "
                      "https://s3.%s.amazonaws.com",
                      account->profile.name, account->region);
        return;
    }
    account->bucket_in_host = wants_bucket_in_host(settings);
    parse_endpoint(settings, endpoint, account);
    check_endpoint_kind(settings, endpoint);
}

static void read_names(struct settings *settings, struct account *account)
{
    account->bucket = look_up(settings, (struct source){"bucket", {"AWS_DEFAULT_BUCKET"}, NULL});
    const char *region = look_up(
        settings, (struct source){"region", {"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"});
    account->region = region ? region : "us-east-1";
    if (account->bucket)
        check_name(settings, "bucket", account->bucket);
    else
        settings_fail(settings, "OBJ needs the option bucket, or AWS_DEFAULT_BUCKET");
    check_name(settings, "region", account->region);
}

static unsigned read_attempts(struct settings *settings)
{
    uint64_t attempts = DEFAULT_ATTEMPTS;
    const char *text =
        look_up(settings, (struct source){"max_attempts", {"AWS_MAX_ATTEMPTS"}, "max_attempts"});
    if (text && (!parse_number(text, &attempts) || !attempts || attempts > MAX_ATTEMPTS))
        settings_fail(settings, "OBJ's max_attempts is '%.40s'; it takes 1 to %d", text,
                      MAX_ATTEMPTS);
    return (unsigned)attempts;
}

kvf_status account_read(const kvf_options *options, struct account *account)
{
    struct settings settings = {.options = options, .profile = &account->profile};
    pthread_mutex_init(&account->lock, NULL);
    profile_locate(&settings, &account->profile);
    read_names(&settings, account);
    read_endpoint(&settings, account);
    if (!settings.status)
        settings.status = credentials_read(options, account);
    account->attempts = read_attempts(&settings);
    account->ca_bundle =
        look_up(&settings, (struct source){"ca_bundle", {"AWS_CA_BUNDLE"}, "ca_bundle"});
    account->texts = settings.texts;
    return settings.status;
}

void account_free(struct account *account)
{
    kept_texts_free(account->texts);
    credentials_drop(account->credentials);
    pthread_mutex_destroy(&account->lock);
}
