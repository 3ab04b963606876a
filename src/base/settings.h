#ifndef KVF_BASE_SETTINGS_H
#define KVF_BASE_SETTINGS_H

#include <kvferry/kvferry.h>

/* Passes the status on. If it is an error and the setting came from the file, the error's text
 * gains the file and the line. */
kvf_status setting_blame(const char *name, kvf_status status);

#endif
