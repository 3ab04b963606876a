#include "base/options.h"
#include "base/sized.h"

#include "base/error.h"
#include "base/text.h"

#include <ctype.h>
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

kvf_status option_describe(struct option_tables tables, size_t index, struct kvf_option_info *info)
{
    const struct kvf_option_spec *spec = option_at(tables, index);
    if (!spec)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "there is no option number %zu", index);
    struct kvf_option_info ours = {0, spec->name, spec->default_value, spec->accepts, spec->help};
    return sized_write(info, &ours, sizeof ours);
}

static kvf_status resolve(const char *backend, const struct kvf_option_spec *spec,
                          const struct kvf_param *params, size_t param_count,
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

    struct word spelling = {text, (int)strlen(text)};
    if (!parse_value(spec->accepts, text, &spelling, &value->number))
        return KVF_FAIL(KVF_ERR_BACKEND, "option %s of backend %s is '%s'; it takes %s", source,
                        backend, text, spec->accepts);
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
                         const struct kvf_param *params, size_t param_count,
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
    for (size_t i = 0; !status && i < count; i++)
        status = resolve(backend, option_at(tables, i), params, param_count, &options->values[i]);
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
