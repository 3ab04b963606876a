/* Reads the flags, in each of the spellings that nixlbench takes. */
#include "bench/flags.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "bench/flag_table.h"
#include "fail.h"

static bool is_among(const char *text, const char *const *words)
{
    while (*words && strcasecmp(*words, text) != 0)
        words++;
    return *words != NULL;
}

static bool means_on(const char *text)
{
    return is_among(text, (const char *[]){"true", "1", "t", "yes", "y", "on", NULL});
}

static bool is_switch_value(const char *text)
{
    return means_on(text) ||
           is_among(text, (const char *[]){"false", "0", "f", "no", "n", "off", NULL});
}

static bool parse_switch(const struct flag *flag, const char *text)
{
    if (!is_switch_value(text))
        refuse("--%s must be true, false, 1 or 0, not '%s'", flag->name, text);
    return means_on(text);
}

static uint64_t parse_number(const struct flag *flag, const char *text)
{
    bool is_hex = strncasecmp(text, "0x", 2) == 0;
    const char *digits = is_hex ? text + 2 : text;
    /* By itself strtoull() would take spaces, a minus sign, and nothing at all. */
    bool digits_only =
        *digits && !digits[strspn(digits, is_hex ? "0123456789abcdefABCDEF" : "0123456789")];
    errno = 0;
    uint64_t number = strtoull(digits, NULL, is_hex ? 16 : 10);
    if (!digits_only || errno != 0 || number < flag->min || number > flag->max)
        refuse("--%s must be a whole number from %" PRIu64 " to %" PRIu64 ", not '%s'", flag->name,
               flag->min, flag->max, text);
    return number;
}

static void set_field(struct flags *flags, const struct flag *flag, const char *value)
{
    void *field = (char *)flags + flag->offset;
    switch (flag->kind) {
    case TEXT:
        if (!*value && *flag->default_value)
            refuse("--%s needs a value", flag->name);
        *(const char **)field = value;
        break;
    case NUMBER:
        *(uint64_t *)field = parse_number(flag, value);
        break;
    case SWITCH:
        *(bool *)field = parse_switch(flag, value);
        break;
    }
}

static bool is_default(const struct flag *flag, const char *value)
{
    if (!value || !*value)
        return true;
    return flag->kind == SWITCH ? parse_switch(flag, value) == means_on(flag->default_value)
                                : strcmp(value, flag->default_value) == 0;
}

/* No message shows the value, which may be a secret. */
static void apply(struct flags *flags, const struct flag *flag, const char *value)
{
    if (flag->use == LOCAL || flag->use == SHARED) {
        set_field(flags, flag, value ? value : flag->default_value);
        return;
    }
    bool applies = !flag->backend || choice_place(flags->backend, flag->backend, strncasecmp) >= 0;
    if (applies && flag->use == OPTION && value && *value) {
        if (flag->kind == SWITCH)
            value = parse_switch(flag, value) ? "true" : "false";
        flags_add_param(flags, flag->help, value);
        return;
    }
    if (is_default(flag, value))
        return;
    if (!applies)
        warn_user("--%s has no effect: it is for --backend %s", flag->name, flag->backend);
    else if (flag->use == UNUSED)
        warn_user("--%s has no effect: %s", flag->name, flag->help);
    else
        refuse("--%s cannot be honoured: %s", flag->name, flag->help);
}

/* A hyphen may stand for an underscore. */
static const struct flag *find_flag(const char *name)
{
    for (const struct flag *flag = known_flags; flag->name; flag++) {
        size_t i = 0;
        while (name[i] && (name[i] == '-' ? '_' : name[i]) == flag->name[i])
            i++;
        if (!name[i] && !flag->name[i])
            return flag;
    }
    return NULL;
}

static void give(struct flags *flags, const struct flag *flag, const char *value)
{
    char **given = &flags->given[flag - known_flags];
    size_t size = strlen(value) + 1;
    free(*given);
    *given = memcpy(allocate(size, 1), value, size);
}

bool flags_given(const struct flags *flags, const char *name)
{
    return flags->given[find_flag(name) - known_flags] != NULL;
}

void flags_ignore(struct flags *flags, const char *const *names, const char *why)
{
    for (; *names; names++) {
        const struct flag *flag = find_flag(*names);
        if (!is_default(flag, flags->given[flag - known_flags]))
            warn_user("--%s has no effect: %s", flag->name, why);
        set_field(flags, flag, flag->default_value);
    }
}

/* Cuts "name=value" after the name and returns the value, or NULL when there is none. */
static char *split_off_value(char *text)
{
    char *sign = strchr(text, '=');
    if (!sign)
        return NULL;
    *sign = '\0';
    return sign + 1;
}

