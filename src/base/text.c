#include "base/text.h"

#include "base/error.h"
#include "base/util.h"

#include <ctype.h>
#include <inttypes.h>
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
            *value_out = i % 2 == 1;
            return true;
        }
    }
    return false;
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

kvf_status env_number_between(const char *name, uint64_t lowest, uint64_t highest, uint64_t *value)
{
    char *text = NULL;
    kvf_status status = kvf_setting(name, &text);
    uint64_t number = *value;
    if (text && *text &&
        (!parse_setting_number(text, &number) || number < lowest || number > highest))
        status = KVF_FAIL(KVF_ERR_INVALID,
                          "%s is '%s'; it takes a whole number from %" PRIu64 " to %" PRIu64, name,
                          text, lowest, highest);
    else
        *value = number;
    free(text);
    return status;
}

kvf_status env_number(const char *name, uint64_t highest, uint64_t *value)
{
    return env_number_between(name, 0, highest, value);
}

kvf_status env_boolean(const char *name, bool *value)
{
    char *text = NULL;
    kvf_status status = kvf_setting(name, &text);
    if (text && *text && !parse_boolean(text, value))
        status = KVF_FAIL(KVF_ERR_INVALID, "%s is '%s'; it takes yes or no, or 1 or 0", name, text);
    free(text);
    return status;
}

kvf_status env_file_mode(mode_t *mode_out)
{
    char *text = NULL;
    kvf_status status = kvf_setting("KVFERRY_FILE_MODE", &text);
    const char *rest = text;
    struct word word;
    unsigned long mode = 0600;
    if (next_word(&rest, '\0', &word)) {
        char *end;
        mode = strtoul(word.text + (strncmp(word.text, "0o", 2) == 0 ? 2 : 0), &end, 8);
        if (end != word.text + word.length || (mode & ~0066UL) != 0600)
            status = KVF_FAIL(KVF_ERR_INVALID,
                              "KVFERRY_FILE_MODE is '%.40s'; it takes an octal mode from 0600 to "
                              "0666 that lets nobody execute, such as 0640",
                              text);
    }
    if (!status)
        *mode_out = (mode_t)mode;
    free(text);
    return status;
}
