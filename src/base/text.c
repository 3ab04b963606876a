#include "base/text.h"

#include "base/util.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool next_word(const char **list, char separator, struct word *word_out)
{
    const char *start = *list;
    if (!start)
        return false;
    while (*start && (*start == separator || isspace((unsigned char)*start)))
        start++;
    const char *end = strchrnul(start, separator);
    *list = end;
    while (end > start && isspace((unsigned char)end[-1]))
        end--;
    *word_out = (struct word){start, (int)(end - start)};
    return end > start;
}

bool word_is(struct word word, const char *text)
{
    size_t length = (size_t)word.length;
    return strlen(text) == length && strncasecmp(word.text, text, length) == 0;
}

bool parse_number(const char *text, uint64_t *number_out)
{
    struct word digits;
    if (!next_word(&text, '\0', &digits))
        return false;
    uint64_t number = 0;
    for (int i = 0; i < digits.length; i++) {
        if (!isdigit((unsigned char)digits.text[i]) ||
            __builtin_mul_overflow(number, 10, &number) ||
            __builtin_add_overflow(number, digits.text[i] - '0', &number))
            return false;
    }
    *number_out = number;
    return true;
}

bool parse_boolean(const char *text, bool *value_out)
{
    static const char *const no_and_yes[] = {"0",   "1",  "n",     "y",    "no",      "yes",
                                             "off", "on", "false", "true", "disable", "enable"};
    struct word word;
    if (!next_word(&text, '\0', &word))
        return false;
    for (size_t i = 0; i < COUNT_OF(no_and_yes); i++) {
        if (word_is(word, no_and_yes[i])) {
            *value_out = i % 2;
            return true;
        }
    }
    return false;
}

/* The owner must be able to read and write, and nobody to execute. */
static bool parse_mode(const char *text, uint64_t *mode_out)
{
    struct word word;
    if (!next_word(&text, '\0', &word))
        return true;
    char *end;
    *mode_out = strtoull(word.text + (strncmp(word.text, "0o", 2) == 0 ? 2 : 0), &end, 8);
    return end == word.text + word.length && (*mode_out & ~UINT64_C(0066)) == 0600;
}

bool parse_setting_number(const char *text, uint64_t *number_out)
{
    char digits[80];
    size_t length = 0;
    for (text += *text == '+'; *text && length < sizeof digits - 1; text++) {
        if (*text != '_')
            digits[length++] = *text;
    }
    digits[length] = '\0';
    static const char prefixes[] = "box";
    const char *prefix = length > 2 && *digits == '0' ? strchr(prefixes, digits[1]) : NULL;
    if (!prefix)
        return !*text && parse_number(digits, number_out);
    char *end;
    errno = 0;
    *number_out = strtoull(digits + 2, &end, (int[]){2, 8, 16}[prefix - prefixes]);
    return !*text && !*end && !errno && digits[2] != '-';
}

bool parse_value(const char *accepts, const char *text, struct word *spelling, uint64_t *number_out)
{
    if (strchr(accepts, '|')) {
        while (next_word(&accepts, '|', spelling)) {
            if (word_is(*spelling, text))
                return true;
        }
        return false;
    }
    if (strcmp(accepts, "boolean") == 0) {
        bool value = false;
        bool parsed = parse_boolean(text, &value);
        *number_out = parsed ? value : *number_out;
        return parsed;
    }
    if (strcmp(accepts, "mode") == 0)
        return parse_mode(text, number_out);
    const char *to = strstr(accepts, " to ");
    return !to || (parse_number(text, number_out) && *number_out >= strtoull(accepts, NULL, 10) &&
                   *number_out <= strtoull(to + strlen(" to "), NULL, 10));
}
