#include "telemetry/scrape.h"

#include "base/error.h"

#include "telemetry/exposition.h"

#include <stdlib.h>

#define MAX_REQUEST_BYTES 65536

static bool asks_for_metrics(const char *request)
{
    const char *path = request + strcspn(request, " ");
    size_t length = strlen(" /metrics");
    if (strncmp(path, " /metrics", length) != 0)
        return false;
    length += path[length] == '/';
    return path[length] == ' ' || path[length] == '?';
}

/* Returns the HTTP status. */
static const char *write_body(FILE *out, const char *request, const struct telemetry_config *config)
{
    if (strncmp(request, "GET ", 4) != 0 && strncmp(request, "HEAD ", 5) != 0)
        return "501 Not Implemented";
    if (!asks_for_metrics(request)) {
        fputs("The metrics are at /metrics\n", out);
        return "404 Not Found";
    }
    struct counter_views views;
    if (counter_views_read(config, &views) != KVF_OK) {
        fprintf(out, "%s\n", kvf_last_error());
        return "500 Internal Server Error";
    }
    exposition_write(out, &views);
    counter_views_release(&views);
    return "200 OK";
}

static bool respond(struct scrape *scrape, const struct telemetry_config *config)
{
    char *body = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&body, &length);
    if (!out)
        return false;
    const char *status = write_body(out, scrape->request, config);
    bool is_whole = !ferror(out);
    is_whole &= fclose(out) == 0 && body;
    char head[256];
    snprintf(head, sizeof head,
             "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
             "Content-Length: %zu\r\nConnection: close\r\n\r\n",
             status, length);
    write_raw(&scrape->io.buffer, head, strlen(head));
    if (is_whole && *scrape->request != 'H')
        write_raw(&scrape->io.buffer, body, length);
    free(body);
    scrape->io.is_responding = true;
    return is_whole && !scrape->io.buffer.failed;
}

/* Returns whether the empty line that ends a request has come. */
static bool take_bytes(struct scrape *scrape, const char *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++, scrape->received++) {
        if (scrape->received < sizeof scrape->request - 1)
            scrape->request[scrape->received] = bytes[i];
        if (bytes[i] == '\n' && scrape->at_line_start)
            return true;
        if (bytes[i] != '\r')
            scrape->at_line_start = bytes[i] == '\n';
    }
    return false;
}

bool scrape_advance(struct scrape *scrape, const struct telemetry_config *config)
{
    if (!scrape->io.is_responding) {
        char bytes[4096];
        ssize_t received = recv(scrape->io.watch.fd, bytes, sizeof bytes, 0);
        if (received <= 0)
            return received < 0 && errno == EAGAIN;
        if (!take_bytes(scrape, bytes, (size_t)received))
            return scrape->received < MAX_REQUEST_BYTES;
        if (!respond(scrape, config))
            return false;
    }
    return service_send(&scrape->io) < 0 ? errno == EAGAIN : scrape->io.is_responding;
}
