/* The blocks of a model's KV cache, from its Hugging Face config.json. */
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "bench/json/module.h"

#define LONGEST_FILE (16 * MIB)
#define LARGEST_DIMENSION (1 << 17)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NOT_UNDERSTOOD " is not understood; give the block and batch sizes"
#define KEYS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* After a complaint the readers go on with harmless values, and only the first is kept. */
struct reading {
    struct model *model;
    bool has_failed;
    const json_t *root;
    const json_t *decoder;
};

__attribute__((format(printf, 2, 3))) static void complain(struct reading *reading,
                                                           const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!reading->has_failed)
        vsnprintf(reading->model->text, sizeof reading->model->text, format, arguments);
    va_end(arguments);
    reading->has_failed = true;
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

static json_t *parse(struct reading *reading, char *text, size_t length)
{
    size_t skipped = strncmp(text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    if (length > LONGEST_FILE)
        complain(reading, "it has over %" PRIu64 " bytes", LONGEST_FILE);
    if (memchr(text, 0, length))
        complain(reading, "it holds zero bytes, as UTF-16 does; save it as UTF-8");
    if (reading->has_failed)
        return NULL;
    replace_non_finite(text);
    json_error_t error;
    json_t *root = json_loadb(text + skipped, length - skipped, JSON_DECODE_INT_AS_REAL, &error);
    if (!root)
        complain(reading, "it is not valid JSON at line %d, column %d: %s", error.line,
                 error.column, error.text);
    return root;
}

static json_t *load(struct reading *reading, const char *path)
{
    char inside[PATH_MAX + sizeof "/config.json"];
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
        snprintf(inside, sizeof inside, "%s/config.json", path);
        path = inside;
    }
    json_t *root = NULL;
    char *text = calloc(LONGEST_FILE + 2, 1);
    FILE *file = text ? fopen(path, "rbe") : NULL;
    size_t length = file ? fread(text, 1, LONGEST_FILE + 1, file) : 0;
    if (!file || ferror(file))
        complain(reading, "cannot read %s: %s", path == inside ? "its config.json" : "it",
                 strerror(errno));
    else
        root = parse(reading, text, length);
    if (file)
        fclose(file);
    free(text);
    return root;
}

/* The first of the keys that has a value. Models spell them differently. */
static const char *find_key(const json_t *object, const char *const *keys)
{
    for (; *keys; keys++) {
        const json_t *value = json_object_get(object, *keys);
        if (value && !json_is_null(value))
            return *keys;
    }
    return NULL;
}

/* A fallback of zero makes it required. */
static uint64_t dimension(struct reading *reading, const char *const *keys, uint64_t fallback)
{
    const char *key = find_key(reading->decoder, keys);
    if (!key && !fallback)
        complain(reading, "it has no %s", *keys);
    if (!key)
        return larger(fallback, 1);
    const json_t *entry = json_object_get(reading->decoder, key);
    double value = json_number_value(entry);
    if (value >= 1 && value <= LARGEST_DIMENSION && value == (double)(uint64_t)value)
        return (uint64_t)value;
    complain(reading, "%s must be a whole number from 1 to %d%s", key, LARGEST_DIMENSION,
             json_is_string(entry) ? ", not text in quotes" : "");
    return 1;
}

static bool is_set(struct reading *reading, const char *key)
{
    const json_t *value = json_object_get(reading->decoder, key);
    if (value && !json_is_null(value) && !json_is_boolean(value))
        complain(reading, "%s must be true or false", key);
    return json_is_true(value);
}

static bool has_blocks(struct reading *reading, const json_t *layer_type)
{
    const char *type = json_string_value(layer_type);
    if (type && strstr(type, "attention"))
        return !strstr(type, "linear");
    if (!type || (strcmp(type, "mamba") != 0 && strcmp(type, "conv") != 0))
        complain(reading, "layer_types has '%s', which" NOT_UNDERSTOOD, type ? type : "no text");
    return false;
}

/* Layers of a hybrid model that keep a state of fixed size have no blocks. */
static uint64_t count_layers(struct reading *reading)
{
    const json_t *types = json_object_get(reading->decoder, "layer_types");
    uint64_t layers = dimension(reading, KEYS("num_hidden_layers", "n_layer", "num_layers"), 0);
    if (json_number_value(json_object_get(reading->decoder, "num_kv_shared_layers")) > 0)
        complain(reading, "num_kv_shared_layers" NOT_UNDERSTOOD);
    if (!json_is_array(types)) {
        const char *hybrid =
            find_key(reading->decoder,
                     KEYS("layer_types", "attn_layer_period", "attn_layer_indices",
                          "attn_type_list", "block_types", "full_attn_idxs",
                          "hybrid_override_pattern", "layers_block_type", "linear_attn_config"));
        if (hybrid)
            complain(reading, "%s" NOT_UNDERSTOOD, hybrid);
        return layers / dimension(reading, KEYS("full_attention_interval"), 1);
    }
    layers = 0;
    for (size_t i = 0; i < json_array_size(types); i++)
        layers += has_blocks(reading, json_array_get(types, i));
    return layers;
}

