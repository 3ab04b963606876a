/* An agent's exporter. Every call is thread-safe, and does nothing on NULL. */
#ifndef KVF_TELEMETRY_TELEMETRY_H
#define KVF_TELEMETRY_TELEMETRY_H

#include "base/traffic.h"
#include "telemetry/events.h"

struct telemetry;

struct finished_request {
    kvf_op op;
    kvf_route route;
    kvf_status status;
    unsigned row;
    uint64_t bytes, direct_bytes;
    uint64_t post_ns, transfer_ns;
};

/* Leaves NULL where the settings name no exporter. */
kvf_status telemetry_open(const char *agent_name, struct telemetry **telemetry_out);

/* Moves the Prometheus port to those interfaces. Not while it closes. */
struct interfaces;
void telemetry_confine(struct telemetry *telemetry, const struct interfaces *allowed);

/* Stops serving, and tells scrapers that the agent has gone. Nothing counts afterwards. */
void telemetry_close(struct telemetry *telemetry);
void telemetry_free(struct telemetry *telemetry);

void telemetry_count(struct telemetry *telemetry, enum event event, uint64_t value);
/* A request is in flight from the first of these to the second, which takes the row that the first
 * returns. `*likely_row` starts as 0, and saves a search for the peer's name. */
unsigned telemetry_count_post(struct telemetry *telemetry, const char *peer, unsigned *likely_row);
void telemetry_count_request(struct telemetry *telemetry, const struct finished_request *request);

/* NULL where the exporter has no use for it. Ask once, before others use the exporter. */
struct traffic_sink *telemetry_traffic_sink(struct telemetry *telemetry);

/* Returns the status, so that it can wrap a call's result. */
static inline kvf_status telemetry_count_error(struct telemetry *telemetry, kvf_status status)
{
    if (telemetry && status < KVF_OK)
        telemetry_count(telemetry, event_for_error(status), 1);
    return status;
}

#endif
