/* Which layers of a model keep keys and values. Each family says so in its own way. */
#ifndef CLI_BENCH_JSON_LAYERS_H
#define CLI_BENCH_JSON_LAYERS_H

#include "bench/json/config.h"

enum attention {
    NO_ATTENTION, /* or one whose state has a fixed size */
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    SPARSE_ATTENTION, /* full, and an indexer picks the tokens */
};

uint64_t layers_count(struct config *config);
enum attention layer_attention(struct config *config, uint64_t layer);
/* Whether a layer of DeepSeek's sparse attention has an indexer, or uses an earlier layer's. */
bool layer_has_indexer(struct config *config, uint64_t layer);
/* The layer's own values, or NULL. */
json_t *layer_overrides(struct config *config, uint64_t layer, enum attention attention);

#endif