static uint64_t bytes_per_value(struct reading *reading, const char *name)
{
    static const struct {
        const char *name;
        uint64_t bytes;
    } types[] = {
        {"float32", 4},  {"fp32", 4},     {"float", 4},       {"bfloat16", 2},      {"bf16", 2},
        {"float16", 2},  {"fp16", 2},     {"half", 2},        {"int8", 1},          {"fp8", 1},
        {"fp8_e4m3", 1}, {"fp8_e5m2", 1}, {"float8_e5m2", 1}, {"float8_e4m3fn", 1},
    };
    const json_t *places[] = {reading->decoder, reading->root};
    for (size_t i = 0; i < 2 && strcmp(name, "auto") == 0; i++) {
        const char *key = find_key(places[i], KEYS("dtype", "torch_dtype"));
        const char *found = key ? json_string_value(json_object_get(places[i], key)) : NULL;
        name = found ? found : name;
    }
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (strcasecmp(name, types[i].name) == 0)
            return types[i].bytes;
    }
    if (strcmp(name, "auto") == 0)
        complain(reading, "it has no dtype; give --kv_cache_dtype");
    complain(reading,
             "the dtype '%s' is unknown; --kv_cache_dtype takes float32, bfloat16, "
             "float16, fp8 or int8",
             name);
    return 1;
}

static uint64_t count_heads(struct reading *reading)
{
    return dimension(reading, KEYS("num_attention_heads", "n_head"), 0);
}

/* One GPU's share. Where there are fewer heads than GPUs, each keeps a copy of one. */
static uint64_t count_kv_heads(struct reading *reading, uint64_t gpus)
{
    uint64_t heads = 1;
    if (!is_set(reading, "multi_query") || is_set(reading, "new_decoder_architecture"))
        heads = dimension(
            reading,
            KEYS("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
            count_heads(reading));
    if (heads % gpus != 0 && gpus % heads != 0)
        complain(reading,
                 "%" PRIu64 " KV heads cannot be shared by --tensor_parallel_size %" PRIu64, heads,
                 gpus);
    return larger(heads / gpus, 1);
}

static uint64_t head_size(struct reading *reading)
{
    const char *const *keys = KEYS("head_dim", "kv_channels");
    const char *type = json_string_value(json_object_get(reading->decoder, "model_type"));
    /* Gemma's is not the quotient below, and its files may leave it out. */
    bool is_gemma = type && strncmp(type, "gemma", strlen("gemma")) == 0;
    if (is_gemma || find_key(reading->decoder, keys))
        return dimension(reading, keys, 256);
    uint64_t hidden = dimension(reading, KEYS("hidden_size", "n_embd"), 0);
    uint64_t heads = count_heads(reading);
    if (hidden % heads != 0)
        complain(reading,
                 "it has no head_dim, and num_attention_heads does not divide hidden_size");
    return hidden / heads;
}

static void work_out(struct reading *reading, const struct flags *flags)
{
    struct model *model = reading->model;
    const char *nest =
        find_key(reading->root, KEYS("text_config", "llm_config", "language_config"));
    reading->decoder = nest ? json_object_get(reading->root, nest) : reading->root;
    uint64_t layers = count_layers(reading);
    if (layers == 0)
        complain(reading, "none of its layers has a KV cache");

    /* MLA keeps one latent for keys and values, whole on every GPU. */
    bool is_latent = find_key(reading->decoder, KEYS("kv_lora_rank")) ||
                     json_number_value(json_object_get(reading->decoder, "qk_rope_head_dim")) > 0;
    uint64_t heads = is_latent ? 1 : count_kv_heads(reading, flags->tensor_parallel_size);
    uint64_t size = is_latent ? dimension(reading, KEYS("kv_lora_rank"), 0) +
                                    dimension(reading, KEYS("qk_rope_head_dim"), 0)
                              : head_size(reading);
    uint64_t bytes = bytes_per_value(reading, flags->kv_cache_dtype);
    uint64_t pages = (flags->prompt_tokens - 1) / flags->tokens_per_block + 1;
    model->block_size = flags->tokens_per_block * heads * size * bytes;
    model->batch_size = layers * pages * (is_latent ? 1 : 2);
    if (model->batch_size > INT32_MAX)
        complain(reading, "a request would have over %d blocks; lower --prompt_tokens", INT32_MAX);
    if (!reading->has_failed)
        snprintf(model->text, sizeof model->text,
                 "%" PRIu64 " tokens of %" PRIu64 " layers with %" PRIu64 " %s of %" PRIu64
                 " x %" PRIu64 " B",
                 flags->prompt_tokens, layers, heads, is_latent ? "MLA latent" : "KV head(s)", size,
                 bytes);
}

bool model_read(const struct flags *flags, struct model *model)
{
    struct reading reading = {.model = model};
    json_t *root = load(&reading, flags->model_config);
    reading.root = root;
    if (root)
        work_out(&reading, flags);
    json_decref(root);
    return !reading.has_failed;
}
