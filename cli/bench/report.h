/* The table: nixlbench's columns in its widths, and then the route. */
#ifndef CLI_BENCH_REPORT_H
#define CLI_BENCH_REPORT_H

#include "bench/measure.h"

void report_heading(const struct flags *flags);
void report_row(const struct flags *flags, const struct row *row,
                const struct measurement *measurement);

#endif
