/* Every flag that `kvferry bench` knows. */
#ifndef CLI_BENCH_FLAG_TABLE_H
#define CLI_BENCH_FLAG_TABLE_H

#include "bench/flags.h"

enum flag_kind {
    TEXT,
    NUMBER,
    SWITCH,
};

enum flag_use {
    LOCAL,   /* sets a field, which may differ between a run's processes */
    SHARED,  /* sets a field, which may not */
    OPTION,  /* sets an option of one backend */
    UNUSED,  /* gets a warning, except at its default */
    REFUSED, /* would change what is measured, so it is accepted only at its default */
};

struct flag {
    const char *name;
    enum flag_use use;
    enum flag_kind kind;
    const char *default_value;
    const char *help; /* or the option's name, or why it is unused or refused */
    size_t offset;    /* in struct flags */
    uint64_t min;
    uint64_t max;
    const char *backend; /* those that it concerns, as choices; NULL for all */
};

/* The last has no name. */
extern const struct flag known_flags[];

/* The value's place among `choices`, which are written as "a, b or c", or -1. */
int choice_place(const char *value, const char *choices,
                 int (*compare)(const char *, const char *, size_t));

void flags_print_help(void);

#endif
