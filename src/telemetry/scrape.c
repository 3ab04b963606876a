#include "telemetry/scrape.h"

#include "base/error.h"
#include "sys/clock.h"
#include "sys/poller.h"
#include "telemetry/exposition.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define PATIENCE_NS (10 * SECOND)
#define LONGEST_REQUEST 65536

void scrape_begin(struct scrape *scrape, int fd)
{
    *scrape = (struct scrape){.fd = fd, .deadline_ns = clock_ns() + PATIENCE_NS};
}

void scrape_end(struct scrape *scrape)
{
    close_fd(&scrape->fd);
    free(scrape->response);
    scrape->response = NULL;
}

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
    struct ledger_views views;
    if (ledgers_read(config, &views) != KVF_OK) {
        fprintf(out, "%s\n", kvf_last_error());
        return "500 Internal Server Error";
    }
    exposition_write(out, &views);
    ledgers_release(&views);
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
    bool whole = !ferror(out);
    int written = -1;
    if (fclose(out) == 0 && whole)
        written =
            asprintf(&scrape->response,
                     "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                     "Content-Length: %zu\r\nConnection: close\r\n\r\n%s",
                     status, length, *scrape->request == 'H' ? "" : body);
    free(body);
    if (written < 0)
        scrape->response = NULL;
    scrape->response_length = (size_t)written;
    return written >= 0;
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
    if (!scrape->response) {
        char bytes[4096];
        ssize_t received = recv(scrape->fd, bytes, sizeof bytes, 0);
        if (received <= 0)
            return received < 0 && errno == EAGAIN;
        if (!take_bytes(scrape, bytes, (size_t)received))
            return scrape->received < LONGEST_REQUEST;
        if (!respond(scrape, config))
            return false;
    }
    ssize_t sent = send(scrape->fd, scrape->response + scrape->sent,
                        scrape->response_length - scrape->sent, MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN;
    scrape->sent += (size_t)sent;
    return scrape->sent < scrape->response_length;
}
