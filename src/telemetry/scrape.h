/* One HTTP request for the metrics, on a non-blocking socket. */
#ifndef KVF_TELEMETRY_SCRAPE_H
#define KVF_TELEMETRY_SCRAPE_H

#include "telemetry/config.h"

struct scrape {
    int fd; /* -1 when unused */
    uint64_t deadline_ns;
    char *response; /* NULL until the request is whole */
    size_t received, sent, response_length;
    char request[1024]; /* its beginning, which is all that matters */
    bool at_line_start;
};

void scrape_begin(struct scrape *scrape, int fd);

/* Reads or writes what it can. Returns false once there is no more to do. */
bool scrape_advance(struct scrape *scrape, const struct telemetry_config *config);

void scrape_end(struct scrape *scrape);

#endif
