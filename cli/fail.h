/* How the command gives up: one line on stderr, then the process ends. Any thread may call. */
#ifndef CLI_FAIL_H
#define CLI_FAIL_H

#include <kvferry/kvferry.h>

/* Exit status 2: the command line cannot be honoured. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Exit status 1: something went wrong while running. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* One line on stderr, after which the command goes on. */
void warn_user(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Fails with the library's explanation unless `status` is KVF_OK. */
void require(kvf_status status, const char *action);

/* As calloc(), but never NULL. */
void *allocate(size_t count, size_t size);

/* Fails if anything printed so far could not be written. */
void flush_output(void);

#endif
