/* Where the credentials come from. The order is botocore's, but the first source that is configured
 * is the only one, and instance metadata is asked only where a profile says so. */
#include "backends/obj/ini.h"
#include "backends/obj/obj.h"
#include "base/text.h"

#define MIN_ROLE_SECONDS 900
#define MAX_ROLE_SECONDS 43200
#define WEB_TOKEN_VARIABLE "AWS_WEB_IDENTITY_TOKEN_FILE"
#define EXPORT_KEYS "aws configure export-credentials"

static const char *const option_names[CREDENTIAL_PARTS] = {"access_key", "secret_key",
                                                           "session_token"};

void keys_check(struct settings *settings, const char *source, const char *const *keys)
{
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++) {
        for (const char *letter = keys[i]; letter && *letter; letter++) {
            if (*letter <= ' ' || *letter > '~')
                settings_fail(settings, "%s: the %s has a blank or a character outside ASCII",
                              source, option_names[i]);
        }
        if (!keys[i] && i != SESSION_TOKEN)
            settings_fail(settings, "%s: the %s is missing", source, option_names[i]);
    }
}

/* All three keys come from one place, so that a stray token never joins another identity's. */
static bool take_keys(struct settings *settings, struct source *source, const char *description,
                      const char *const *keys)
{
    if (settings->status || (!keys[ACCESS_KEY] && !keys[SECRET_KEY]))
        return false;
    memcpy((void *)source->keys, (const void *)keys, sizeof source->keys);
    source->description = description;
    keys_check(settings, description, keys);
    return true;
}

static bool find_in_options(struct settings *settings, struct source *source)
{
    const char *keys[CREDENTIAL_PARTS];
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++)
        keys[i] = settings_keep(settings, kvf_option_text(settings->options, option_names[i]));
    if (keys[SESSION_TOKEN] && !keys[ACCESS_KEY])
        settings_fail(settings, "OBJ's option session_token needs the option access_key");
    return take_keys(settings, source, "OBJ's options", keys);
}

static bool find_in_variables(struct settings *settings, struct source *source)
{
    const char *keys[CREDENTIAL_PARTS] = {settings_variable(settings, "AWS_ACCESS_KEY_ID")};
    if (!keys[ACCESS_KEY])
        return false;
    keys[SECRET_KEY] = settings_variable(settings, "AWS_SECRET_ACCESS_KEY");
    keys[SESSION_TOKEN] = settings_look_up(
        settings, (struct setting_names){NULL, {"AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"}, NULL});
    return take_keys(settings, source, "AWS_ACCESS_KEY_ID and its companions", keys);
}

static bool find_in_file(struct settings *settings, enum profile_file_kind file,
                         const char *profile, struct source *source)
{
    const char *keys[CREDENTIAL_PARTS] = {
        profile_read_file(settings, file, profile, "aws_access_key_id")};
    if (!keys[ACCESS_KEY])
        return false;
    keys[SECRET_KEY] = profile_read_file(settings, file, profile, "aws_secret_access_key");
    keys[SESSION_TOKEN] = profile_read_file(settings, file, profile, "aws_session_token");
    if (!keys[SESSION_TOKEN])
        keys[SESSION_TOKEN] = profile_read_file(settings, file, profile, "aws_security_token");
    return take_keys(settings, source,
                     settings_format(settings, "the keys of the AWS profile '%.100s'", profile),
                     keys);
}

static const char **add_step(struct settings *settings, struct source *source, const char *kind,
                             const char *description, const char *input)
{
    if (!has_aws_auth && description && strcmp(kind, KIND_KEYS) != 0)
        settings_fail(
            settings,
            "%s needs aws-c-auth, which this build of kvferry lacks. Install the release "
            "wheel, or build with -Daws_path. Or give OBJ that identity's keys: `" EXPORT_KEYS
            " --format env` prints them",
            description);
    const char **step = source->steps[source->step_count++];
    step[STEP_KIND] = kind;
    step[STEP_DESCRIPTION] = description;
    step[STEP_INPUT] = input;
    source->description = description;
    return step;
}

static void set_role(const char **step, const char *role, const char *session_name)
{
    step[STEP_ROLE] = role;
    step[STEP_SESSION_NAME] = session_name ? session_name : "kvferry";
}

static const char *read_either(struct settings *settings, const char *profile, const char *variable,
                               const char *key)
{
    const char *value = variable ? settings_variable(settings, variable) : NULL;
    return value ? value : profile_read(settings, profile, key);
}

