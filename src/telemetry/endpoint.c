#include "telemetry/endpoint.h"

#include "base/error.h"
#include "sys/clock.h"
#include "sys/fork.h"
#include "sys/identity.h"
#include "sys/listener.h"
#include "sys/poller.h"
#include "sys/thread.h"
#include "telemetry/files.h"

#include <fcntl.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define RETRY_MS 500

void endpoint_init(struct endpoint *endpoint)
{
    endpoint->directory = endpoint->lock_file = endpoint->listener = endpoint->stop_event = -1;
    for (size_t i = 0; i < MOST_SCRAPES; i++)
        endpoint->scrapes[i].fd = -1;
}

/* Everyone can write where it lies, so it must be our own. */
static kvf_status open_default_directory(struct endpoint *endpoint, struct telemetry_config *config,
                                         uint64_t network)
{
    snprintf(config->directory, sizeof config->directory, "%s/kvferry-metrics-%u-%" PRIx64 "-%u",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp", geteuid(), network, config->port);
    kvf_status status = directory_open(config->directory, 0700, &endpoint->directory);
    struct stat found;
    if (!status && (lstat(config->directory, &found) || !S_ISDIR(found.st_mode) ||
                    found.st_uid != geteuid() || (found.st_mode & 077)))
        status = KVF_FAIL(KVF_ERR_BACKEND, "cannot use %s for telemetry: it is not ours alone",
                          config->directory);
    return status;
}

kvf_status endpoint_open_directory(struct endpoint *endpoint, struct telemetry_config *config)
{
    endpoint->config = config;
    uint64_t network;
    kvf_status status = network_id(&network);
    if (!status)
        status = *config->directory ? directory_open(config->directory, 0700, &endpoint->directory)
                                    : open_default_directory(endpoint, config, network);
    if (status)
        return status;
    char name[64];
    snprintf(name, sizeof name, "kvferry-port-%" PRIx64 "-%u.lock", network, config->port);
    endpoint->lock_file =
        open_uninherited(endpoint->directory, name, O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
    if (endpoint->lock_file < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot write telemetry in %s", config->directory);
    return KVF_OK;
}

static void try_to_serve(struct endpoint *endpoint)
{
    const struct telemetry_config *config = endpoint->config;
    if (flock(endpoint->lock_file, LOCK_EX | LOCK_NB))
        return;
    struct sockaddr_in6 both = {.sin6_family = AF_INET6, .sin6_port = htons(config->port)};
    struct sockaddr_in v4 = {
        .sin_family = AF_INET,
        .sin_port = htons(config->port),
        .sin_addr = {htonl(config->loopback_only ? INADDR_LOOPBACK : INADDR_ANY)}};
    if (!config->loopback_only)
        endpoint->listener = listening_open((struct sockaddr *)&both, sizeof both,
                                            LISTEN_REUSE_PORT | LISTEN_BOTH_FAMILIES);
    if (endpoint->listener < 0)
        endpoint->listener = listening_open((struct sockaddr *)&v4, sizeof v4, LISTEN_REUSE_PORT);
    if (endpoint->listener >= 0 || endpoint->warned)
        return;
    endpoint->warned = true;
    kvf_log(KVF_LOG_WARN,
            "cannot serve metrics on port %u, and will keep trying: %s. "
            "NIXL_TELEMETRY_PROMETHEUS_PORT chooses another",
            config->port, errno_text(errno));
}

/* The oldest makes way, so that silent clients cannot keep a scraper out. */
static bool accept_scrape(struct endpoint *endpoint)
{
    int fd = kvf_accept(endpoint->listener, NULL, NULL, SOCK_NONBLOCK);
    if (fd < 0)
        return errno == EAGAIN || errno == ECONNABORTED;
    struct scrape *slot = endpoint->scrapes;
    for (struct scrape *other = slot; slot->fd >= 0 && other < endpoint->scrapes + MOST_SCRAPES;
         other++) {
        if (other->fd < 0 || other->deadline_ns < slot->deadline_ns)
            slot = other;
    }
    scrape_end(slot);
    scrape_begin(slot, fd);
    return true;
}

static void *run(void *argument)
{
    struct endpoint *endpoint = argument;
    for (bool accepting = true;;) {
        struct pollfd fds[2 + MOST_SCRAPES] = {
            {.fd = endpoint->stop_event, .events = POLLIN},
            {.fd = accepting ? endpoint->listener : -1, .events = POLLIN}};
        bool timed = fds[1].fd < 0;
        for (size_t i = 0; i < MOST_SCRAPES; i++) {
            const struct scrape *scrape = &endpoint->scrapes[i];
            fds[2 + i] = (struct pollfd){scrape->fd, scrape->response ? POLLOUT : POLLIN, 0};
            timed |= scrape->fd >= 0;
        }
        poll(fds, 2 + MOST_SCRAPES, timed ? RETRY_MS : -1);
        if (fds[0].revents)
            return NULL;

        for (size_t i = 0; i < MOST_SCRAPES; i++) {
            struct scrape *scrape = &endpoint->scrapes[i];
            if (clock_ns() >= scrape->deadline_ns ||
                (fds[2 + i].revents && !scrape_advance(scrape, endpoint->config)))
                scrape_end(scrape);
        }
        accepting = !fds[1].revents || accept_scrape(endpoint);
        if (endpoint->listener < 0)
            try_to_serve(endpoint);
    }
}

kvf_status endpoint_start(struct endpoint *endpoint)
{
    kvf_status status = event_open(&endpoint->stop_event);
    if (status)
        return status;
    try_to_serve(endpoint);
    status = thread_start("kvferry-metrics", run, endpoint, &endpoint->thread);
    endpoint->has_thread = !status;
    return status;
}

void endpoint_close(struct endpoint *endpoint)
{
    if (endpoint->has_thread) {
        event_raise(endpoint->stop_event);
        pthread_join(endpoint->thread, NULL);
        endpoint->has_thread = false;
    }
    for (size_t i = 0; i < MOST_SCRAPES; i++)
        scrape_end(&endpoint->scrapes[i]);
    listening_close(&endpoint->listener); /* before the lock, so that our successor can bind */
    close_fd(&endpoint->lock_file);
    close_fd(&endpoint->stop_event);
    close_fd(&endpoint->directory);
}
