/* The store and its settings: from the options, else the variables, else the profile. */
#include "backends/obj/obj.h"
#include "base/text.h"

#define DEFAULT_ATTEMPTS 5
#define MAX_ATTEMPTS 1000

static void check_name(struct settings *settings, const char *what, const char *name)
{
    size_t length = strlen(name);
    if (length > 255 || strspn(name, NAME_LETTERS) != length || *name == '.')
        settings_fail(settings,
                      "OBJ's %s '%.100s' must be up to 255 letters, digits, dots and dashes", what,
                      name);
}

static void read_names(struct settings *settings, struct account *account)
{
    account->bucket =
        settings_look_up(settings, (struct setting_names){"bucket", {"AWS_DEFAULT_BUCKET"}, NULL});
    const char *region = settings_look_up(
        settings, (struct setting_names){"region", {"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"});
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
    const char *text = settings_look_up(
        settings, (struct setting_names){"max_attempts", {"AWS_MAX_ATTEMPTS"}, "max_attempts"});
    if (text && !parse_number(text, &attempts))
        settings_fail(settings, "OBJ's max_attempts is '%.40s'; it takes 1 to %d", text,
                      MAX_ATTEMPTS);
    /* The option has been checked. AWS's own settings serve other programs too. */
    unsigned used = (unsigned)max_u64(1, min_u64(attempts, MAX_ATTEMPTS));
    if (used != attempts)
        kvf_log(KVF_LOG_WARN, "AWS's max_attempts is %.40s, and kvferry takes 1 to %d; using %u",
                text, MAX_ATTEMPTS, used);
    return used;
}

/* NIXL's options say "required" and "supported", and AWS's settings put "when_" before those. */
static bool wants_checksums(struct settings *settings, struct setting_names names)
{
    const char *text = settings_look_up(settings, names);
    if (!text)
        return true;
    const char *when = strncasecmp(text, "when_", 5) == 0 ? text + 5 : text;
    if (strcasecmp(when, "required") != 0 && strcasecmp(when, "supported") != 0)
        settings_fail(settings, "OBJ's %s or %s is '%.40s'; it takes required or supported",
                      names.option, names.key, text);
    return strcasecmp(when, "supported") == 0;
}

kvf_status account_read(const kvf_options *options, struct account *account)
{
    struct settings settings = {.options = options, .profile = &account->profile};
    pthread_mutex_init(&account->renewal.lock, NULL);
    profile_locate(&settings, &account->profile);
    profile_load(&settings);
    read_names(&settings, account);
    endpoint_read(&settings, account);
    account->attempts = read_attempts(&settings);
    account->ca_bundle = settings_look_up(
        &settings, (struct setting_names){"ca_bundle", {"AWS_CA_BUNDLE"}, "ca_bundle"});
    account->sends_checksums =
        wants_checksums(&settings, (struct setting_names){"req_checksum",
                                                          {"AWS_REQUEST_CHECKSUM_CALCULATION"},
                                                          "request_checksum_calculation"});
    account->checks_downloads =
        wants_checksums(&settings, (struct setting_names){"resp_checksum",
                                                          {"AWS_RESPONSE_CHECKSUM_VALIDATION"},
                                                          "response_checksum_validation"});
    credentials_start(&settings, account);
    profile_unload(&settings);
    account->texts = settings.texts;
    return settings.status;
}

void account_free(struct account *account)
{
    credentials_stop(account);
    kept_texts_free(account->texts);
    pthread_mutex_destroy(&account->renewal.lock);
}
