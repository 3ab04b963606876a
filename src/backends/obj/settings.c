/* The texts that OBJ finds in its options, in AWS's variables and in a profile. */
#include "backends/obj/obj.h"
#include "base/text.h"

#include <stdarg.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

struct kept_text {
    struct kept_text *next;
    size_t bytes;
    max_align_t data[];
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

void *settings_reserve(struct settings *settings, size_t bytes)
{
    if (settings->status)
        return NULL;
    struct kept_text *kept = calloc(1, sizeof *kept + bytes);
    if (!kept) {
        settings->status = FAIL_NO_MEMORY("a setting");
        return NULL;
    }
    kept->next = settings->texts;
    kept->bytes = bytes;
    settings->texts = kept;
    return kept->data;
}

char *settings_format(struct settings *settings, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = settings_reserve(settings, bytes);
    va_start(arguments, format);
    if (text)
        vsnprintf(text, bytes, format, arguments);
    va_end(arguments);
    return text;
}

const char *settings_keep(struct settings *settings, const char *text)
{
    return text && *text ? settings_format(settings, "%s", text) : NULL;
}

char **settings_keep_environment(struct settings *settings)
{
    char *const *entries = getauxval(AT_SECURE) ? NULL : environ;
    size_t count = 0;
    while (entries && entries[count])
        count++;
    char **copy = (char **)settings_reserve(settings, (count + 1) * sizeof *copy);
    for (size_t i = 0; copy && i < count; i++)
        copy[i] = settings_format(settings, "%s", entries[i]);
    return settings->status ? NULL : copy;
}

const char *settings_variable(struct settings *settings, const char *name)
{
    size_t length = strlen(name);
    for (char *const *entry = settings->environment; entry && *entry; entry++) {
        if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=')
            return settings_keep(settings, *entry + length + 1);
    }
    if (settings->status || settings->environment)
        return NULL;
    if (getenv(name))
        return settings_keep(settings, secure_getenv(name));
    char *in_file = NULL;
    settings->status = kvf_setting(name, &in_file);
    const char *value = settings_keep(settings, in_file);
    kvf_free(in_file);
    return value;
}

const char *settings_look_up(struct settings *settings, struct setting_names names)
{
    const char *value = NULL;
    if (names.option)
        value = settings_keep(settings, kvf_option_text(settings->options, names.option));
    for (size_t i = 0; !value && i < COUNT_OF(names.variables) && names.variables[i]; i++)
        value = settings_variable(settings, names.variables[i]);
    return value || !names.key ? value : profile_read(settings, settings->profile->name, names.key);
}

bool settings_switch(struct settings *settings, const char *variable, const char *key)
{
    const char *text = settings_look_up(settings, (struct setting_names){NULL, {variable}, key});
    bool is_on = false;
    if (text && !parse_boolean(text, &is_on))
        settings_fail(settings, "%s%s%s is '%.40s'; it takes true or false",
                      variable ? variable : "", variable && key ? " or " : "", key ? key : "",
                      text);
    return is_on;
}

void kept_texts_free(struct kept_text *texts)
{
    for (struct kept_text *next; texts; texts = next) {
        next = texts->next;
        explicit_bzero(texts->data, texts->bytes);
        free(texts);
    }
}
