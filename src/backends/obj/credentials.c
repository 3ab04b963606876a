/* Who we are to the store, and staying so. The calls that need credentials drive their renewal, so
 * it takes no thread, and they go on with the old ones while those last. */
#include "backends/obj/obj.h"
#include "base/text.h"

#include <stdlib.h>

/* Credentials are renewed when half their life is left, or this much. */
#define RENEWAL_MARGIN_NS (600 * SECOND)
/* They sign nothing in the last tenth of it, or this much: the request must still arrive. */
#define EXPIRY_MARGIN_NS (10 * SECOND)
#define MIN_PAUSE_NS SECOND
/* After a failed renewal, and between those that the store's refusals cause. */
#define LONG_PAUSE_NS (10 * SECOND)

static uint64_t date_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

void credentials_drop(struct credentials *credentials)
{
    if (!credentials || atomic_fetch_sub(&credentials->references, 1) != 1)
        return;
    kept_texts_free(credentials->texts);
    free(credentials);
}

static void set_keys(struct settings *settings, struct renewal *renewal, const char *const *keys)
{
    if (settings->status)
        return;
    struct credentials *credentials = calloc(1, sizeof *credentials);
    if (!credentials) {
        settings->status = FAIL_NO_MEMORY("credentials");
        return;
    }
    struct settings own = {.status = KVF_OK};
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++)
        credentials->parts[i] = settings_keep(&own, keys[i]);
    credentials->references = 1;
    credentials->texts = own.texts;
    settings->status = own.status;
    credentials_drop(own.status ? credentials : renewal->credentials);
    if (own.status)
        return;
    renewal->credentials = credentials;
    renewal->usable_until_ns = renewal->due_ns = NEVER;
}

void credentials_start(struct settings *settings, struct account *account)
{
    struct renewal *renewal = &account->renewal;
    struct source source = {.step_count = 0};
    if (!source_find_fixed(settings, &source)) {
        source_find(settings, account->region, &source);
        renewal->environment = settings_keep_environment(settings);
    }
    renewal->source = source.description;
    if (source.sts_url)
        kvf_log(KVF_LOG_INFO, "OBJ's STS is %s", source.sts_url);
    if (source.step_count)
        renewal->fetcher = fetcher_locate(settings);
    else
        set_keys(settings, renewal, source.keys);
}

void credentials_stop(struct account *account)
{
    fetch_free(account->renewal.fetch);
    credentials_drop(account->renewal.credentials);
}

/* The pause spares the source, and the log. */
static void note_failure(struct renewal *renewal, bool is_the_sources)
{
    snprintf(renewal->failure, sizeof renewal->failure, "%s", kvf_last_error());
    uint64_t now = date_ns();
    uint64_t left_ns = renewal->usable_until_ns > now ? renewal->usable_until_ns - now : 0;
    uint64_t pause_ns = max_u64(MIN_PAUSE_NS, min_u64(left_ns / 4, LONG_PAUSE_NS));
    renewal->not_before_ns = is_the_sources || left_ns ? clock_ns() + pause_ns : 0;
    if (left_ns)
        kvf_log(KVF_LOG_WARN, "OBJ keeps the credentials that it has: %s", renewal->failure);
}

/* Reads the profile again, since whatever rotates keys rewrites it. */
static void renew(struct account *account)
{
    struct renewal *renewal = &account->renewal;
    struct settings settings = {.profile = &account->profile, .environment = renewal->environment};
    struct source source = {.step_count = 0};
    profile_load(&settings);
    source_find(&settings, account->region, &source);
    /* A file that is half written must not lead to the next source. */
    if (!settings.status && strcmp(source.description, renewal->source) != 0)
        settings_fail(&settings, "%s is no longer configured; a new agent would use %s",
                      renewal->source, source.description);
    renewal->asked_ns = date_ns();
    if (!renewal->fetcher)
        set_keys(&settings, renewal, source.keys);
    else if (!settings.status)
        renewal->fetch = fetch_start(&settings, account, &source);
    profile_unload(&settings);
    kept_texts_free(settings.texts);
    if (settings.status)
        note_failure(renewal, false);
}

