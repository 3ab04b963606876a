#ifndef KVF_BASE_TEXT_H
#define KVF_BASE_TEXT_H

#include <kvferry/kvferry.h>

#include <stdbool.h>

struct word {
    const char *text; /* not terminated */
    int length;
};

/* Takes the next word that is not empty from a list, without the blanks round it. The list may be
 * NULL. Returns false at its end. */
bool next_word(const char **list, char separator, struct word *word_out);

/* Compares a word with text, ignoring letter case. */
bool word_is(struct word word, const char *text);

bool parse_number(const char *text, uint64_t *number_out);
/* Parses a number in decimal, or as TOML writes it: +1_000, 0x3E8, 0o1750 and 0b1111101000. */
bool parse_setting_number(const char *text, uint64_t *number_out);
bool parse_boolean(const char *text, bool *value_out);

/* Checks text against the `accepts` of a kvf_option_spec. A choice sets *spelling to its declared
 * form. A number, a boolean or an octal "mode" sets *number_out. */
bool parse_value(const char *accepts, const char *text, struct word *spelling,
                 uint64_t *number_out);

#endif
