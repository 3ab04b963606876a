/* Appends an agent's requests to the file that KVFERRY_TRACE_FILE names, for Perfetto. */
#ifndef KVF_TELEMETRY_TIMELINE_H
#define KVF_TELEMETRY_TIMELINE_H

#include "telemetry/report.h"

struct timeline;

/* Leaves NULL where the setting is empty. */
kvf_status timeline_open(const char *agent_name, struct timeline **timeline_out);

/* Any thread. It does no I/O, and drops the request if the file has fallen too far behind. */
void timeline_add(struct timeline *timeline, const char *peer, const struct report *report);

/* These two ignore NULL. Closing waits a bounded time for the file, and later requests are lost. */
void timeline_close(struct timeline *timeline);
void timeline_free(struct timeline *timeline);

#endif
