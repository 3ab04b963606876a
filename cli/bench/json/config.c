#include "bench/json/config.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FILE_BYTES (16 * MIB)
#define LARGEST_DIMENSION (1 << 17)
#define QUANTIZATION_FILE "hf_quant_config.json"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

void complain(struct config *config, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!config->has_failed)
        vsnprintf(config->model->text, sizeof config->model->text, format, arguments);
    va_end(arguments);
    config->has_failed = true;
}

/* Python writes NaN and Infinity, which JSON lacks. Each becomes a zero, which no size may be. */
static void replace_non_finite(char *text)
{
    bool is_in_string = false;
    for (char *at = text; *at; at++) {
        if (*at == '"') {
            is_in_string = !is_in_string;
        } else if (is_in_string) {
            at += at[0] == '\\' && at[1];
        } else if (strncmp(at, "NaN", 3) == 0 || strncmp(at, "Infinity", 8) == 0) {
            memset(at, ' ', *at == 'N' ? 3 : 8);
            *at = '0';
        }
    }
}

static json_t *parse(struct config *config, char *text, size_t length)
{
    size_t skipped = strncmp(text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    if (length > MAX_FILE_BYTES)
        complain(config, "it has over %" PRIu64 " bytes", MAX_FILE_BYTES);
    if (memchr(text, 0, length))
        complain(config, "it holds zero bytes, as UTF-16 does; save it as UTF-8");
    if (config->has_failed)
        return NULL;
    replace_non_finite(text);
    json_error_t error;
    json_t *root = json_loadb(text + skipped, length - skipped, JSON_DECODE_INT_AS_REAL, &error);
    if (!root)
        complain(config, "it is not valid JSON at line %d, column %d: %s", error.line, error.column,
                 error.text);
    return root;
}

static json_t *load(struct config *config, const char *path, const char *title)
{
    json_t *root = NULL;
    char *text = calloc(MAX_FILE_BYTES + 2, 1);
    FILE *file = text ? fopen(path, "rbe") : NULL;
    size_t length = file ? fread(text, 1, MAX_FILE_BYTES + 1, file) : 0;
    if (!file || ferror(file))
        complain(config, "cannot read %s: %s", title, strerror(errno));
    else
        root = parse(config, text, length);
    if (file)
        fclose(file);
    free(text);
    return root;
}

/* Older versions of NVIDIA's ModelOpt keep the quantization in a file beside config.json. */
static json_t *load_quantization(struct config *config, const char *path)
{
    const json_t *places[] = {config->root, config->decoder};
    for (size_t i = 0; i < 2; i++) {
        json_t *inside = json_object_get(places[i], "quantization_config");
        if (json_is_object(inside))
            return json_incref(inside);
    }
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    char beside[PATH_MAX + sizeof QUANTIZATION_FILE]; /* a longer path would not have opened */
    memcpy(mempcpy(beside, path, (size_t)(name - path)), QUANTIZATION_FILE,
           sizeof QUANTIZATION_FILE);
    if (strcmp(name, "config.json") != 0 || access(beside, F_OK) != 0)
        return NULL;
    json_t *quantization = load(config, beside, "it");
    if (!quantization) {
        const struct model cause = *config->model;
        config->has_failed = false;
        complain(config, QUANTIZATION_FILE ": %s", cause.text);
    }
    return quantization;
}

bool config_open(struct config *config, const char *path)
{
    char inside[PATH_MAX + sizeof "/config.json"];
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
        snprintf(inside, sizeof inside, "%s/config.json", path);
        path = inside;
    }
    config->read_keys = json_object();
    config->decoder = config->root = load(config, path, path == inside ? "its config.json" : "it");
    if (!config->root)
        return false;
    const char *const *nests =
        KEYS("thinker_config", "text_config", "llm_config", "language_config");
    for (const char *nest; (nest = config_find(config, nests));)
        config->decoder = config_get(config, nest);
    config->quantization = load_quantization(config, path);
    return !config->has_failed;
}

void config_close(struct config *config)
{
    json_decref(config->root);
    json_decref(config->quantization);
    json_decref(config->read_keys);
}

json_t *config_get(struct config *config, const char *key)
{
    json_object_set_new(config->read_keys, key, json_true());
    json_t *value = json_object_get(config->layer, key);
    if (!value)
        value = json_object_get(config->decoder, key);
    return json_is_null(value) ? NULL : value;
}

const char *config_find(struct config *config, const char *const *keys)
{
    const char *first = NULL;
    const char *first_in_layer = NULL;
    for (; *keys; keys++) {
        if (!config_get(config, *keys))
            continue;
        first = first ? first : *keys;
        if (!first_in_layer && json_object_get(config->layer, *keys))
            first_in_layer = *keys;
    }
    return first_in_layer ? first_in_layer : first;
}

uint64_t config_number(struct config *config, const char *name, const json_t *value,
                       uint64_t lowest)
{
    double number = json_is_number(value) ? json_number_value(value) : -1;
    if (number >= (double)lowest && number <= LARGEST_DIMENSION &&
        number == (double)(uint64_t)number)
        return (uint64_t)number;
    complain(config, "%s must be a whole number from %" PRIu64 " to %d%s", name, lowest,
             LARGEST_DIMENSION, json_is_string(value) ? ", not text in quotes" : "");
    return 1;
}

uint64_t config_size(struct config *config, const char *const *keys, uint64_t fallback)
{
    const char *key = config_find(config, keys);
    if (key)
        return config_number(config, key, config_get(config, key), 1);
    if (!fallback) {
        config->lacks_key |= !config->has_failed;
        complain(config, "it has no %s", *keys);
    }
    return larger(fallback, 1);
}

uint64_t config_count(struct config *config, const char *key, uint64_t fallback)
{
    const json_t *value = config_get(config, key);
    return value ? config_number(config, key, value, 0) : fallback;
}

bool config_switch(struct config *config, const char *key, bool fallback)
{
    const json_t *value = config_get(config, key);
    if (value && !json_is_boolean(value))
        complain(config, "%s must be true or false", key);
    return value ? json_is_true(value) : fallback;
}

bool config_is_family(const struct config *config, const char *prefix)
{
    const json_t *names[] = {json_object_get(config->decoder, "model_type"),
                             json_array_get(json_object_get(config->decoder, "architectures"), 0)};
    for (size_t i = 0; i < 2; i++) {
        const char *name = json_string_value(names[i]);
        if (name && strncasecmp(name, prefix, strlen(prefix)) == 0)
            return true;
    }
    return false;
}
