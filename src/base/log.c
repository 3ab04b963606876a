#include "base/util.h"

#include <kvferry/backend.h>

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static const char *const level_names[] = {"ERROR", "WARN", "INFO", "DEBUG"};
static kvf_log_level most_verbose = KVF_LOG_WARN;

static void read_level(void)
{
    const char *wanted = getenv("KVFERRY_LOG_LEVEL");
    if (!wanted || !*wanted)
        return;
    for (size_t level = 0; level < COUNT_OF(level_names); level++) {
        if (strcasecmp(wanted, level_names[level]) == 0) {
            most_verbose = (kvf_log_level)level;
            return;
        }
    }
    fprintf(stderr, "kvferry WARN: KVFERRY_LOG_LEVEL must be ERROR, WARN, INFO or DEBUG\n");
}

void kvf_log(kvf_log_level level, const char *format, ...)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_level);
    if (level > most_verbose)
        return;

    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    /* Peers choose their own names, which must not forge lines or drive a terminal. */
    for (char *at = line; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == '\x7f')
            *at = '?';
    }
    fprintf(stderr, "kvferry %s: %s\n", level_names[level], line);
}
