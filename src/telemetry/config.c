#include "telemetry/config.h"

#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"
#include "base/util.h"
#include "sys/clock.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "NIXL_TELEMETRY_"
#define MAX_LIST_BYTES 4096
#define USUAL_BOUNDS                                                                               \
    "10,25,50,100,250,500,1000,2500,5000,10000,25000,50000,100000,250000,500000,1000000,5000000,"  \
    "10000000"

static kvf_status read_text(const char *name, const char *fallback, char *text, size_t capacity)
{
    char *value = NULL;
    kvf_status status = kvf_setting(name, &value);
    const char *rest = value;
    struct word trimmed;
    if (!next_word(&rest, '\0', &trimmed))
        trimmed = (struct word){fallback, (int)strlen(fallback)};
    if (!status &&
        (size_t)snprintf(text, capacity, "%.*s", trimmed.length, trimmed.text) >= capacity)
        status = KVF_FAIL(KVF_ERR_LIMIT, "%s has over %zu bytes", name, capacity - 1);
    free(value);
    return status;
}

static kvf_status read_directory(const char *name, struct telemetry_config *config)
{
    kvf_status status = read_text(name, "", config->directory, sizeof config->directory);
    if (!status && *config->directory == '~')
        status = KVF_FAIL(KVF_ERR_INVALID, "%s is '%s', but ~ is not expanded; write the path out",
                          name, config->directory);
    return setting_blame(name, status);
}

static kvf_status read_exporter(struct telemetry_config *config)
{
    static const char *const names[] = {"NOP", "BUFFER", "prometheus", "prometheus_mp"};
    char name[64];
    kvf_status status =
        read_text(PREFIX "EXPORTER", names[*config->directory != '\0'], name, sizeof name);
    if (status)
        return status;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (word_is((struct word){name, (int)strlen(name)}, names[i])) {
            config->exporter = (enum exporter)i;
            return KVF_OK;
        }
    }
    return KVF_FAIL(KVF_ERR_UNSUPPORTED,
                    PREFIX "EXPORTER is '%s'; it takes BUFFER, prometheus, prometheus_mp or NOP",
                    name);
}

static kvf_status read_enabled(struct telemetry_config *config)
{
    char list[MAX_LIST_BYTES];
    kvf_status status = read_text(PREFIX "ENABLED_METRICS", "*", list, sizeof list);
    const char *rest = list;
    for (struct word word; !status && next_word(&rest, ',', &word);) {
        char pattern[MAX_LIST_BYTES];
        snprintf(pattern, sizeof pattern, "%.*s", word.length, word.text);
        uint32_t matches = 0;
        for (size_t event = 0; event < EVENTS; event++)
            matches |= (uint32_t)(fnmatch(pattern, event_infos[event].name, 0) == 0) << event;
        if (!matches)
            kvf_log(KVF_LOG_WARN, "'%s' in " PREFIX "ENABLED_METRICS matches no metric", pattern);
        config->enabled |= matches;
    }
    return status;
}

static kvf_status read_ring_settings(struct telemetry_config *config)
{
    if (!*config->directory)
        return KVF_FAIL(KVF_ERR_INVALID, "the exporter BUFFER needs " PREFIX "DIR");
    uint64_t events = 0;
    kvf_status status = kvf_setting_number(PREFIX "BUFFER_SIZE", &events);
    if (!status && (events < 2 || (events & (events - 1))))
        status =
            KVF_FAIL(KVF_ERR_INVALID,
                     PREFIX "BUFFER_SIZE is %" PRIu64 "; it takes a power of two, from 2", events);
    config->ring_events = events;
    return setting_blame(PREFIX "BUFFER_SIZE", status);
}

static bool parse_bound(struct word word, locale_t plain, struct bound *bound)
{
    size_t length = 0;
    for (int i = 0; i < word.length; i++) {
        if (length == sizeof bound->text - 1 || !strchr("0123456789.eE+-_", word.text[i]))
            return false;
        if (word.text[i] != '_')
            bound->text[length++] = word.text[i];
    }
    char *end;
    bound->microseconds = strtod_l(bound->text, &end, plain);
    return !*end && isfinite(bound->microseconds);
}

static kvf_status read_bounds(struct telemetry_config *config)
{
    char list[MAX_LIST_BYTES];
    kvf_status status = read_text(PREFIX "HISTOGRAM_BUCKETS_US", USUAL_BOUNDS, list, sizeof list);
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    if (!plain)
        return FAIL_NO_MEMORY("a locale");
    const char *rest = list;
    double below = 0;
    for (struct word word; !status && next_word(&rest, ',', &word); config->bound_count++) {
        struct bound *bound = &config->bounds[config->bound_count];
        if (config->bound_count == MAX_BOUNDS)
            status = KVF_FAIL(KVF_ERR_LIMIT, PREFIX "HISTOGRAM_BUCKETS_US has over %d bounds",
                              MAX_BOUNDS);
        else if (!parse_bound(word, plain, bound) || bound->microseconds <= below)
            status = KVF_FAIL(KVF_ERR_INVALID,
                              PREFIX "HISTOGRAM_BUCKETS_US has '%.*s'; it takes rising positive "
                                     "numbers, with commas",
                              word.length, word.text);
        else
            below = bound->microseconds;
    }
    freelocale(plain);
    return status;
}

static kvf_status read_multiprocess_settings(struct telemetry_config *config)
{
    char variable[256];
    kvf_status status = read_directory(PREFIX "MULTIPROC_DIR", config);
    if (!status && !*config->directory)
        status =
            KVF_FAIL(KVF_ERR_INVALID, "the exporter prometheus_mp needs " PREFIX "MULTIPROC_DIR");
    if (!status)
        status = read_text(PREFIX "RANK_ENV", DEFAULT_RANK_VARIABLE, variable, sizeof variable);
    const char *rank = status ? NULL : getenv(variable);
    snprintf(config->rank, sizeof config->rank, "%s", rank ? rank : "");
    return status;
}

static kvf_status read_prometheus_settings(struct telemetry_config *config)
{
    uint64_t port = 0;
    uint64_t stale_seconds = 0;
    config->directory[0] = '\0';
    kvf_status status = kvf_setting_number(PREFIX "PROMETHEUS_PORT", &port);
    if (!status && !port)
        kvf_log(KVF_LOG_WARN, PREFIX "PROMETHEUS_PORT is 0, so the system chooses the port");
    if (!status)
        status = setting_boolean(PREFIX "PROMETHEUS_LOCAL", &config->loopback_only);
    if (!status)
        status = kvf_setting_number(PREFIX "MP_STALE_TTL", &stale_seconds);
    if (!status)
        status = setting_blame(PREFIX "HISTOGRAM_BUCKETS_US", read_bounds(config));
    if (!status && config->exporter == EXPORTER_PROMETHEUS_MP)
        status = read_multiprocess_settings(config);
    config->port = (uint16_t)port;
    config->stale_ns = stale_seconds * SECOND;
    return status;
}

kvf_status telemetry_config_read(struct telemetry_config *config)
{
    memset(config, 0, sizeof *config);
    kvf_status status = read_directory(PREFIX "DIR", config);
    if (!status)
        status = setting_blame(PREFIX "EXPORTER", read_exporter(config));
    if (status || config->exporter == EXPORTER_NONE)
        return status;
    status = read_enabled(config);
    if (status)
        return status;
    return config->exporter == EXPORTER_RING_FILE ? read_ring_settings(config)
                                                  : read_prometheus_settings(config);
}
