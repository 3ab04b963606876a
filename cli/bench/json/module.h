/* All that needs jansson is in a module, so that the command builds and starts without it. */
#ifndef CLI_BENCH_JSON_MODULE_H
#define CLI_BENCH_JSON_MODULE_H

#include "bench/record.h"

struct model {
    uint64_t block_size;
    uint64_t batch_size;
    char text[400]; /* a summary, or what is wrong */
};

struct json_module {
    /* The shape of one request for the KV cache that the flags describe. */
    bool (*read_model)(const struct flags *flags, struct model *model);

    /* An array of objects, which the caller frees. NULL when memory runs out. */
    char *(*format_records)(const struct record *records, size_t count);
};

/* Refuses `flag` if the module is missing. */
const struct json_module *json_module_load(const char *flag);

/* Defined in the module. The number in the name changes with any struct that it is passed. */
#define JSON_MODULE_SYMBOL "kvf_bench_json_1"
KVF_API extern const struct json_module kvf_bench_json_1;
bool model_read(const struct flags *flags, struct model *model);

#endif
