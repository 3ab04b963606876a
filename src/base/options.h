/* A backend's declared options and their checked values. */
#ifndef KVF_BASE_OPTIONS_H
#define KVF_BASE_OPTIONS_H

#include <kvferry/backend.h>

/* A backend's own options, and those that the library adds. */
struct option_tables {
    const struct kvf_option_spec *own, *common;
};

/* Counts through both tables. Returns NULL past the last option. */
const struct kvf_option_spec *option_at(struct option_tables tables, size_t index);

/* KVF_ERR_NOT_FOUND: the index is past the last option. */
kvf_status option_describe(struct option_tables tables, size_t index, struct kvf_option_info *info);

/* The spec's `accepts`, without KVF_TUNING. */
const char *option_accepts(const struct kvf_option_spec *spec);

/* Where the spec is a KVF_TUNING range and the text a whole number outside it, gives the nearest
 * end of the range and returns true. It warns of that, unless `source` is NULL. */
bool option_clamp(const struct kvf_option_spec *spec, const char *source, const char *text,
                  uint64_t *number_out);

/* With `clamps`, parameters go through option_clamp(). KVF_ERR_BACKEND: an unknown name or a bad
 * value. */
kvf_status options_parse(const char *backend, struct option_tables tables,
                         const struct kvf_param *params, size_t param_count, bool clamps,
                         kvf_options **options_out);
void options_free(kvf_options *options);

/* Returns whether a parameter or a variable set the option. False if it is not declared. */
bool option_was_given(const kvf_options *options, const char *name);

/* What options_parse() was told, for a backend that reads another library's variables. */
bool options_are_clamped(const kvf_options *options);

/* Sets what kvf_option_number() returns. The text stays as it was given. */
void option_set_number(kvf_options *options, const char *name, uint64_t number);

#endif