/* The variables stand for the chosen profile's keys, and not for those of a role's source. */
static bool find_web_identity(struct settings *settings, const char *profile, bool is_chosen,
                              struct source *source)
{
    const char *file = read_either(settings, profile, is_chosen ? WEB_TOKEN_VARIABLE : NULL,
                                   "web_identity_token_file");
    if (!file)
        return false;
    bool is_variable = is_chosen && settings_variable(settings, WEB_TOKEN_VARIABLE);
    const char *name = is_variable ? WEB_TOKEN_VARIABLE : "web_identity_token_file";
    const char *role =
        read_either(settings, profile, is_chosen ? "AWS_ROLE_ARN" : NULL, "role_arn");
    if (!role)
        settings_fail(settings, "%s needs AWS_ROLE_ARN, or role_arn in the AWS profile '%.100s'",
                      name, profile);
    const char *description = settings_format(settings, "web identity (%s %.120s, role_arn %.120s)",
                                              name, file, role ? role : "");
    set_role(add_step(settings, source, KIND_WEB_IDENTITY, description, file), role,
             read_either(settings, profile, is_chosen ? "AWS_ROLE_SESSION_NAME" : NULL,
                         "role_session_name"));
    return true;
}

static bool find_container(struct settings *settings, struct source *source)
{
    static const char *const names[] = {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                                        "AWS_CONTAINER_CREDENTIALS_FULL_URI"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (settings_variable(settings, names[i])) {
            add_step(settings, source, KIND_CONTAINER,
                     settings_format(settings, "the container endpoint (%s)", names[i]), NULL);
            return true;
        }
    }
    return false;
}

static bool find_instance(struct settings *settings, const char *profile, struct source *source)
{
    if (settings_switch(settings, "AWS_EC2_METADATA_DISABLED", NULL))
        settings_fail(settings,
                      "the AWS profile '%.100s' has credential_source = Ec2InstanceMetadata, but "
                      "AWS_EC2_METADATA_DISABLED is set",
                      profile);
    const char *url = read_either(settings, profile, "AWS_EC2_METADATA_SERVICE_ENDPOINT",
                                  "ec2_metadata_service_endpoint");
    const char *mode = read_either(settings, profile, "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
                                   "ec2_metadata_service_endpoint_mode");
    if (!url && mode && strcasecmp(mode, "IPv6") == 0)
        url = "http://[fd00:ec2::254]";
    add_step(settings, source, KIND_INSTANCE,
             "instance metadata (credential_source = Ec2InstanceMetadata)", url);
    return true;
}

static bool find_credential_source(struct settings *settings, const char *profile,
                                   struct source *source)
{
    const char *name = profile_read(settings, profile, "credential_source");
    if (!name)
        return false;
    if ((strcasecmp(name, "Environment") == 0 && find_in_variables(settings, source)) ||
        (strcasecmp(name, "EcsContainer") == 0 && find_container(settings, source)) ||
        (strcasecmp(name, "Ec2InstanceMetadata") == 0 && find_instance(settings, profile, source)))
        return true;
    settings_fail(settings,
                  "the AWS profile '%.100s' has credential_source = %.40s. It takes "
                  "Ec2InstanceMetadata, or Environment or EcsContainer with their variables set",
                  profile, name);
    return true;
}

static void refuse(struct settings *settings, const char *profile, const char *key)
{
    if (profile_read(settings, profile, key))
        settings_fail(
            settings,
            "the AWS profile '%.100s' has %s, which OBJ does not support. Choose one with "
            "`credential_process = " EXPORT_KEYS " --profile NAME`",
            profile, key);
}

/* Every source that a profile can name, but a role. */
static bool find_in_profile(struct settings *settings, const char *profile, bool is_chosen,
                            struct source *source)
{
    if (find_web_identity(settings, profile, is_chosen, source))
        return true;
    refuse(settings, profile, "sso_account_id");
    refuse(settings, profile, "sso_role_name");
    if (find_in_file(settings, CREDENTIALS_FILE, profile, source))
        return true;
    refuse(settings, profile, "login_session");
    const char *command = profile_read(settings, profile, "credential_process");
    if (command) {
        add_step(settings, source, KIND_PROCESS,
                 settings_format(settings, "the credential_process of the AWS profile '%.100s'",
                                 profile),
                 command);
        return true;
    }
    if (find_in_file(settings, CONFIG_FILE, profile, source))
        return true;
    refuse(settings, profile, "sso_session");
    refuse(settings, profile, "sso_start_url");
    if (profile_read(settings, profile, "source_profile"))
        settings_fail(settings, "the AWS profile '%.100s' has source_profile, but no role_arn",
                      profile);
    return find_credential_source(settings, profile, source);
}

