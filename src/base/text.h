#ifndef KVF_BASE_TEXT_H
#define KVF_BASE_TEXT_H

#include <kvferry/kvferry.h>

#include <stdbool.h>
#include <sys/types.h>

struct word {
    const char *text; /* not terminated */
    int length;
};

/* Takes the next word that is not empty from a list, without the blanks round it. The list may be
 * NULL. Returns false at its end. */
bool next_word(const char **list, char separator, struct word *word_out);

/* Ignores letter case. */
bool word_is(struct word word, const char *text);

bool parse_number(const char *text, uint64_t *number_out);
/* Also as TOML writes them: +1_000, 0x3E8, 0o1750 and 0b1111101000. */
bool parse_setting_number(const char *text, uint64_t *number_out);
bool parse_boolean(const char *text, bool *value_out);

/* Through kvf_setting(). One that is unset or empty leaves the value alone. */
kvf_status env_number(const char *name, uint64_t highest, uint64_t *value);
kvf_status env_number_between(const char *name, uint64_t lowest, uint64_t highest, uint64_t *value);
kvf_status env_boolean(const char *name, bool *value);

/* For the files that we create: KVFERRY_FILE_MODE, else their owner's alone. */
kvf_status env_file_mode(mode_t *mode_out);

#endif
