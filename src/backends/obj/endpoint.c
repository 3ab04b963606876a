/* The addresses of S3 and STS: those that are configured, else the region's. */
#include "backends/obj/obj.h"
#include "base/text.h"

#include <stdlib.h>

#define MAX_AUTHORITY_BYTES 300

/* The switches that choose another of Amazon's servers, by what they add to its name. */
enum {
    FIPS,
    ACCELERATE,
    DUALSTACK,
    DUALSTACK_FOR_S3,
    KINDS
};
static const struct {
    const char *variable, *key, *in_host;
} kinds[KINDS] = {
    {"AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint", "fips"},
    {NULL, "s3.use_accelerate_endpoint", "accelerate"},
    {"AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint", "dualstack"},
    {NULL, "s3.use_dualstack_endpoint", "dualstack"},
};

static bool wants(struct settings *settings, size_t kind)
{
    return settings_switch(settings, kinds[kind].variable, kinds[kind].key);
}

static const char *domain_of(const char *region, bool is_dualstack)
{
    static const char *const partitions[][3] = {
        {"cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"},
        {"eusc-", "amazonaws.eu", "api.amazonwebservices.eu"},
        {"us-iso-", "c2s.ic.gov", "api.aws.ic.gov"},
        {"us-isob-", "sc2s.sgov.gov", "api.aws.scloud"},
        {"eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"},
        {"us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"},
        {"", "amazonaws.com", "api.aws"},
    };
    size_t i = 0;
    while (strncmp(region, partitions[i][0], strlen(partitions[i][0])) != 0)
        i++;
    return partitions[i][1 + is_dualstack];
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

struct url {
    const char *scheme;
    struct word authority, path; /* the path without slashes at its end */
};

static bool is_plain_path(struct word path)
{
    for (int i = 0; i < path.length; i++) {
        if (!strchr(NAME_LETTERS "~/", path.text[i]) || strncmp(path.text + i, "/..", 3) == 0)
            return false;
    }
    return path.length <= MAX_PREFIX_BYTES;
}

/* The text is not quoted, since a malformed one may hold a password. */
static struct url parse_url(struct settings *settings, const char *whose, const char *text,
                            const char *scheme)
{
    if (strncasecmp(text, "http://", 7) == 0 || strncasecmp(text, "https://", 8) == 0) {
        scheme = text[4] == ':' ? "http" : "https";
        text += strlen(scheme) + 3;
    }
    size_t length = strcspn(text, "/");
    struct url url = {scheme, {text, (int)length}, {text + length, (int)strlen(text + length)}};
    while (url.path.length && url.path.text[url.path.length - 1] == '/')
        url.path.length--;
    if (length > MAX_AUTHORITY_BYTES || !is_authority(text, length) || !is_plain_path(url.path))
        settings_fail(settings,
                      "%s endpoint must be [http:// or https://]host[:port][/path], without a "
                      "user, a password or a query",
                      whose);
    return url;
}

/* In botocore's order. */
static const char *find_configured(struct settings *settings, const char *variable,
                                   const char *service)
{
    if (settings_switch(settings, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                        "ignore_configured_endpoint_urls"))
        return NULL;
    const char *endpoint = settings_look_up(
        settings, (struct setting_names){NULL, {variable, "AWS_ENDPOINT_URL"}, NULL});
    if (!endpoint)
        endpoint = profile_read_service_endpoint(settings, service);
    if (endpoint)
        return endpoint;
    const char *profile = settings->profile->name;
    endpoint = profile_read(settings, profile, "endpoint_url");
    /* Only a plugin of the AWS CLI reads this one. */
    const char *nested = profile_read(settings, profile, "s3.endpoint_url");
    if (nested && strcmp(service, "s3") == 0 && (!endpoint || strcmp(nested, endpoint) != 0))
        settings_fail(settings,
                      "the AWS profile '%.100s' has an endpoint_url below `s3 =`, which counts "
                      "only in a [services] section; move it there, or into the profile itself",
                      profile);
    return endpoint;
}

/* AWS's tools refuse these switches beside any endpoint. OBJ takes one of the kind asked for. */
static void check_kind(struct settings *settings, const char *endpoint)
{
    for (size_t i = 0; i < KINDS; i++) {
        const char *variable = kinds[i].variable;
        if (!strcasestr(endpoint, kinds[i].in_host) && wants(settings, i))
            settings_fail(settings,
                          "%s is on, but OBJ's endpoint %.100s has no '%s' in its name; change "
                          "either",
                          variable && settings_variable(settings, variable) ? variable
                                                                            : kinds[i].key,
                          endpoint, kinds[i].in_host);
    }
}

static const char *amazons_s3(struct settings *settings, const char *region)
{
    /* A misspelt profile must not send the objects elsewhere. */
    if (settings->profile->was_chosen)
        profile_require(settings, settings->profile->name);
    const char *stack =
        wants(settings, DUALSTACK) || wants(settings, DUALSTACK_FOR_S3) ? ".dualstack" : "";
    const char *domain = domain_of(region, false);
    if (wants(settings, ACCELERATE))
        return settings_format(settings, "s3-accelerate%s.%s", stack, domain);
    return settings_format(settings, "s3%s%s.%s.%s", wants(settings, FIPS) ? "-fips" : "", stack,
                           region, domain);
}

static bool wants_bucket_in_host(struct settings *settings, bool by_default)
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
    const char *style = profile_read(settings, settings->profile->name, "s3.addressing_style");
    if (!style || strcasecmp(style, "auto") == 0)
        return by_default;
    if (strcasecmp(style, "virtual") != 0 && strcasecmp(style, "path") != 0)
        settings_fail(settings, "addressing_style is '%.40s'; it takes auto, path or virtual",
                      style);
    return strcasecmp(style, "virtual") == 0;
}

