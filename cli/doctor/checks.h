/* The checks of this host, each of which fills one section of the report. */
#ifndef CLI_DOCTOR_CHECKS_H
#define CLI_DOCTOR_CHECKS_H

#include <kvferry/kvferry.h>

#include <glob.h>
#include <stdbool.h>

void check_settings(void);
void check_install(void);
void check_ucx(void);
void check_rdma(void);
void check_gpus(void);
void check_cpus(void);
void check_network(void);
void check_limits(void);

/* ---- What one check learns from another's file ---- */

/* Folders in /sys. The caller calls globfree(). */
glob_t find_active_nics(void);
glob_t find_gpus(void);

size_t count_active_nics(void);

/* False past the last backend. */
bool describe_backend(size_t index, struct kvf_backend_info *info);

/* Whether a setting has a value that is not empty. */
bool is_set(const char *name);

/* Whether a list with commas has that word. */
bool list_has(const char *list, const char *word);

#endif
