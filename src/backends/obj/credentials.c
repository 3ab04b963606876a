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

static kvf_status check(const struct credentials *credentials)
{
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++) {
        if (!fits_a_header(credentials->parts[i]))
            return KVF_FAIL(KVF_ERR_BACKEND, "OBJ's %s has a blank or a character outside ASCII",
                            option_names[i]);
    }
    if (!credentials->parts[ACCESS_KEY] || !credentials->parts[SECRET_KEY])
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "OBJ needs credentials: the options access_key and secret_key, "
                        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile with both");
    return KVF_OK;
}

/* From `given`, or where that is NULL from the profile. */
static kvf_status make(const char *const *given, const struct profile *profile,
                       struct credentials **credentials_out)
{
    static const char *const in_profile[CREDENTIAL_PARTS] = {
        "aws_access_key_id", "aws_secret_access_key", "aws_session_token"};
    struct credentials *credentials = calloc(1, sizeof *credentials);
    if (!credentials)
        return FAIL_NO_MEMORY("credentials");
    credentials->holders = 1;
    kvf_status status =
        given ? KVF_OK : profile_read(profile, in_profile, CREDENTIAL_PARTS, credentials->parts);
    for (size_t i = 0; given && !status && i < CREDENTIAL_PARTS; i++)
        status = setting_keep(given[i], &credentials->parts[i]);
    if (!status)
        status = check(credentials);
    if (status)
        credentials_drop(credentials);
    else
        *credentials_out = credentials;
    return status;
}

/* All three come from one place, so that a stray token never joins another identity's keys. */
kvf_status credentials_read(const kvf_options *options, struct account *account)
{
    static const char *const variables[CREDENTIAL_PARTS] = {
        "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"};
    bool in_options = *kvf_option_text(options, option_names[ACCESS_KEY]) ||
                      *kvf_option_text(options, option_names[SECRET_KEY]);
    const char *given[CREDENTIAL_PARTS];
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++)
        given[i] =
            in_options ? kvf_option_text(options, option_names[i]) : secure_getenv(variables[i]);
    account->follows_profile = !in_options && !(given[ACCESS_KEY] && *given[ACCESS_KEY]);
    return make(account->follows_profile ? NULL : given, &account->profile, &account->credentials);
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
    if (make(NULL, &account->profile, &latest) == KVF_OK) {
        credentials_drop(account->credentials);
        account->credentials = latest;
    } else {
        kvf_log(KVF_LOG_WARN, "OBJ keeps the credentials that it has: %s", kvf_last_error());
    }
    bool has_others = !are_same(account->credentials, used);
    pthread_mutex_unlock(&account->lock);
    return has_others;
}
