/* One row's results, as named fields that every format prints from. */
#ifndef CLI_BENCH_RECORD_H
#define CLI_BENCH_RECORD_H

#include "bench/limit.h"

#define MAX_FIELDS 40

enum field_kind {
    FIELD_TEXT,
    FIELD_COUNT,
    FIELD_REAL,
    FIELD_BOOLEAN,
};

struct field {
    const char *key;
    const char *heading; /* NULL for what the tables leave out */
    int width;
    int decimals;
    enum field_kind kind;
    bool is_blank;
    const char *text;
    uint64_t count; /* also a boolean's value */
    double real;
};

struct record {
    struct field fields[MAX_FIELDS];
    size_t count;
};

/* `all` has a measurement for each rank. */
struct record record_create(const struct flags *flags, const struct row *row,
                            const struct measurement *all, size_t ranks, struct limit limit);

#endif
