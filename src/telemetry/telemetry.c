#include "telemetry/telemetry.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/clock.h"
#include "sys/fork.h"
#include "telemetry/counters.h"
#include "telemetry/prometheus.h"
#include "telemetry/ring_file.h"

#include <stdlib.h>

struct telemetry {
    unsigned forks;       /* process_forks when it was made */
    pthread_mutex_t lock; /* for the ring and the counters */
    struct telemetry_config config;
    struct ring_file ring;
    struct counters counters;
    struct prometheus server;
    struct traffic_sink sink;
};

static kvf_status start_exporter(struct telemetry *telemetry, const char *agent_name)
{
    struct telemetry_config *config = &telemetry->config;
    if (config->exporter == EXPORTER_RING_FILE)
        return ring_file_open(&telemetry->ring, config, agent_name);
    kvf_status status = prometheus_open(&telemetry->server, config);
    if (!status)
        status =
            counters_open(&telemetry->counters, telemetry->server.directory, config, agent_name);
    return status ? status : prometheus_start(&telemetry->server);
}

kvf_status telemetry_open(const char *agent_name, struct telemetry **telemetry_out)
{
    struct telemetry_config config;
    kvf_status status = telemetry_config_read(&config);
    if (status || config.exporter == EXPORTER_NONE)
        return status;

    struct telemetry *telemetry = calloc(1, sizeof *telemetry);
    if (!telemetry)
        return FAIL_NO_MEMORY("telemetry");
    pthread_mutex_init(&telemetry->lock, NULL);
    telemetry->forks = process_forks;
    telemetry->config = config;
    telemetry->counters.fd = -1;

    status = start_exporter(telemetry, agent_name);
    if (status) {
        telemetry_close(telemetry);
        telemetry_free(telemetry);
        return status;
    }
    *telemetry_out = telemetry;
    return KVF_OK;
}

void telemetry_confine(struct telemetry *telemetry, const struct interfaces *allowed)
{
    if (telemetry)
        prometheus_confine(&telemetry->server, allowed);
}

void telemetry_close(struct telemetry *telemetry)
{
    if (!telemetry)
        return;
    /* The default directory is in memory, which the files of many short-lived agents would fill. */
    if (telemetry->config.exporter == EXPORTER_PROMETHEUS)
        counters_remove(&telemetry->counters, telemetry->server.directory);
    prometheus_close(&telemetry->server);
    pthread_mutex_lock(&telemetry->lock);
    ring_file_close(&telemetry->ring);
    counters_close(&telemetry->counters);
    pthread_mutex_unlock(&telemetry->lock);
}

void telemetry_free(struct telemetry *telemetry)
{
    if (telemetry)
        pthread_mutex_destroy(&telemetry->lock);
    free(telemetry);
}

static void add(struct telemetry *telemetry, enum event event, uint64_t value)
{
    if (!(telemetry->config.enabled & 1U << event))
        return;
    if (telemetry->ring.memory)
        ring_file_add(&telemetry->ring, event, value);
    if (telemetry->counters.page)
        counters_add(&telemetry->counters, event, value);
}

void telemetry_count(struct telemetry *telemetry, enum event event, uint64_t value)
{
    /* A forked child's refused calls come here, and it has none of the files. */
    if (!telemetry || telemetry->forks != process_forks)
        return;
    pthread_mutex_lock(&telemetry->lock);
    add(telemetry, event, value);
    pthread_mutex_unlock(&telemetry->lock);
}

/* Never zero, because dashboards divide by it. */
static uint64_t to_microseconds(uint64_t ns)
{
    return max_u64((ns + MICROSECOND / 2) / MICROSECOND, 1);
}

/* Returns NULL, and has not locked, unless there is a table of peers. */
static struct peers *lock_peers(struct telemetry *telemetry)
{
    if (!telemetry || telemetry->config.exporter == EXPORTER_RING_FILE)
        return NULL;
    pthread_mutex_lock(&telemetry->lock);
    if (telemetry->counters.page)
        return &telemetry->counters.peers;
    pthread_mutex_unlock(&telemetry->lock);
    return NULL;
}

unsigned telemetry_count_post(struct telemetry *telemetry, const char *peer, unsigned *likely_row)
{
    struct peers *peers = lock_peers(telemetry);
    if (!peers)
        return OTHERS_ROW;
    unsigned row = *likely_row = peers_find(peers, peer, *likely_row);
    peers_add(peers, row, PEER_IN_FLIGHT, 1);
    pthread_mutex_unlock(&telemetry->lock);
    return row;
}

