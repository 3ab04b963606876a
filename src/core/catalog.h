/* The backends that this process can use: built in, or loaded from plugins. */
#ifndef KVF_CORE_CATALOG_H
#define KVF_CORE_CATALOG_H

#include "base/options.h"
#include "base/text.h"

#include <kvferry/storage.h>

struct backend_type {
    struct kvf_backend_ops ops;
    struct kvf_carrier_ops transport;
    struct kvf_storage_ops storage;
    uint32_t mem_types; /* its own, and those that staging adds */
    bool is_preferred;
    struct option_tables options;
};

/* Finds a backend by name, in any letter case. The type lives as long as the process.
 * KVF_ERR_NOT_FOUND: there is none. KVF_ERR_BACKEND: it is there, but cannot be used. */
kvf_status catalog_find(const char *name, const struct backend_type **type_out);

bool backend_is_called(const struct backend_type *type, struct word name);

#endif