void flags_add_param(struct flags *flags, const char *name, const char *value)
{
    for (size_t i = 0; i < flags->param_count; i++) {
        if (strcmp(flags->params[i].name, name) == 0)
            refuse("the backend option %s is given twice", name);
    }
    flags->params[flags->param_count++] = (struct kvf_param){name, value};
}

static void parse_param(struct flags *flags, char *text)
{
    const char *value = *text == '=' ? NULL : split_off_value(text);
    if (!value)
        refuse("--param must be NAME=VALUE, not '%s'", text);
    flags_add_param(flags, text, value);
    flags->has_own_params = true;
}

/* Returns how many arguments the flag took. `next` is NULL at the end of the line. */
static int parse_flag(struct flags *flags, char *argument, char *next)
{
    if (argument[0] != '-')
        refuse("unexpected argument '%s'; see kvferry bench --help", argument);
    char *name = argument + (argument[1] == '-' ? 2 : 1);
    if (strcmp(name, "help") == 0) {
        flags->help = true;
        return 1;
    }

    char *attached = split_off_value(name);
    const struct flag *negated = strncmp(name, "no", 2) == 0 ? find_flag(name + 2) : NULL;
    if (negated && negated->kind == SWITCH && !attached) {
        give(flags, negated, "false");
        return 1;
    }
    const struct flag *flag = find_flag(name);
    if (!flag && strcmp(name, "param") != 0)
        refuse("--%s is not supported; see kvferry bench --help", name);
    if (flag && flag->kind == SWITCH && !attached && !(next && is_switch_value(next))) {
        give(flags, flag, "true");
        return 1;
    }
    if (!attached && (!next || strncmp(next, "--", 2) == 0))
        refuse("--%s needs a value", name);

    char *value = attached ? attached : next;
    if (flag)
        give(flags, flag, value);
    else
        parse_param(flags, value);
    return attached ? 1 : 2;
}

/* TOML may write 4096 as +4_096. */
static void drop_digit_separators(char *text)
{
    char *kept = text;
    for (const char *at = text + (*text == '+'); *at; at++) {
        if (*at != '_')
            *kept++ = *at;
    }
    *kept = '\0';
}

/* Sets each flag from the file that the command line did not set. */
static void read_config_file(struct flags *flags, const char *path)
{
    struct kvf_param *entries;
    if (kvf_settings_read(path, &entries) != KVF_OK)
        refuse("--config_file: %s", kvf_last_error());
    bool is_seen[MAX_FLAGS] = {false};
    for (const struct kvf_param *entry = entries; entry->name; entry++) {
        const struct flag *flag = find_flag(entry->name);
        if (!flag || flag == find_flag("config_file"))
            refuse("--config_file %s cannot set %s; it takes the flags of kvferry bench --help, "
                   "outside any [table]",
                   path, entry->name);
        ptrdiff_t index = flag - known_flags;
        if (is_seen[index])
            refuse("--config_file %s sets %s twice", path, entry->name);
        is_seen[index] = true;
        if (flags->given[index])
            continue;
        give(flags, flag, entry->value);
        if (flag->kind == NUMBER)
            drop_digit_separators(flags->given[index]);
    }
    kvf_free(entries);
}

void flags_parse(struct flags *flags, int argc, char **argv)
{
    *flags = (struct flags){.params = allocate((size_t)argc + MAX_FLAGS, sizeof *flags->params)};
    for (int i = 0; i < argc;)
        i += parse_flag(flags, argv[i], argv[i + 1]);
    const char *config_file = flags->given[find_flag("config_file") - known_flags];
    if (config_file && *config_file)
        read_config_file(flags, config_file);
    for (const struct flag *flag = known_flags; flag->name; flag++)
        apply(flags, flag, flags->given[flag - known_flags]);
}

void flags_free(struct flags *flags)
{
    for (size_t i = 0; i < MAX_FLAGS; i++)
        free(flags->given[i]);
    free(flags->params);
}

char *flags_describe_shared(const struct flags *flags)
{
    char *text;
    size_t length;
    FILE *lines = open_memstream(&text, &length);
    if (!lines)
        fail("out of memory for the flags");
    for (const struct flag *flag = known_flags; flag->name; flag++) {
        const void *field = (const char *)flags + flag->offset;
        if (flag->use != SHARED)
            continue;
        if (flag->kind == TEXT)
            fprintf(lines, "--%s=%s\n", flag->name, *(const char *const *)field);
        else if (flag->kind == NUMBER)
            fprintf(lines, "--%s=%" PRIu64 "\n", flag->name, *(const uint64_t *)field);
        else
            fprintf(lines, "--%s=%s\n", flag->name, *(const bool *)field ? "true" : "false");
    }
    if (fclose(lines) != 0)
        fail("out of memory for the flags");
    return text;
}
