/* The texts that OBJ finds in its options, in AWS's variables and in a profile. */
#include "backends/obj/obj.h"

#include <stdarg.h>
#include <stdlib.h>

struct kept_text {
    struct kept_text *next;
    char text[];
};

void settings_fail(struct settings *settings, const char *format, ...)
{
    if (settings->status)
        return;
    char text[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    settings->status = KVF_FAIL(KVF_ERR_BACKEND, "%s", text);
}

const char *settings_keep(struct settings *settings, const char *text)
{
    if (settings->status || !text || !*text)
        return NULL;
    struct kept_text *kept = malloc(sizeof *kept + strlen(text) + 1);
    if (!kept) {
        settings->status = FAIL_NO_MEMORY("a setting");
        return NULL;
    }
    kept->next = settings->texts;
    settings->texts = kept;
    return memcpy(kept->text, text, strlen(text) + 1);
}

const char *settings_variable(struct settings *settings, const char *name)
{
    if (settings->status || getenv(name))
        return settings_keep(settings, secure_getenv(name));
    char *in_file = NULL;
    settings->status = kvf_setting(name, &in_file);
    const char *value = settings_keep(settings, in_file);
    kvf_free(in_file);
    return value;
}

void kept_texts_free(struct kept_text *texts)
{
    for (struct kept_text *next; texts; texts = next) {
        next = texts->next;
        explicit_bzero(texts->text, strlen(texts->text));
        free(texts);
    }
}
