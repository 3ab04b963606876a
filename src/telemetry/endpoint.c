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
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define RETRY_MS 500
#define INTERFACES_SETTING "KVFERRY_PROMETHEUS_INTERFACES"

void endpoint_init(struct endpoint *endpoint)
{
    endpoint->directory = endpoint->lock_file = endpoint->wake_event = -1;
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

static int open_port(struct endpoint *endpoint)
{
    if (!endpoint->config->loopback_only)
        return service_confine(&endpoint->service, &endpoint->allowed);
    union ip_address loopback = {
        .v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    return service_add(&endpoint->service, loopback);
}

/* Under the lock. */
static void try_to_serve(struct endpoint *endpoint)
{
    if (endpoint->is_serving || flock(endpoint->lock_file, LOCK_EX | LOCK_NB))
        return;
    int error = open_port(endpoint);
    endpoint->is_serving = !error;
    if (!error || endpoint->warned)
        return;
    endpoint->warned = true;
    kvf_log(KVF_LOG_WARN,
            "cannot serve metrics on port %u, and will keep trying: %s. "
            "NIXL_TELEMETRY_PROMETHEUS_PORT chooses another",
            endpoint->config->port, errno_text(error));
}

/* The oldest makes way, so that silent clients cannot keep a scraper out. */
static bool accept_scrape(struct endpoint *endpoint)
{
    int fd = service_accept(&endpoint->service);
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
            {.fd = endpoint->wake_event, .events = POLLIN},
            {.fd = accepting ? endpoint->service.fd : -1, .events = POLLIN}};
        pthread_mutex_lock(&endpoint->lock);
        try_to_serve(endpoint);
        bool timed = !accepting || !endpoint->is_serving;
        pthread_mutex_unlock(&endpoint->lock);
        for (size_t i = 0; i < MOST_SCRAPES; i++) {
            const struct scrape *scrape = &endpoint->scrapes[i];
            fds[2 + i] = (struct pollfd){scrape->fd, scrape->response ? POLLOUT : POLLIN, 0};
            timed |= scrape->fd >= 0;
        }
        poll(fds, 2 + MOST_SCRAPES, timed ? RETRY_MS : -1);
        if (fds[0].revents && event_clear(endpoint->wake_event) &&
            atomic_load(&endpoint->must_stop))
            return NULL;

        for (size_t i = 0; i < MOST_SCRAPES; i++) {
            struct scrape *scrape = &endpoint->scrapes[i];
            if (clock_ns() >= scrape->deadline_ns ||
                (fds[2 + i].revents && !scrape_advance(scrape, endpoint->config)))
                scrape_end(scrape);
        }
        accepting = !fds[1].revents || accept_scrape(endpoint);
    }
}

kvf_status endpoint_start(struct endpoint *endpoint)
{
    pthread_mutex_init(&endpoint->lock, NULL);
    endpoint->has_service = true;
    kvf_status status = service_init(&endpoint->service, endpoint->config->port, NULL);
    const struct interface_filter own = {INTERFACES_SETTING, getenv(INTERFACES_SETTING),
                                         FILTER_OPTION};
    if (!status && !endpoint->config->loopback_only)
        status = interfaces_for_service("prometheus", &own, &endpoint->allowed);
    if (!status)
        status = event_open(&endpoint->wake_event);
    if (status)
        return status;
    try_to_serve(endpoint);
    status = thread_start("kvferry-metrics", run, endpoint, &endpoint->thread);
    endpoint->has_thread = !status;
    return status;
}

void endpoint_confine(struct endpoint *endpoint, const struct interfaces *allowed)
{
    if (!endpoint->has_service || endpoint->config->loopback_only)
        return;
    pthread_mutex_lock(&endpoint->lock);
    if (!endpoint->allowed.is_own_choice) {
        endpoint->allowed = *allowed;
        endpoint->allowed.is_own_choice = endpoint->is_serving = false;
        try_to_serve(endpoint);
        if (!endpoint->is_serving)
            event_raise(endpoint->wake_event);
    }
    pthread_mutex_unlock(&endpoint->lock);
}

void endpoint_close(struct endpoint *endpoint)
{
    if (endpoint->has_thread) {
        atomic_store(&endpoint->must_stop, true);
        event_raise(endpoint->wake_event);
        pthread_join(endpoint->thread, NULL);
        endpoint->has_thread = false;
    }
    for (size_t i = 0; i < MOST_SCRAPES; i++)
        scrape_end(&endpoint->scrapes[i]);
    if (endpoint->has_service) {
        service_destroy(&endpoint->service); /* before the lock, so that our successor can bind */
        pthread_mutex_destroy(&endpoint->lock);
        endpoint->has_service = false;
    }
    close_fd(&endpoint->lock_file);
    close_fd(&endpoint->wake_event);
    close_fd(&endpoint->directory);
}
