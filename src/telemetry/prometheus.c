#include "telemetry/prometheus.h"

#include "base/error.h"
#include "sys/clock.h"
#include "sys/fork.h"
#include "sys/identity.h"
#include "telemetry/files.h"
#include "telemetry/scrape.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define TAKEOVER_POLL_NS (500 * MILLISECOND)
#define INTERFACES_SETTING "KVFERRY_PROMETHEUS_INTERFACES"

/* Opens the port, if this agent can get the lock file. Returns when to try again, or NEVER. */
static uint64_t try_to_serve(struct prometheus *server)
{
    pthread_mutex_lock(&server->lock);
    if (!server->is_serving && flock(server->lock_file, LOCK_EX | LOCK_NB) == 0) {
        union ip_address loopback = {.v4 = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
        int error = server->config->loopback_only
                        ? service_add(&server->service, loopback)
                        : service_confine(&server->service, &server->allowed);
        if (error && !server->warned)
            kvf_log(KVF_LOG_WARN,
                    "cannot serve metrics on port %u, and will keep trying: %s. "
                    "NIXL_TELEMETRY_PROMETHEUS_PORT chooses another",
                    server->config->port, errno_text(error));
        server->warned |= error != 0;
        server->is_serving = !error;
    }
    uint64_t due_ns = server->is_serving ? NEVER : clock_ns() + TAKEOVER_POLL_NS;
    pthread_mutex_unlock(&server->lock);
    return due_ns;
}

static uint64_t tick(struct service *service)
{
    return try_to_serve(CONTAINER_OF(service, struct prometheus, service));
}

static bool serve_scrape(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct scrape *scrape = CONTAINER_OF(watch, struct scrape, io.watch);
    struct prometheus *server = CONTAINER_OF(scrape->io.service, struct prometheus, service);
    return service_continue(&scrape->io, scrape_advance(scrape, server->config));
}

static const struct service_ops ops = {
    .thread_name = "kvferry-metrics",
    .client_bytes = sizeof(struct scrape),
    .max_clients = 16,
    .timeout_ns = 10 * SECOND,
    .serve = serve_scrape,
    .tick = tick,
};

/* Anyone can write in the default directory's parent, so check that the directory is ours. */
static kvf_status open_default_directory(struct prometheus *server, struct telemetry_config *config,
                                         uint64_t network)
{
    snprintf(config->directory, sizeof config->directory, "%s/kvferry-metrics-%u-%" PRIx64 "-%u",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp", geteuid(), network, config->port);
    kvf_status status = directory_open(config->directory, 0700, &server->directory);
    struct stat found;
    if (!status && (lstat(config->directory, &found) || !S_ISDIR(found.st_mode) ||
                    found.st_uid != geteuid() || (found.st_mode & 077)))
        status = KVF_FAIL(KVF_ERR_BACKEND, "cannot use %s for telemetry: it is not ours alone",
                          config->directory);
    return status;
}

kvf_status prometheus_open(struct prometheus *server, struct telemetry_config *config)
{
    *server = (struct prometheus){.config = config, .directory = -1, .lock_file = -1};
    pthread_mutex_init(&server->lock, NULL);
    uint64_t network;
    kvf_status status = service_init(&server->service, &ops, config->port);
    if (!status)
        status = network_id(&network);
    if (!status)
        status = *config->directory ? directory_open(config->directory, 0700, &server->directory)
                                    : open_default_directory(server, config, network);
    if (status)
        return status;
    char name[64];
    snprintf(name, sizeof name, "kvferry-port-%" PRIx64 "-%u.lock", network, config->port);
    server->lock_file =
        open_uninherited(server->directory, name, O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
    if (server->lock_file < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot write telemetry in %s", config->directory);
    const struct interface_filter own = {INTERFACES_SETTING, getenv(INTERFACES_SETTING),
                                         FILTER_OPTION};
    return config->loopback_only ? KVF_OK
                                 : interfaces_for_service("prometheus", &own, &server->allowed);
}

kvf_status prometheus_start(struct prometheus *server)
{
    try_to_serve(server);
    return service_start(&server->service);
}

void prometheus_confine(struct prometheus *server, const struct interfaces *allowed)
{
    if (!server->config || server->config->loopback_only)
        return;
    pthread_mutex_lock(&server->lock);
    if (!server->allowed.is_own_choice) {
        server->allowed = *allowed;
        server->allowed.is_own_choice = server->is_serving = false;
    }
    pthread_mutex_unlock(&server->lock);
    if (try_to_serve(server) != NEVER)
        event_raise(server->service.wake_fd);
}

void prometheus_close(struct prometheus *server)
{
    if (!server->config)
        return;
    service_destroy(&server->service); /* before the lock file, so that our successor can bind */
    pthread_mutex_destroy(&server->lock);
    close_fd(&server->lock_file);
    close_fd(&server->directory);
    server->config = NULL;
}