static void read_answer(struct settings *settings, struct renewal *renewal)
{
    const struct fetch *fetch = renewal->fetch;
    const char *fields[ANSWER_FIELDS];
    size_t used = 0;
    for (size_t i = 0; i < ANSWER_FIELDS && used <= fetch->length; i++) {
        fields[i] = fetch->answer[used] ? fetch->answer + used : NULL;
        used += strlen(fetch->answer + used) + 1;
    }
    uint64_t expiry_s;
    if (fetch->length && !memchr(fetch->answer, '\0', fetch->length)) {
        settings_fail(settings, "%s", fetch->answer);
        return;
    }
    if (used != fetch->length || !fields[ANSWER_EXPIRY] ||
        !parse_number(fields[ANSWER_EXPIRY], &expiry_s)) {
        settings_fail(settings, "%s: %.300s gave no answer", renewal->source, renewal->fetcher);
        return;
    }
    const char *keys[CREDENTIAL_PARTS] = {fields[ANSWER_ACCESS_KEY], fields[ANSWER_SECRET_KEY],
                                          fields[ANSWER_SESSION_TOKEN]};
    uint64_t expiry_ns = expiry_s < NEVER / SECOND ? expiry_s * SECOND : NEVER;
    keys_check(settings, renewal->source, keys);
    if (expiry_ns <= renewal->asked_ns)
        settings_fail(settings, "%s: they have already expired, by this machine's clock",
                      renewal->source);
    set_keys(settings, renewal, keys);
    if (settings->status || expiry_ns == NEVER)
        return;
    uint64_t life_ns = expiry_ns - renewal->asked_ns;
    renewal->due_ns = expiry_ns - min_u64(life_ns / 2, RENEWAL_MARGIN_NS);
    renewal->usable_until_ns = expiry_ns - min_u64(life_ns / 10, EXPIRY_MARGIN_NS);
}

static void collect(struct renewal *renewal)
{
    if (!renewal->fetch || !fetch_has_ended(renewal->fetch))
        return;
    struct settings settings = {.status = KVF_OK};
    read_answer(&settings, renewal);
    renewal->failure[0] = '\0';
    renewal->not_before_ns = renewal->fetch->started_ns + MIN_PAUSE_NS;
    if (settings.status)
        note_failure(renewal, settings.status != KVF_ERR_NO_MEMORY);
    /* An answer that waited while no call ran says nothing about the source now. */
    if (clock_ns() - renewal->polled_ns > MIN_PAUSE_NS)
        renewal->not_before_ns = 0;
    fetch_free(renewal->fetch);
    renewal->fetch = NULL;
}

kvf_status credentials_take(struct account *account, bool were_refused, struct credentials **out)
{
    struct renewal *renewal = &account->renewal;
    pthread_mutex_lock(&renewal->lock);
    collect(renewal);
    uint64_t now = date_ns();
    renewal->polled_ns = clock_ns();
    if (!renewal->fetch && now >= renewal->due_ns && clock_ns() >= renewal->not_before_ns)
        renew(account);
    bool are_usable = now < renewal->usable_until_ns;
    bool has_failed = !renewal->fetch && *renewal->failure;
    kvf_status status = KVF_OK;
    if (has_failed && (!are_usable || were_refused)) {
        status = KVF_FAIL(KVF_ERR_BACKEND, "cannot get credentials: %s", renewal->failure);
    } else if (!are_usable || (were_refused && renewal->fetch)) {
        status = KVF_IN_PROGRESS;
    } else {
        *out = renewal->credentials;
        atomic_fetch_add(&renewal->credentials->references, 1);
    }
    pthread_mutex_unlock(&renewal->lock);
    return status;
}

static bool are_same(const struct credentials *one, const struct credentials *other)
{
    for (size_t i = 0; i < CREDENTIAL_PARTS; i++) {
        if (strcmp(one->parts[i] ? one->parts[i] : "", other->parts[i] ? other->parts[i] : "") != 0)
            return false;
    }
    return true;
}

bool credentials_doubt(struct account *account, const struct credentials *used, bool were_refused)
{
    struct renewal *renewal = &account->renewal;
    if (!renewal->environment)
        return false;
    pthread_mutex_lock(&renewal->lock);
    if (!renewal->fetcher) {
        renew(account);
        renewal->failure[0] = '\0'; /* it was logged, and the store's own error says more */
    } else if (were_refused && !renewal->fetch && used == renewal->credentials &&
               clock_ns() >= renewal->next_doubt_ns) {
        renewal->next_doubt_ns = clock_ns() + LONG_PAUSE_NS;
        renew(account);
    }
    bool has_others = (were_refused && renewal->fetch) || !are_same(renewal->credentials, used);
    pthread_mutex_unlock(&renewal->lock);
    return has_others;
}
