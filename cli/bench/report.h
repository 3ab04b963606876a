/* Prints the results as a table, as CSV or as JSON. */
#ifndef CLI_BENCH_REPORT_H
#define CLI_BENCH_REPORT_H

#include "bench/record.h"

struct report {
    const struct flags *flags;
    struct record *records; /* JSON waits for the end, so that a failure leaves no half of it */
    size_t count;
};

void report_begin(struct report *report);
void report_row(struct report *report, const struct row *row, const struct measurement *all,
                size_t ranks, struct limit limit);
void report_end(struct report *report);

#endif
