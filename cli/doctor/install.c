/* The parts that this installation lacks. Other sections warn where this host would use one. */
#include "doctor/checks.h"
#include "doctor/findings.h"
#include "parts/parts.h"

static void report_missing_part(const char *part, const char *cure)
{
    report(NOTE, "missing: %s", part);
    advise("%s", cure);
}

void check_install(void)
{
    if (!list_missing_parts(report_missing_part))
        report(FINE, "every part is installed");
}
