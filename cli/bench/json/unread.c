/* New families of models bring new keys, and no list of them stays whole. So a key that we did not
 * read is judged by the words in its name. */
#include <stdio.h>

#include "bench/json/config.h"

/* Each list holds words or runs of words, between blanks. The first list with a match decides. */
static const struct {
    bool shapes_cache;
    const char *words;
} verdicts[] = {
    /* Other parts than the language model's own layers, and keys that only look like the next. */
    {false, "mtp nextn vision visual audio image video token_index ignore_index moe_layer ngram "
            "use_cache cache_implementation conv_l_cache ssm_cache_dtype index_topk index_n_heads "
            "index_block_size index_local_blocks indexer_rope_interleave compress_rope_theta "
            "mla_use mla_scale gated_mla linear_head_dim linear_key_head_dim linear_value_head_dim "
            "linear_num"},
    {true, "kv key_value cache cached compress hybrid index indexer loop loops "
           "recurrent cycles cla mla ut_steps is_encoder_decoder cross_attention"},
    /* Arithmetic, positions, windows, and the parts of a layer that keep nothing for a token. */
    {false, "bias dropout pdrop layerdrop drop eps epsilon norm layernorm rmsnorm ln scale scaling "
            "scalar multiplier factor softcapping softmax temperature logn fp32 upcast init gate "
            "gated gating sink sinks implementation impl flash output res parallel bidirectional "
            "rope nope rotary window chunk local_attention layer_switch interleaved_layers "
            "global_attn_every global_attention_every moe expert experts mlp ffn ff dense hash "
            "lm_head per_layer_input mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_head "
            "mamba_head_dim swa_num_attention_heads num_attention_heads_per_layer "
            "attention_hidden_size shared_attention_adapter"},
    {true, "head heads layer layers attn attention swa skip block_types"},
};

/* `name` has an underscore at each end. */
static bool has_any(const char *name, const char *words)
{
    for (size_t length; (length = strcspn(words, " ")); words += length + (words[length] == ' ')) {
        char word[64];
        snprintf(word, sizeof word, "_%.*s_", (int)length, words);
        if (strcasestr(name, word))
            return true;
    }
    return false;
}

static bool shapes_cache(const char *key)
{
    char name[256];
    snprintf(name, sizeof name, "_%s_", key);
    for (size_t i = 0; i < sizeof verdicts / sizeof *verdicts; i++) {
        if (has_any(name, verdicts[i].words))
            return verdicts[i].shapes_cache;
    }
    return false;
}

static bool is_off(const json_t *value)
{
    return !json_is_true(value) && json_number_value(value) == 0 && !json_string_length(value) &&
           !json_array_size(value) && !json_object_size(value);
}

void config_refuse_unread(struct config *config, json_t *object)
{
    char names[240] = "";
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value)
    {
        size_t length = strlen(names);
        if (!is_off(value) && !json_object_get(config->read_keys, key) && shapes_cache(key))
            snprintf(names + length, sizeof names - length, "%s%s", length ? ", " : "", key);
    }
    if (!*names)
        return;
    config->has_failed &= !config->lacks_key;
    config->lacks_key = false;
    complain(config, "%s may change the KV cache, and" NOT_UNDERSTOOD, names);
}
