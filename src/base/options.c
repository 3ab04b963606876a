#include "base/options.h"
#include "base/sized.h"

#include "base/error.h"
#include "base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct option_value {
    const char *name;
    char *text;
    uint64_t number;
    bool was_given;
};

struct kvf_options {
    size_t count;
    bool clamps;
    struct option_value values[]; /* and a spare one, where an undeclared name leads */
};

const struct kvf_option_spec *option_at(struct option_tables tables, size_t index)
{
    const struct kvf_option_spec *both[] = {tables.own, tables.common};
    for (size_t table = 0; table < 2; table++) {
        for (const struct kvf_option_spec *spec = both[table]; spec && spec->name; spec++) {
            if (index-- == 0)
                return spec;
        }
    }
    return NULL;
}

const char *option_accepts(const struct kvf_option_spec *spec)
{
    return spec->accepts + (*spec->accepts == *KVF_TUNING);
}

bool option_clamp(const struct kvf_option_spec *spec, const char *source, const char *text,
                  uint64_t *number_out)
{
    const char *range = option_accepts(spec);
    const char *to = strstr(range, " to ");
    const char *rest = text;
    struct word word;
    if (range == spec->accepts || !to || !next_word(&rest, '\0', &word))
        return false;
    bool is_negative = *word.text == '-';
    size_t digits = (size_t)word.length - is_negative;
    if (!digits || strspn(word.text + is_negative, "0123456789") != digits ||
        parse_value(range, text, &(struct word){0}, &(uint64_t){0}))
        return false;
    uint64_t low = strtoull(range, NULL, 10);
    bool is_below = is_negative || strtoull(word.text, NULL, 10) < low;
    *number_out = is_below ? low : strtoull(to + strlen(" to "), NULL, 10);
    if (source)
        kvf_log(KVF_LOG_WARN, "%s is %.*s, and kvferry takes %s; using %" PRIu64, source,
                word.length, word.text, range, *number_out);
    return true;
}

kvf_status option_describe(struct option_tables tables, size_t index, struct kvf_option_info *info)
{
    const struct kvf_option_spec *spec = option_at(tables, index);
    if (!spec)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "there is no option number %zu", index);
    struct kvf_option_info ours = {0, spec->name, spec->default_value, option_accepts(spec),
                                   spec->help};
    return sized_write(info, &ours, sizeof ours);
}

static kvf_status resolve(const char *backend, const struct kvf_option_spec *spec,
                          const struct kvf_param *params, size_t param_count, bool clamps,
                          struct option_value *value)
{
    char variable[128];
    snprintf(variable, sizeof variable, "KVFERRY_%s_%s", backend, spec->name);
    for (char *at = variable; *at; at++)
        *at = (char)toupper((unsigned char)*at);

    const char *source = variable;
    const char *text = getenv(variable);
    if (!text || !*text)
        text = spec->default_value;
    for (size_t i = 0; i < param_count; i++) {
        if (strcmp(params[i].name, spec->name) == 0) {
            source = spec->name;
            text = params[i].value;
        }
    }

    /* The settings file cannot set an option, and this refuses one that tries. */
    char *unused = NULL;
    kvf_status status = text == spec->default_value ? kvf_setting(variable, &unused) : KVF_OK;
    free(unused);
    if (status)
        return status;

    char title[256];
    snprintf(title, sizeof title, "option %s of backend %s", source, backend);
    char nearest[24];
    struct word spelling = {text, (int)strlen(text)};
    if (clamps && source != variable && option_clamp(spec, title, text, &value->number))
        spelling =
            (struct word){nearest, snprintf(nearest, sizeof nearest, "%" PRIu64, value->number)};
    else if ((*text || *spec->default_value) && /* an option without a default may stay unset */
             !parse_value(option_accepts(spec), text, &spelling, &value->number))
        return KVF_FAIL(KVF_ERR_BACKEND, "%s is '%s'; it takes %s", title, text,
                        option_accepts(spec));
    value->name = spec->name;
    value->was_given = text != spec->default_value;
    value->text = strndup(spelling.text, (size_t)spelling.length);
    return value->text ? KVF_OK : FAIL_NO_MEMORY("an option");
}

static kvf_status check_declared(const char *backend, struct option_tables tables,
                                 const struct kvf_param *param)
{
    if (!param->name || !param->value)
        return KVF_FAIL(KVF_ERR_INVALID, "a parameter of backend %s has a NULL name or value",
                        backend);
    const struct kvf_option_spec *spec;
    for (size_t i = 0; (spec = option_at(tables, i)); i++) {
        if (strcmp(spec->name, param->name) == 0)
            return KVF_OK;
    }
    return KVF_FAIL(KVF_ERR_BACKEND, "backend %s has no option '%s'; `kvferry info` lists them",
                    backend, param->name);
}

kvf_status options_parse(const char *backend, struct option_tables tables,
                         const struct kvf_param *params, size_t param_count, bool clamps,
                         kvf_options **options_out)
{
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < param_count; i++)
        status = check_declared(backend, tables, &params[i]);
    size_t count = 0;
    while (option_at(tables, count))
        count++;
    kvf_options *options = calloc(1, sizeof *options + (count + 1) * sizeof options->values[0]);
    if (!options)
        return FAIL_NO_MEMORY("options");
    options->count = count;
    options->clamps = clamps;
    for (size_t i = 0; !status && i < count; i++)
        status = resolve(backend, option_at(tables, i), params, param_count, clamps,
                         &options->values[i]);
    if (status)
        options_free(options);
    else
        *options_out = options;
    return status;
}

void options_free(kvf_options *options)
{
    for (size_t i = 0; options && i < options->count; i++)
        free(options->values[i].text);
    free(options);
}

static size_t index_of(const kvf_options *options, const char *name)
{
    size_t index = 0;
    while (index < options->count && strcmp(options->values[index].name, name) != 0)
        index++;
    return index;
}

bool option_was_given(const kvf_options *options, const char *name)
{
    return options->values[index_of(options, name)].was_given;
}

bool options_are_clamped(const kvf_options *options)
{
    return options->clamps;
}

void option_set_number(kvf_options *options, const char *name, uint64_t number)
{
    options->values[index_of(options, name)].number = number;
}

static const struct option_value *find_value(const kvf_options *options, const char *name)
{
    static const struct option_value undeclared = {.text = ""};
    size_t index = index_of(options, name);
    if (index < options->count)
        return &options->values[index];
    kvf_log(KVF_LOG_ERROR, "a backend read the option '%s', which it does not declare", name);
    return &undeclared;
}

const char *kvf_option_text(const kvf_options *options, const char *name)
{
    return find_value(options, name)->text;
}

uint64_t kvf_option_number(const kvf_options *options, const char *name)
{
    return find_value(options, name)->number;
}
