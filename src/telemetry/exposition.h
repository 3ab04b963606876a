/* Ledgers in Prometheus's text format. */
#ifndef KVF_TELEMETRY_EXPOSITION_H
#define KVF_TELEMETRY_EXPOSITION_H

#include "telemetry/ledger.h"

#include <stdio.h>

void exposition_write(FILE *out, const struct ledger_views *views);

#endif
