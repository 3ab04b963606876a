/* Who we are to the store. Credentials from a profile are read again when the store turns a call
 * down, since whatever renews temporary ones rewrites that file. */
#include "backends/obj/obj.h"

#include <stdlib.h>

static const char *const option_names[CREDENTIAL_PARTS] = {"access_key", "secret_key",
                                                           "session_token"};

void credentials_drop(struct credentials *credentials)
{
    if (!credentials || atomic_fetch_sub(&credentials->references, 1) != 1)
        return;
    kept_texts_free(credentials->texts);
    free(credentials);
}

static bool fits_a_header(const char *text)
{
    for (; text && *text; text++) {
        if (*text <= ' ' || *text > '~')
            return false;
    }
    return true;
}

static void check(struct settings *settings, const char *const *parts)
{
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++) {
        if (!fits_a_header(parts[i]))
            settings_fail(settings, "OBJ's %s has a blank or a character outside ASCII",
                          option_names[i]);
    }
    if (!parts[ACCESS_KEY] || !parts[SECRET_KEY])
        settings_fail(settings,
                      "OBJ needs credentials: the options access_key and secret_key, "
                      "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or both keys in the AWS "
                      "profile '%.100s'",
                      settings->profile->name);
}

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define PASS_KEYS                                                                                  \
    ", which OBJ does not support. Give it that identity's keys: `aws configure "                  \
    "export-credentials --format env` prints them"

/* These keys choose an identity that only a request to AWS, or another program, can supply. */
static void refuse_keys(struct settings *settings, const char *const *names)
{
    for (; *names; names++) {
        if (profile_read(settings, *names))
            settings_fail(settings, "the AWS profile '%.100s' has %s" PASS_KEYS,
                          settings->profile->name, *names);
    }
}

static void refuse_variables(struct settings *settings, const char *const *names)
{
    for (; *names; names++) {
        if (settings_variable(settings, *names))
            settings_fail(settings, "the environment has %s" PASS_KEYS, *names);
    }
}

/* Reads no other part without an access key, so that a stray token never joins another file's keys.
 * Returns whether the file has an access key. */
static bool read_file(struct settings *settings, enum profile_file_kind file, const char **parts)
{
    static const char *const names[] = {"aws_access_key_id", "aws_secret_access_key",
                                        "aws_session_token", "aws_security_token"};
    profile_read_file(settings, file, names, 1, parts);
    if (!parts[ACCESS_KEY])
        return false;
    profile_read_file(settings, file, names, CREDENTIAL_PARTS, parts);
    if (!parts[SESSION_TOKEN])
        profile_read_file(settings, file, &names[CREDENTIAL_PARTS], 1, &parts[SESSION_TOKEN]);
    return true;
}

/* In botocore's order, so that keys are used exactly where AWS's own tools would use them. */
static void read_profile(struct settings *settings, const char **parts)
{
    refuse_keys(settings,
                LIST("web_identity_token_file", "role_arn", "sso_account_id", "sso_role_name"));
    if (read_file(settings, CREDENTIALS_FILE, parts))
        return;
    refuse_keys(settings, LIST("login_session", "credential_process"));
    if (read_file(settings, CONFIG_FILE, parts))
        return;
    refuse_keys(settings,
                LIST("source_profile", "credential_source", "sso_session", "sso_start_url"));
}

/* Returns whether there is an access key. */
static bool read_variables(struct settings *settings, const char **parts)
{
    parts[ACCESS_KEY] = settings_variable(settings, "AWS_ACCESS_KEY_ID");
    if (!parts[ACCESS_KEY])
        return false;
    parts[SECRET_KEY] = settings_variable(settings, "AWS_SECRET_ACCESS_KEY");
    parts[SESSION_TOKEN] = settings_variable(settings, "AWS_SESSION_TOKEN");
    if (!parts[SESSION_TOKEN])
        parts[SESSION_TOKEN] = settings_variable(settings, "AWS_SECURITY_TOKEN");
    return true;
}

/* All three parts come from one place, so that a stray token never joins another identity's keys.
 */
static void read_first(struct settings *settings, struct account *account, const char **parts)
{
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++)
        parts[i] = settings_keep(settings, kvf_option_text(settings->options, option_names[i]));
    if (parts[ACCESS_KEY] || parts[SECRET_KEY])
        return;
    if (parts[SESSION_TOKEN])
        settings_fail(settings, "OBJ's option session_token needs the option access_key");
    if (read_variables(settings, parts))
        return;
    account->follows_profile = true;
    refuse_variables(settings, LIST("AWS_WEB_IDENTITY_TOKEN_FILE"));
    read_profile(settings, parts);
    if (!parts[ACCESS_KEY])
        refuse_variables(settings, LIST("AWS_ROLE_ARN", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                                        "AWS_CONTAINER_CREDENTIALS_FULL_URI"));
}

kvf_status credentials_read(const kvf_options *options, struct account *account)
{
    struct credentials *credentials = calloc(1, sizeof *credentials);
    if (!credentials)
        return FAIL_NO_MEMORY("credentials");
    struct settings settings = {.options = options, .profile = &account->profile};
    if (options)
        read_first(&settings, account, credentials->parts);
    else
        read_profile(&settings, credentials->parts);
    check(&settings, credentials->parts);
    credentials->references = 1;
    credentials->texts = settings.texts;
    if (settings.status) {
        credentials_drop(credentials);
        return settings.status;
    }
    credentials_drop(account->credentials);
    account->credentials = credentials;
    return KVF_OK;
}

struct credentials *credentials_take(struct account *account)
{
    pthread_mutex_lock(&account->lock);
    struct credentials *credentials = account->credentials;
    atomic_fetch_add(&credentials->references, 1);
    pthread_mutex_unlock(&account->lock);
    return credentials;
}

static bool are_same(const struct credentials *one, const struct credentials *other)
{
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++) {
        if (strcmp(one->parts[i] ? one->parts[i] : "", other->parts[i] ? other->parts[i] : "") != 0)
            return false;
    }
    return true;
}

bool credentials_renew(struct account *account, const struct credentials *used)
{
    if (!account->follows_profile)
        return false;
    pthread_mutex_lock(&account->lock);
    if (credentials_read(NULL, account))
        kvf_log(KVF_LOG_WARN, "OBJ keeps the credentials that it has: %s", kvf_last_error());
    bool has_others = !are_same(account->credentials, used);
    pthread_mutex_unlock(&account->lock);
    return has_others;
}
