/* The blocks of a model's KV cache, from its Hugging Face config.json. */
#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "bench/json/layers.h"

/* DeepSeek's indexer keeps its keys in fp8, with a float32 scale for each group of values. */
#define INDEXER_GROUP 128

/* What one GPU keeps for one token. A buffer is a layer's keys, values, latent or indexer's keys.
 */
struct cache {
    uint64_t gpus, value_bytes;
    uint64_t layers, bytes, largest_buffer;
};

static void add_buffer(struct cache *cache, uint64_t bytes)
{
    cache->bytes += bytes;
    cache->largest_buffer = larger(cache->largest_buffer, bytes);
}

/* A checkpoint may ask for a quantized cache, and vLLM then gives it one. */
static const char *quantized_dtype(struct config *config)
{
    const json_t *places[] = {json_object_get(config->quantization, "quantization"),
                              config->quantization};
    const char *const keys[] = {"kv_cache_scheme", "kv_cache_quant_algo"};
    for (size_t i = 0; i < 4; i++) {
        const json_t *scheme = json_object_get(places[i % 2], keys[i / 2]);
        const char *name = json_string_value(scheme);
        if (!scheme || json_is_null(scheme) || (name && strcasecmp(name, "none") == 0))
            continue;
        if (name ? strcasecmp(name, "fp8") != 0 && strcasecmp(name, "int8") != 0
                 : json_number_value(json_object_get(scheme, "num_bits")) != 8)
            complain(config, "its %s is not one of 8 bits; give --kv_cache_dtype", keys[i / 2]);
        return "fp8";
    }
    return NULL;
}

/* Engines serve a model that names no dtype in 16 bits. */
static const char *own_dtype(struct config *config)
{
    const char *name = quantized_dtype(config);
    const json_t *places[] = {config->decoder, config->root};
    for (size_t i = 0; !name && i < 4; i++)
        name = json_string_value(json_object_get(places[i / 2], i % 2 ? "torch_dtype" : "dtype"));
    return name ? name : "bfloat16";
}

static uint64_t bytes_per_value(struct config *config, const char *name)
{
    static const struct {
        const char *name;
        uint64_t bytes;
    } types[] = {
        {"float32", 4},  {"fp32", 4},     {"float", 4},       {"bfloat16", 2},      {"bf16", 2},
        {"float16", 2},  {"fp16", 2},     {"half", 2},        {"int8", 1},          {"fp8", 1},
        {"fp8_e4m3", 1}, {"fp8_e5m2", 1}, {"float8_e5m2", 1}, {"float8_e4m3fn", 1},
    };
    if (strcmp(name, "auto") == 0)
        name = own_dtype(config);
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (strcasecmp(name, types[i].name) == 0)
            return types[i].bytes;
    }
    complain(config,
             "the dtype '%s' is unknown; --kv_cache_dtype takes float32, bfloat16, "
             "float16, fp8 or int8",
             name);
    return 1;
}

static uint64_t count_heads(struct config *config)
{
    return config_size(config, KEYS("num_attention_heads", "n_head", "n_heads"), 0);
}

static uint64_t count_kv_heads(struct config *config, enum attention attention)
{
    uint64_t all = count_heads(config);
    uint64_t heads =
        config_size(config,
                    KEYS("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads",
                         "multi_query_group_num", "num_attention_groups", "num_query_groups"),
                    all);
    bool is_new_falcon = config_switch(config, "new_decoder_architecture", false);
    if (config_switch(config, "multi_query", false) && !is_new_falcon)
        return 1;
    if (!config_switch(config, "multi_query_attention", true))
        return all;
    if (config_get(config, "n_heads_in_group"))
        return larger(all / config_size(config, KEYS("n_heads_in_group"), 0), 1);
    /* transformers leaves MiMo's swa_ keys out when it saves a file. */
    if (attention == SLIDING_ATTENTION)
        return config_size(config, KEYS("swa_num_key_value_heads"),
                           config_is_family(config, "mimo_v2") ? 2 * heads : heads);
    uint64_t global = config_size(config, KEYS("num_global_key_value_heads"), heads);
    return config_switch(config, "attention_k_eq_v", true) ? global : heads;
}

static uint64_t head_size(struct config *config)
{
    const char *const *keys =
        KEYS("head_dim", "attention_head_dim", "kv_channels", "hidden_size_per_head");
    /* Gemma's head size is not the quotient below, and its files may leave it out. */
    if (config_find(config, keys) || config_is_family(config, "gemma"))
        return config_size(config, keys, 256);
    uint64_t hidden = config_size(config, KEYS("hidden_size", "n_embd", "n_embed", "d_model"), 0);
    uint64_t heads = count_heads(config);
    if (hidden % heads != 0)
        complain(config, "it has no head_dim, and num_attention_heads does not divide hidden_size");
    return larger(hidden / heads, 1);
}

