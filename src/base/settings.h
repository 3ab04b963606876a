/* Settings: their table, and what the library adds to kvf_setting() and kvf_setting_number(). */
#ifndef KVF_BASE_SETTINGS_H
#define KVF_BASE_SETTINGS_H

#include "base/options.h"

#define DEFAULT_ETCD_NAMESPACE "/nixl/agents/"
#define DEFAULT_RANK_VARIABLE "LOCAL_RANK"

/* The configuration file may set the first file_setting_count of these. */
extern const struct option_tables setting_tables;
extern const size_t file_setting_count;

/* Passes the status on. If it is an error and the setting came from the file, the error's text
 * gains the file and the line. */
kvf_status setting_blame(const char *name, kvf_status status);

/* kvf_setting_number() for a bool. Plugins use it too. */
static inline kvf_status setting_boolean(const char *name, bool *value)
{
    uint64_t number = *value;
    kvf_status status = kvf_setting_number(name, &number);
    *value = number;
    return status;
}

#endif
