#include "base/util.h"

#include <kvferry/backend.h>

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static const struct {
    const char *name, *alias;
} levels[] = {{"ERROR", "FATAL"}, {"WARN", "WARNING"}, {"INFO", "INFO"}, {"DEBUG", "TRACE"}};
static kvf_log_level most_verbose = KVF_LOG_WARN;

static void read_level(void)
{
    const char *variable = "KVFERRY_LOG_LEVEL";
    const char *wanted = getenv(variable);
    if (!wanted || !*wanted)
        wanted = getenv(variable = "NIXL_LOG_LEVEL");
    if (!wanted || !*wanted)
        return;

    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (strcasecmp(wanted, levels[i].name) == 0 || strcasecmp(wanted, levels[i].alias) == 0) {
            most_verbose = (kvf_log_level)i;
            return;
        }
    }
    fprintf(stderr, "kvferry WARN: %s must be ERROR, WARN, INFO or DEBUG\n", variable);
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
    fprintf(stderr, "kvferry %s: %s\n", levels[level].name, line);
}
