#ifndef CLI_DOCTOR_FLAGS_H
#define CLI_DOCTOR_FLAGS_H

#include "doctor/routes.h"

struct doctor_flags {
    struct plan plan; /* its backends are empty unless the command line names some */
    const char *only; /* NULL, or sections with commas */
    bool strict, help;
};

/* `sections` are the names that --only takes, with commas. Refuses what cannot be honoured. */
struct doctor_flags doctor_flags_parse(int argc, char **argv, const char *sections);

void doctor_flags_print_help(const char *sections);

#endif
