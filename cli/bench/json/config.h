/* A Hugging Face config.json: its typed values, and which of its keys have been read. */
#ifndef CLI_BENCH_JSON_CONFIG_H
#define CLI_BENCH_JSON_CONFIG_H

#include <jansson.h>

#include "bench/json/module.h"

#define KEYS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NOT_UNDERSTOOD " is not understood; give the block and batch sizes"

/* After a complaint the readers go on with harmless values, and only the first is kept. */
struct config {
    struct model *model; /* its text takes the complaint */
    bool has_failed;
    bool lacks_key; /* which is the complaint, and an unknown key may be the cause */
    json_t *root;
    json_t *decoder;      /* the language model's part of the root */
    json_t *quantization; /* or NULL */
    json_t *layer;        /* NULL, or values of one layer that win over the decoder's */
    json_t *read_keys;
};

/* `path` is the file or its folder. Close it whatever the result. */
bool config_open(struct config *config, const char *path);
void config_close(struct config *config);

__attribute__((format(printf, 2, 3))) void complain(struct config *config, const char *format, ...);

/* The first of the keys that has a value, or NULL. Models spell them differently. All the keys
 * count as read, here and below. */
const char *config_find(struct config *config, const char *const *keys);
/* NULL for null too. */
json_t *config_get(struct config *config, const char *key);
/* Checks that it is a whole number, from `lowest`. */
uint64_t config_number(struct config *config, const char *name, const json_t *value,
                       uint64_t lowest);
/* From 1. A fallback of zero makes it required. */
uint64_t config_size(struct config *config, const char *const *keys, uint64_t fallback);
/* From 0. */
uint64_t config_count(struct config *config, const char *key, uint64_t fallback);
bool config_switch(struct config *config, const char *key, bool fallback);
/* Whether its model_type or its architecture starts like that. */
bool config_is_family(const struct config *config, const char *prefix);

/* Complains of the object's keys that were not read, and by their names bear on the cache. */
void config_refuse_unread(struct config *config, json_t *object);

#endif