static bool assumes_role(struct settings *settings, const char *profile)
{
    return profile_read(settings, profile, "role_arn") &&
           !profile_read(settings, profile, "web_identity_token_file");
}

static void add_role(struct settings *settings, const char *profile, struct source *source)
{
    const char *role = profile_read(settings, profile, "role_arn");
    const char *seconds = profile_read(settings, profile, "duration_seconds");
    uint64_t number = 0;
    refuse(settings, profile, "mfa_serial");
    if (seconds &&
        (!parse_number(seconds, &number) || number < MIN_ROLE_SECONDS || number > MAX_ROLE_SECONDS))
        settings_fail(settings, "duration_seconds is '%.40s'; it takes %d to %d", seconds,
                      MIN_ROLE_SECONDS, MAX_ROLE_SECONDS);
    const char *description = settings_format(
        settings, "role_arn %.120s of the AWS profile '%.100s'", role ? role : "", profile);
    const char **step = add_step(settings, source, KIND_ROLE, description,
                                 profile_read(settings, profile, "external_id"));
    set_role(step, role, profile_read(settings, profile, "role_session_name"));
    step[STEP_SECONDS] = seconds ? seconds : "3600";
}

/* Finds what signs the request for a profile's role. Returns a profile if that is its role. */
static const char *find_role_source(struct settings *settings, const char *profile,
                                    struct source *source)
{
    const char *next = profile_read(settings, profile, "source_profile");
    if (!next == !profile_read(settings, profile, "credential_source"))
        settings_fail(settings,
                      "the AWS profile '%.100s' has role_arn, which needs one of source_profile, "
                      "credential_source and web_identity_token_file",
                      profile);
    if (!next) {
        find_credential_source(settings, profile, source);
        return NULL;
    }
    profile_require(settings, next);
    if (!assumes_role(settings, next)) {
        if (!find_in_profile(settings, next, false, source))
            settings_fail(settings, "the source_profile '%.100s' has no credentials", next);
        return NULL;
    }
    /* A source's own keys go before its role, so a profile can be its own source. */
    bool has_keys = find_in_file(settings, CREDENTIALS_FILE, next, source) ||
                    find_in_file(settings, CONFIG_FILE, next, source);
    return has_keys ? NULL : next;
}

static void find_roles(struct settings *settings, const char *profile, struct source *source)
{
    const char *profiles[MAX_STEPS - 1];
    size_t count = 0;
    for (; profile && count < COUNT_OF(profiles);
         profile = find_role_source(settings, profile, source))
        profiles[count++] = profile;
    if (profile)
        settings_fail(settings,
                      "the role_arn of the AWS profile '%.100s' has a source_profile that leads in "
                      "a circle, or through over %zu roles",
                      profiles[0], count);
    if (source->keys[ACCESS_KEY])
        add_step(settings, source, KIND_KEYS, source->description, NULL);
    while (count && !settings->status)
        add_role(settings, profiles[--count], source);
}

bool source_find_fixed(struct settings *settings, struct source *source)
{
    if (find_in_options(settings, source))
        return true;
    /* botocore lets the variables win even here, where the profile asks to use them for a role. */
    const char *profile = settings->profile->name;
    const char *wanted = profile_read(settings, profile, "credential_source");
    if (wanted && strcasecmp(wanted, "Environment") == 0 && assumes_role(settings, profile))
        return false;
    return find_in_variables(settings, source);
}

void source_find(struct settings *settings, const char *region, struct source *source)
{
    const char *profile = settings->profile->name;
    if (settings->profile->was_chosen)
        profile_require(settings, profile);
    if (assumes_role(settings, profile) && (profile_read(settings, profile, "source_profile") ||
                                            profile_read(settings, profile, "credential_source") ||
                                            !settings_variable(settings, WEB_TOKEN_VARIABLE)))
        find_roles(settings, profile, source);
    else if (!find_in_profile(settings, profile, true, source) && !find_container(settings, source))
        settings_fail(settings,
                      "OBJ needs credentials: the options access_key and secret_key, "
                      "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, " WEB_TOKEN_VARIABLE
                      " and AWS_ROLE_ARN, a container endpoint, or the AWS profile '%.100s'. For "
                      "an EC2 instance's role, give that credential_source = Ec2InstanceMetadata",
                      profile);
    if (source->step_count && source->steps[source->step_count - 1][STEP_ROLE])
        source->sts_url = endpoint_of_sts(settings, region);
}
