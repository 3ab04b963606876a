/* Writes the counters in Prometheus's text format. */
#ifndef KVF_TELEMETRY_EXPOSITION_H
#define KVF_TELEMETRY_EXPOSITION_H

#include "telemetry/counters.h"

#include <stdio.h>

void exposition_write(FILE *out, const struct counter_views *views);

#endif
