#include "fail.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    EXIT_REFUSED = 2
};

static void complain(const char *format, va_list arguments)
{
    fflush(stdout);
    /* Never unlocked: when several threads fail at once, only the first is heard. */
    flockfile(stderr);
    fputs("kvferry: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
}

/* These use _exit(), because exit() would run libraries' destructors under running threads. */

void refuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    _exit(EXIT_REFUSED);
}

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    _exit(EXIT_FAILURE);
}

void warn_user(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    flockfile(stderr);
    fputs("kvferry: warning: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    funlockfile(stderr);
    va_end(arguments);
}

void require(kvf_status status, const char *action)
{
    if (status != KVF_OK)
        fail("cannot %s: %s", action, kvf_last_error());
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        fail("out of memory for %zu items of %zu bytes", count, size);
    return memory;
}

void flush_output(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        fail("cannot write the output: %s", strerror(errno));
}
