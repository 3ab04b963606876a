/* Reads the entries of a TOML file as text. It also takes what people write into such files from
 * habit: values without quotes, and `export` before a key. */
#ifndef KVF_BASE_TOML_H
#define KVF_BASE_TOML_H

#include "base/codec.h"
#include "base/text.h"

/* Start it with `at` on terminated text and `line` at 1. Free value.data afterwards. */
struct toml {
    const char *at;
    unsigned line;

    /* The latest entry. */
    unsigned entry_line;
    struct word table; /* of length zero at the top level */
    struct word key;
    struct writer value; /* terminated; an array's items are joined by commas */
};

/* KVF_OK for an entry, KVF_IN_PROGRESS at the end. On failure `line` is the one at fault. */
kvf_status toml_next(struct toml *toml);

#endif