static void count_for_peer(struct counters *counters, const struct finished_request *request)
{
    struct peers *peers = &counters->peers;
    unsigned row = request->row;
    peers_add(peers, row, PEER_IN_FLIGHT, -1);
    if (request->status) {
        peers_add(peers, row, PEER_ERRORS + event_for_error(request->status) - FIRST_ERROR_EVENT,
                  1);
        return;
    }
    uint64_t microseconds = to_microseconds(request->transfer_ns);
    peers_add(peers, row, PEER_TIME_SUM, (int64_t)microseconds);
    peers_add(peers, row, PEER_TIME_BUCKETS + counters_bucket_of(counters, microseconds), 1);
    size_t bytes = PEER_BYTES + (request->op == KVF_WRITE ? DIRECTION_TX : DIRECTION_RX);
    uint64_t direct_bytes = min_u64(request->direct_bytes, request->bytes);
    peers_add(peers, row, bytes + DIRECTIONS * (size_t)request->route, (int64_t)direct_bytes);
    peers_add(peers, row, bytes + DIRECTIONS * (size_t)framed_route(request->route),
              (int64_t)(request->bytes - direct_bytes));
}

void telemetry_count_request(struct telemetry *telemetry, const struct finished_request *request)
{
    if (!telemetry)
        return;
    bool sent = request->op == KVF_WRITE;
    pthread_mutex_lock(&telemetry->lock);
    if (request->status) {
        add(telemetry, event_for_error(request->status), 1);
    } else {
        add(telemetry, EVENT_POST_TIME, to_microseconds(request->post_ns));
        add(telemetry, EVENT_XFER_TIME, to_microseconds(request->transfer_ns));
        add(telemetry, sent ? EVENT_TX_BYTES : EVENT_RX_BYTES, request->bytes);
        add(telemetry, sent ? EVENT_TX_REQUESTS : EVENT_RX_REQUESTS, 1);
    }
    if (telemetry->counters.page)
        count_for_peer(&telemetry->counters, request);
    pthread_mutex_unlock(&telemetry->lock);
}

static void count_path(struct traffic_sink *sink, const char *peer, unsigned path,
                       const struct path_traffic *traffic)
{
    struct telemetry *telemetry = CONTAINER_OF(sink, struct telemetry, sink);
    struct peers *peers = lock_peers(telemetry);
    if (!peers)
        return;
    peers_add_path(peers, peer, path, traffic);
    pthread_mutex_unlock(&telemetry->lock);
}

static void count_drops(struct traffic_sink *sink, const uint64_t drops[KVF_DROP_REASONS])
{
    struct telemetry *telemetry = CONTAINER_OF(sink, struct telemetry, sink);
    pthread_mutex_lock(&telemetry->lock);
    if (telemetry->counters.page)
        counters_add_drops(&telemetry->counters, drops);
    pthread_mutex_unlock(&telemetry->lock);
}

static unsigned add_connection(struct traffic_sink *sink, const char *peer, bool inbound)
{
    struct telemetry *telemetry = CONTAINER_OF(sink, struct telemetry, sink);
    struct peers *peers = lock_peers(telemetry);
    if (!peers)
        return OTHERS_ROW;
    unsigned row = peers_find(peers, peer, OTHERS_ROW);
    peers_add(peers, row, PEER_CONNECTIONS + inbound, 1);
    pthread_mutex_unlock(&telemetry->lock);
    return row;
}

static void remove_connection(struct traffic_sink *sink, unsigned row, bool inbound)
{
    struct telemetry *telemetry = CONTAINER_OF(sink, struct telemetry, sink);
    struct peers *peers = lock_peers(telemetry);
    if (!peers)
        return;
    peers_add(peers, row, PEER_CONNECTIONS + inbound, -1);
    pthread_mutex_unlock(&telemetry->lock);
}

static void count_served(struct traffic_sink *sink, unsigned row, kvf_route route, kvf_op op,
                         struct request_totals totals)
{
    struct telemetry *telemetry = CONTAINER_OF(sink, struct telemetry, sink);
    struct peers *peers = lock_peers(telemetry);
    if (!peers)
        return;
    enum direction direction = op == KVF_READ ? DIRECTION_TX : DIRECTION_RX;
    peers_add(peers, row, PEER_SERVED_BYTES + DIRECTIONS * (size_t)route + direction,
              (int64_t)totals.bytes);
    counters_add_served(&telemetry->counters, direction, totals);
    pthread_mutex_unlock(&telemetry->lock);
}

struct traffic_sink *telemetry_traffic_sink(struct telemetry *telemetry)
{
    if (!telemetry || !telemetry->counters.page)
        return NULL;
    uint32_t served =
        1U << EVENT_SERVED_BYTES | 1U << EVENT_SERVED_REQUESTS | 1U << EVENT_PEER_SERVED_BYTES;
    telemetry->sink =
        (struct traffic_sink){count_path, count_drops, add_connection, remove_connection,
                              telemetry->config.enabled & served ? count_served : NULL};
    return &telemetry->sink;
}
