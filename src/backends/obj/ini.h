/* Looks keys up in one of AWS's files, as profile.c has tidied it. The build chooses ini_aws.c or
 * ini_plain.c. */
#ifndef KVF_BACKENDS_OBJ_INI_H
#define KVF_BACKENDS_OBJ_INI_H

#include "base/error.h"
#include "base/text.h"

/* Whether this is a build with aws-c-auth, and so with the program that fetches credentials. */
extern const bool has_aws_auth;

struct ini;

struct ini_key {
    bool in_services;        /* "[services section]", or else "[profile section]" */
    const char *section;     /* percent-encoded */
    const char *name;        /* NULL asks for the section alone, and gives an empty value */
    const char *nested_name; /* NULL, or the key that is indented below `name =` */
};

/* The text must outlive the result. KVF_ERR_INVALID, without a reason: it is malformed. */
kvf_status ini_open(const char *text, struct ini **ini_out);
/* The value lives until ini_close(), and has no text where the key is absent. */
kvf_status ini_find(struct ini *ini, struct ini_key key, struct word *value_out);
/* NULL is ignored. */
void ini_close(struct ini *ini);

#endif
