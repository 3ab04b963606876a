/* Who we are to the store. Credentials from a profile are read again when the store turns a call
 * down, since whatever renews temporary ones rewrites that file. */
#include "backends/obj/obj.h"

#include <sodium.h>
#include <stdlib.h>

static const char *const option_names[CREDENTIAL_PARTS] = {"access_key", "secret_key",
                                                           "session_token"};

void credentials_drop(struct credentials *credentials)
{
    if (!credentials || atomic_fetch_sub(&credentials->holders, 1) != 1)
        return;
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++) {
        if (credentials->parts[i])
            sodium_memzero(credentials->parts[i], strlen(credentials->parts[i]));
        free(credentials->parts[i]);
    }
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

static kvf_status check(const struct credentials *credentials, const struct profile *profile)
{
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++) {
        if (!fits_a_header(credentials->parts[i]))
            return KVF_FAIL(KVF_ERR_BACKEND, "OBJ's %s has a blank or a character outside ASCII",
                            option_names[i]);
    }
    if (!credentials->parts[ACCESS_KEY] || !credentials->parts[SECRET_KEY])
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "OBJ needs credentials: the options access_key and secret_key, "
                        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or both keys in the AWS "
                        "profile '%.100s'",
                        profile->name);
    return KVF_OK;
}

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define PASS_KEYS                                                                                  \
    ", which OBJ does not support. Give it that identity's keys: `aws configure "                  \
    "export-credentials --format env` prints them"

/* These keys choose an identity that only a request to AWS, or another program, can supply. */
static kvf_status refuse_keys(const struct profile *profile, const char *const *names)
{
    kvf_status status = KVF_OK;
    for (; !status && *names; names++) {
        char *value;
        status = profile_read(profile, *names, &value);
        if (!status && value)
            status = KVF_FAIL(KVF_ERR_BACKEND, "the AWS profile '%.100s' has %s" PASS_KEYS,
                              profile->name, *names);
        free(value);
    }
    return status;
}

static kvf_status refuse_variables(const char *const *names)
{
    kvf_status status = KVF_OK;
    for (; !status && *names; names++) {
        char *value;
        status = setting_from_variable(*names, &value);
        if (!status && value)
            status = KVF_FAIL(KVF_ERR_BACKEND, "the environment has %s" PASS_KEYS, *names);
        free(value);
    }
    return status;
}

/* Leaves no part without an access key, so that a stray token never joins another file's keys. */
static kvf_status read_file(const struct profile *profile, enum profile_file_kind file,
                            char **parts)
{
    static const char *const names[] = {"aws_access_key_id", "aws_secret_access_key",
                                        "aws_session_token", "aws_security_token"};
    kvf_status status = profile_read_file(profile, file, names, 1, parts);
    if (!status && parts[ACCESS_KEY])
        status = profile_read_file(profile, file, names, CREDENTIAL_PARTS, parts);
    if (!status && parts[ACCESS_KEY] && !parts[SESSION_TOKEN])
        status =
            profile_read_file(profile, file, &names[CREDENTIAL_PARTS], 1, &parts[SESSION_TOKEN]);
    return status;
}

/* In botocore's order, so that keys are used exactly where AWS's own tools would use them. */
static kvf_status read_profile(const struct profile *profile, char **parts)
{
    kvf_status status = refuse_keys(
        profile, LIST("web_identity_token_file", "role_arn", "sso_account_id", "sso_role_name"));
    if (!status)
        status = read_file(profile, CREDENTIALS_FILE, parts);
    if (!status && !parts[ACCESS_KEY])
        status = refuse_keys(profile, LIST("login_session", "credential_process"));
    if (!status && !parts[ACCESS_KEY])
        status = read_file(profile, CONFIG_FILE, parts);
    if (!status && !parts[ACCESS_KEY])
        status = refuse_keys(
            profile, LIST("source_profile", "credential_source", "sso_session", "sso_start_url"));
    return status;
}

static kvf_status read_variables(char **parts)
{
    kvf_status status = setting_from_variable("AWS_ACCESS_KEY_ID", &parts[ACCESS_KEY]);
    if (status || !parts[ACCESS_KEY])
        return status;
    status = setting_from_variable("AWS_SECRET_ACCESS_KEY", &parts[SECRET_KEY]);
    if (!status)
        status = setting_from_variable("AWS_SESSION_TOKEN", &parts[SESSION_TOKEN]);
    if (!status && !parts[SESSION_TOKEN])
        status = setting_from_variable("AWS_SECURITY_TOKEN", &parts[SESSION_TOKEN]);
    return status;
}

/* All three come from one place, so that a stray token never joins another identity's keys. */
static kvf_status read_first(const kvf_options *options, struct account *account, char **parts)
{
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < CREDENTIAL_PARTS; i++)
        status = setting_keep(kvf_option_text(options, option_names[i]), &parts[i]);
    if (status || parts[ACCESS_KEY] || parts[SECRET_KEY])
        return status;
    if (parts[SESSION_TOKEN])
        return KVF_FAIL(KVF_ERR_BACKEND, "OBJ's option session_token needs the option access_key");
    status = read_variables(parts);
    if (status || parts[ACCESS_KEY])
        return status;
    account->follows_profile = true;
    status = refuse_variables(LIST("AWS_WEB_IDENTITY_TOKEN_FILE"));
    if (!status)
        status = read_profile(&account->profile, parts);
    if (!status && !parts[ACCESS_KEY])
        status = refuse_variables(LIST("AWS_ROLE_ARN", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                                       "AWS_CONTAINER_CREDENTIALS_FULL_URI"));
    return status;
}

/* Without options it reads the profile again. */
static kvf_status make(const kvf_options *options, struct account *account,
                       struct credentials **credentials_out)
{
    struct credentials *credentials = calloc(1, sizeof *credentials);
    if (!credentials)
        return FAIL_NO_MEMORY("credentials");
    credentials->holders = 1;
    kvf_status status = options ? read_first(options, account, credentials->parts)
                                : read_profile(&account->profile, credentials->parts);
    if (!status)
        status = check(credentials, &account->profile);
    if (status)
        credentials_drop(credentials);
    else
        *credentials_out = credentials;
    return status;
}

kvf_status credentials_read(const kvf_options *options, struct account *account)
{
    return make(options, account, &account->credentials);
}

struct credentials *credentials_take(struct account *account)
{
    pthread_mutex_lock(&account->lock);
    struct credentials *credentials = account->credentials;
    atomic_fetch_add(&credentials->holders, 1);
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
    struct credentials *latest = NULL;
    if (make(NULL, account, &latest) == KVF_OK) {
        credentials_drop(account->credentials);
        account->credentials = latest;
    } else {
        kvf_log(KVF_LOG_WARN, "OBJ keeps the credentials that it has: %s", kvf_last_error());
    }
    bool has_others = !are_same(account->credentials, used);
    pthread_mutex_unlock(&account->lock);
    return has_others;
}