/* Amazon's certificates cover no name with a dot. */
static bool is_host_label(const char *text)
{
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789-");
    return !text[length] && length >= 3 && length <= 63 && *text != '-' && text[length - 1] != '-';
}

void endpoint_read(struct settings *settings, struct account *account)
{
    const char *endpoint = settings_look_up(
        settings, (struct setting_names){"endpoint_override", {"AWS_ENDPOINT_OVERRIDE"}, NULL});
    if (!endpoint)
        endpoint = find_configured(settings, "AWS_ENDPOINT_URL_S3", "s3");
    bool is_default = !endpoint;
    if (is_default)
        endpoint = amazons_s3(settings, account->region);
    if (settings->status)
        return;
    struct url url =
        parse_url(settings, "OBJ's", endpoint, kvf_option_text(settings->options, "scheme"));
    check_kind(settings, endpoint);
    const char *authority = url.authority.text;
    bool is_address =
        *authority == '[' || strspn(authority, "0123456789.:") == (size_t)url.authority.length;
    bool in_host =
        wants_bucket_in_host(settings, is_default && is_host_label(account->bucket)) && !is_address;
    account->host = settings_format(settings, "%s%s%.*s", in_host ? account->bucket : "",
                                    in_host ? "." : "", url.authority.length, authority);
    account->path = settings_format(settings, "%.*s%s%s", url.path.length, url.path.text,
                                    in_host ? "" : "/", in_host ? "" : account->bucket);
    account->bucket_in_host = in_host;
    if (!settings->status)
        account->origin = settings_format(settings, "%s://%s", url.scheme, account->host);
}

const char *endpoint_of_sts(struct settings *settings, const char *region)
{
    const char *endpoint = find_configured(settings, "AWS_ENDPOINT_URL_STS", "sts");
    if (!endpoint) {
        bool is_dualstack = wants(settings, DUALSTACK);
        /* GovCloud's usual one is its FIPS endpoint. */
        bool says_fips =
            wants(settings, FIPS) && (is_dualstack || strncmp(region, "us-gov-", 7) != 0);
        return settings_format(settings, "https://sts%s.%s.%s", says_fips ? "-fips" : "", region,
                               domain_of(region, is_dualstack));
    }
    struct url url = parse_url(settings, "STS's", endpoint, "https");
    if (url.path.length)
        settings_fail(settings, "STS's endpoint cannot have a path; set AWS_ENDPOINT_URL_STS");
    return settings_format(settings, "%s://%.*s", url.scheme, url.authority.length,
                           url.authority.text);
}
