#include "bench/json/layers.h"

#include <inttypes.h>
#include <stdio.h>

/* The entries, between blanks, that stand for each kind of attention. */
typedef const char *const spellings[SPARSE_ATTENTION + 1];

static spellings layer_types = {
    "linear_attention mamba conv moe mlp",
    "full_attention attention chunked_attention hybrid",
    "sliding_attention hybrid_sliding",
    "indexed_attention deepseek_sparse_attention minimax_m3_sparse",
};

static bool lists(const char *words, const char *word)
{
    while (words && *words) {
        size_t length = strcspn(words, " ");
        if (length == strlen(word) && strncmp(words, word, length) == 0)
            return true;
        words += length + (words[length] == ' ');
    }
    return false;
}

/* `list` has a name, a number or a letter for each layer. More may follow for a draft model. */
static enum attention look_up(struct config *config, const char *key, const json_t *list,
                              uint64_t layer, spellings kinds)
{
    const json_t *entry = json_array_get(list, layer);
    char word[64] = "";
    if (layer < json_string_length(list))
        word[0] = json_string_value(list)[layer];
    else if (json_is_number(entry))
        snprintf(word, sizeof word, "%g", json_number_value(entry));
    else if (json_is_string(entry))
        snprintf(word, sizeof word, "%s", json_string_value(entry));
    else
        complain(config, "%s has no entry for layer %" PRIu64, key, layer);
    for (enum attention kind = NO_ATTENTION; kind <= SPARSE_ATTENTION; kind++) {
        if (lists(kinds[kind], word))
            return kind;
    }
    complain(config, "%s has '%s', which" NOT_UNDERSTOOD, key, word);
    return NO_ATTENTION;
}

static bool contains(struct config *config, const char *key, const json_t *list, uint64_t number)
{
    if (!json_is_array(list))
        complain(config, "%s" NOT_UNDERSTOOD, key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (config_number(config, key, json_array_get(list, i), 0) == number)
            return true;
    }
    return false;
}

static json_t *block_attention(struct config *config, uint64_t layer)
{
    return json_object_get(json_array_get(config_get(config, "block_configs"), layer), "attention");
}

uint64_t layers_count(struct config *config)
{
    const char *list = config_find(config, KEYS("layer_types", "layers_block_type"));
    uint64_t listed = list ? json_array_size(config_get(config, list)) : 0;
    /* Each of LongCat's num_layers attends twice. */
    if (config_is_family(config, "longcat") && config_find(config, KEYS("num_layers")))
        return 2 * config_size(config, KEYS("num_layers", "num_hidden_layers"), 0);
    return config_size(config, KEYS("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
                       listed);
}

/* Where a file has several of these keys, transformers derives the earlier from the later. */
static enum attention read_layout(struct config *config, uint64_t layer)
{
    const char *key = config_find(
        config, KEYS("layer_types", "layers_block_type", "hybrid_override_pattern",
                     "hybrid_layer_pattern", "attn_type_list", "sparse_attention_config",
                     "attn_layer_indices", "full_attn_idxs", "linear_attn_config", "block_configs",
                     "full_attention_interval", "attn_layer_period"));
    uint64_t offset = config_count(config, "attn_layer_offset", 0);
    config_find(config, KEYS("hybrid_layer_ids")); /* Zamba's repeats its layers_block_type */
    if (!key)
        return FULL_ATTENTION;
    const json_t *value = config_get(config, key);
    if (lists("layer_types layers_block_type", key))
        return look_up(config, key, value, layer, layer_types);
    if (lists("hybrid_override_pattern", key))
        return look_up(config, key, value, layer, (spellings){"M E -", "*"});
    if (lists("hybrid_layer_pattern", key))
        return look_up(config, key, value, layer, (spellings){NULL, "0", "1"});
    if (lists("attn_type_list", key))
        return look_up(config, key, value, layer, (spellings){"0", "1"});
    if (lists("sparse_attention_config", key))
        return look_up(config, key, json_object_get(value, "sparse_attention_freq"), layer,
                       (spellings){NULL, "0", NULL, "1"});

    bool attends;
    if (lists("attn_layer_indices full_attn_idxs", key)) {
        attends = contains(config, key, value, layer);
    } else if (lists("linear_attn_config", key)) {
        attends = contains(config, key, json_object_get(value, "full_attn_layers"), layer + 1);
    } else if (lists("block_configs", key)) {
        const json_t *block = block_attention(config, layer);
        if (!block)
            complain(config, "%s" NOT_UNDERSTOOD, key);
        attends = !json_is_true(json_object_get(block, "no_op")) &&
                  !json_is_true(json_object_get(block, "replace_with_linear"));
    } else {
        uint64_t period = config_number(config, key, value, 1);
        attends = layer % period == (lists("attn_layer_period", key) ? offset : period - 1);
    }
    return attends ? FULL_ATTENTION : NO_ATTENTION;
}

enum attention layer_attention(struct config *config, uint64_t layer)
{
    enum attention attention = read_layout(config, layer);
    /* The last layers may use the cache of earlier ones, and some attend only to an image. */
    bool shares = layer + config_count(config, "num_kv_shared_layers", 0) >= layers_count(config);
    const json_t *crossing = config_get(config, "cross_attention_layers");
    if (shares || (crossing && contains(config, "cross_attention_layers", crossing, layer)))
        return NO_ATTENTION;
    return attention;
}

bool layer_has_indexer(struct config *config, uint64_t layer)
{
    uint64_t period = config_size(config, KEYS("index_topk_freq"), 1);
    uint64_t offset = config_count(config, "index_skip_topk_offset", 2);
    const char *key = config_find(config, KEYS("indexer_types", "index_topk_pattern"));
    if (!key)
        return layer < offset || (layer + 1 - offset) % period == 0;
    return look_up(config, key, config_get(config, key), layer,
                   (spellings){"shared S", "full F"}) == FULL_ATTENTION;
}

json_t *layer_overrides(struct config *config, uint64_t layer, enum attention attention)
{
    json_t *all = config_get(config, "per_layer_config");
    if (all && !json_is_object(all))
        complain(config, "per_layer_config" NOT_UNDERSTOOD);
    /* transformers pads these numbers with zeros. */
    for (int digits = 1; all && digits <= 6; digits++) {
        char number[24];
        snprintf(number, sizeof number, "%0*" PRIu64, digits, layer);
        if (json_object_get(all, number))
            return json_object_get(all, number);
    }
    json_t *other = config_get(config, "attention_other_setting");
    const char *type = json_string_value(json_object_get(other, "attention_type"));
    if (other)
        config_find(config, KEYS("attention_type", "true_head_dim"));
    if (type && lists(layer_types[attention], type))
        return other;
    return block_attention(config, layer);
}