static void add_heads(struct config *config, enum attention attention, struct cache *cache)
{
    uint64_t heads = count_kv_heads(config, attention);
    if (heads % cache->gpus != 0 && cache->gpus % heads != 0)
        complain(config, "%" PRIu64 " KV heads cannot be shared by --tensor_parallel_size %" PRIu64,
                 heads, cache->gpus);
    /* Where there are fewer heads than GPUs, each keeps a copy of one. */
    heads = larger(heads / cache->gpus, 1);

    bool slides = attention == SLIDING_ATTENTION;
    uint64_t key_size =
        config_size(config, KEYS(slides ? "swa_head_dim" : "global_head_dim"), head_size(config));
    uint64_t value_size = config_size(
        config, slides ? KEYS("swa_v_head_dim", "v_head_dim") : KEYS("v_head_dim"), key_size);
    add_buffer(cache, heads * key_size * cache->value_bytes);
    add_buffer(cache, heads * value_size * cache->value_bytes);

    /* MiniMax's indexer has one key of 16-bit values, whole on every GPU. */
    if (attention == SPARSE_ATTENTION) {
        const json_t *size =
            json_object_get(config_get(config, "sparse_attention_config"), "sparse_index_dim");
        uint64_t nested = size ? config_number(config, "sparse_index_dim", size, 1) : 0;
        add_buffer(cache, 2 * config_size(config, KEYS("index_head_dim"), nested));
    }
}

/* MLA keeps one latent for keys and values, whole on every GPU, whatever its heads are. */
static void add_latent(struct config *config, uint64_t layer, struct cache *cache)
{
    config_find(config, KEYS("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim",
                             "qk_head_dim", "attention_method", "use_mla"));
    uint64_t rank = config_size(config, KEYS("kv_lora_rank"), 0);
    uint64_t rope = config_get(config, "qk_rope_head_dim")
                        ? config_count(config, "qk_rope_head_dim", 0)
                        : config_size(config, KEYS("qk_rope_head_dim"), 0);
    add_buffer(cache, (rank + rope) * cache->value_bytes);
    uint64_t indexer = config_count(config, "index_head_dim", 0);
    if (layer_has_indexer(config, layer))
        add_buffer(cache, indexer + indexer / INDEXER_GROUP * sizeof(float));
}

static void add_layer(struct config *config, uint64_t layer, struct cache *cache)
{
    enum attention attention = layer_attention(config, layer);
    config->layer = layer_overrides(config, layer, attention);
    if (attention != NO_ATTENTION) {
        cache->layers++;
        if (config_get(config, "kv_lora_rank") || config_count(config, "qk_rope_head_dim", 0))
            add_latent(config, layer, cache);
        else
            add_heads(config, attention, cache);
        config_refuse_unread(config, config->layer);
    }
    config->layer = NULL;
}

/* Gemma 3's multimodal files hold only the values that differ from its defaults. */
static void fill_in_defaults(struct config *config)
{
    if (!config_is_family(config, "gemma3_text"))
        return;
    json_t *defaults = json_pack("{sisi}", "num_attention_heads", 8, "num_key_value_heads", 4);
    json_object_update_missing(config->decoder, defaults);
    json_decref(defaults);
}

static void work_out(struct config *config, const struct flags *flags)
{
    struct cache cache = {.gpus = flags->tensor_parallel_size,
                          .value_bytes = bytes_per_value(config, flags->kv_cache_dtype)};
    fill_in_defaults(config);
    uint64_t layers = layers_count(config);
    for (uint64_t layer = 0; layer < layers; layer++)
        add_layer(config, layer, &cache);
    if (!cache.bytes) {
        complain(config, "none of its layers has a KV cache");
        return;
    }
    config_refuse_unread(config, config->decoder);

    /* A row has one block size, so smaller buffers count by their bytes. */
    struct model *model = config->model;
    uint64_t pages = (flags->prompt_tokens - 1) / flags->tokens_per_block + 1;
    uint64_t largest = cache.largest_buffer;
    model->block_size = flags->tokens_per_block * largest;
    model->batch_size =
        pages * (cache.bytes / largest) + (pages * (cache.bytes % largest) + largest - 1) / largest;
    if (model->batch_size > INT32_MAX)
        complain(config, "a request would have over %d blocks; lower --prompt_tokens", INT32_MAX);
    if (!config->has_failed)
        snprintf(model->text, sizeof model->text,
                 "%" PRIu64 " tokens of %" PRIu64 " B each, in %" PRIu64 " layers with %" PRIu64
                 " B a value",
                 flags->prompt_tokens, cache.bytes, cache.layers, cache.value_bytes);
}

bool model_read(const struct flags *flags, struct model *model)
{
    struct config config = {.model = model};
    if (config_open(&config, flags->model_config))
        work_out(&config, flags);
    config_close(&config);
    return !config.has_failed;
}
