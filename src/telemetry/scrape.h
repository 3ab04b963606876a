/* One HTTP request for the metrics, on a non-blocking socket. */
#ifndef KVF_TELEMETRY_SCRAPE_H
#define KVF_TELEMETRY_SCRAPE_H

#include "sys/service.h"
#include "telemetry/config.h"

struct scrape {
    struct service_client io;
    size_t received;
    char request[1024]; /* only the beginning, which has the method and the path */
    bool at_line_start;
};

/* Reads or writes what the socket allows. Returns false once there is no more to do. */
bool scrape_advance(struct scrape *scrape, const struct telemetry_config *config);

#endif
