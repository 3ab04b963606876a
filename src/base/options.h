/* A backend's declared options and their checked values. */
#ifndef KVF_BASE_OPTIONS_H
#define KVF_BASE_OPTIONS_H

#include <kvferry/backend.h>

/* A backend's own options, and those that the library adds. */
struct option_tables {
    const struct kvf_option_spec *own, *common;
};

/* NULL past the end. */
const struct kvf_option_spec *option_at(struct option_tables tables, size_t index);

/* KVF_ERR_BACKEND: an unknown name or a bad value. */
kvf_status options_parse(const char *backend, struct option_tables tables,
                         const struct kvf_param *params, size_t param_count,
                         kvf_options **options_out);
void options_free(kvf_options *options);

/* By a parameter or a variable. False for one that is not declared. */
bool option_was_given(const kvf_options *options, const char *name);

/* What kvf_option_number() gives from now on. The text stays as it was given. */
void option_set_number(kvf_options *options, const char *name, uint64_t number);

#endif
