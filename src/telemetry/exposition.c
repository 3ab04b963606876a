#include "telemetry/exposition.h"

#include "base/util.h"

#include <inttypes.h>
#include <string.h>

struct series {
    FILE *out;
    const struct counters_page *page;
    bool labels_process;
    const struct peer_row *peer; /* NULL, or a copy */
    char name[80];
    enum event event;
    enum kvf_path_metric metric;
};

/* Zero where the bytes are no UTF-8. */
static size_t character_bytes(const unsigned char *text, size_t left)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    size_t length = 1 + (*text >= 0xC0) + (*text >= 0xE0) + (*text >= 0xF0);
    if (length == 1 || length > left || *text >= 0xF8)
        return *text < 0x80;
    uint32_t code = *text & 0x7FU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3F);
    }
    return code >= least[length] && code <= 0x10FFFF && code >> 11 != 0xD800 >> 11 ? length : 0;
}

/* Names are any bytes, and one bad label would fail the whole scrape. */
static void write_label(FILE *out, const char *opening, const char *value, size_t capacity)
{
    fprintf(out, "%s=\"", opening);
    const unsigned char *at = (const unsigned char *)value;
    for (size_t left = strnlen(value, capacity), length; left; at += length, left -= length) {
        length = character_bytes(at, left);
        if (*at == '"' || *at == '\\' || *at == '\n')
            fprintf(out, "\\%c", *at == '\n' ? 'n' : *at);
        else if (!length || *at < ' ')
            fprintf(out, "\\\\x%02x", *at);
        else
            fwrite(at, 1, length, out);
        length += !length;
    }
    fputc('"', out);
}

static void begin_sample(const struct series *series, const char *suffix)
{
    const struct counters_header *head = &series->page->head;
    fprintf(series->out, "%s%s", series->name, suffix);
    write_label(series->out, "{agent_name", head->agent, sizeof head->agent);
    write_label(series->out, ",hostname", head->host, sizeof head->host);
    if (series->labels_process)
        fprintf(series->out, ",pid=\"%" PRIu64 "\",agent_instance=\"%" PRIu64 "\"", head->pid,
                head->instance);
    if (head->rank[0])
        write_label(series->out, ",local_rank", head->rank, sizeof head->rank);
    if (series->peer)
        write_label(series->out, ",peer", series->peer->name.text, NAME_BYTES);
}

static void end_sample(const struct series *series, uint64_t value)
{
    fprintf(series->out, "} %" PRIu64 "\n", value);
}

static void write_gauge(const struct series *series)
{
    begin_sample(series, "");
    end_sample(series, series->page->latest[series->event]);
}

static void write_labelled(const struct series *series, const char *label, const char *text,
                           uint64_t value)
{
    begin_sample(series, "");
    fprintf(series->out, ",%s=\"%s\"", label, text);
    end_sample(series, value);
}

static void write_counter(const struct series *series)
{
    begin_sample(series, "");
    end_sample(series, series->page->totals[series->event]);
}

static void write_error(const struct series *series, enum event event, uint64_t count)
{
    write_labelled(series, "status", event_infos[event].name + strlen(ERROR_EVENT_PREFIX), count);
}

static void write_errors(const struct series *series)
{
    write_error(series, series->event, series->page->totals[series->event]);
}

static void write_buckets(const struct series *series, const atomic_counter *buckets, uint64_t sum)
{
    const struct counters_header *head = &series->page->head;
    size_t bounds = min_u64(head->bound_count, MAX_BOUNDS);
    uint64_t count = 0;
    for (size_t i = 0; i <= bounds; i++) {
        count += buckets[i];
        begin_sample(series, "_bucket");
        write_label(series->out, ",le", i < bounds ? head->bounds[i].text : "+Inf",
                    i < bounds ? sizeof head->bounds->text : sizeof "+Inf");
        end_sample(series, count);
    }
    begin_sample(series, "_sum");
    end_sample(series, sum);
    begin_sample(series, "_count");
    end_sample(series, count);
}

static void write_histogram(const struct series *series)
{
    write_buckets(series, series->page->buckets[series->event - EVENT_XFER_TIME],
                  series->page->totals[series->event]);
}

static const char *const directions[DIRECTIONS] = {[DIRECTION_RX] = "rx", [DIRECTION_TX] = "tx"};

static void write_served(const struct series *series)
{
    const atomic_counter *totals = series->event == EVENT_SERVED_BYTES
                                       ? series->page->served_bytes
                                       : series->page->served_requests;
    for (size_t i = 0; i < DIRECTIONS; i++)
        write_labelled(series, "direction", directions[i], totals[i]);
}

static void write_peer_bytes(const struct series *series)
{
    const atomic_counter *bytes =
        &series->peer->figures[series->event == EVENT_PEER_BYTES ? PEER_BYTES : PEER_SERVED_BYTES];
    for (size_t i = 0; i < DIRECTIONS * ROUTE_COUNT; i++) {
        if (!bytes[i])
            continue;
        begin_sample(series, "");
        fprintf(series->out, ",route=\"%s\",direction=\"%s\"",
                kvf_route_name((kvf_route)(i / DIRECTIONS)), directions[i % DIRECTIONS]);
        end_sample(series, bytes[i]);
    }
}

static void write_peer_in_flight(const struct series *series)
{
    begin_sample(series, "");
    end_sample(series, series->peer->figures[PEER_IN_FLIGHT]);
}

static void write_peer_connections(const struct series *series)
{
    write_labelled(series, "direction", "outbound", series->peer->figures[PEER_CONNECTIONS]);
    write_labelled(series, "direction", "inbound", series->peer->figures[PEER_CONNECTIONS + 1]);
}

static void write_peer_histogram(const struct series *series)
{
    const atomic_counter *figures = series->peer->figures;
    if (figures[PEER_TIME_SUM])
        write_buckets(series, &figures[PEER_TIME_BUCKETS], figures[PEER_TIME_SUM]);
}

static void write_peer_errors(const struct series *series)
{
    const atomic_counter *count = &series->peer->figures[PEER_ERRORS];
    for (enum event event = FIRST_ERROR_EVENT; event <= LAST_ERROR_EVENT; event++, count++) {
        if (*count)
            write_error(series, event, *count);
    }
}

/* Calls `write` with each peer in turn. */
static void write_peers(struct series series, void (*write)(const struct series *series))
{
    struct peer_row copy;
    series.peer = &copy;
    for (size_t row = 0; row < PEER_ROWS; row++) {
        if (peer_row_copy(&series.page->peers.rows[row], &copy))
            write(&series);
    }
}

static const struct {
    const char *name, *help;
} path_metrics[KVF_PATH_METRICS] = {
    {"kvferry_spray_sent_bytes", "Payload sent, with retransmissions"},
    {"kvferry_spray_resent_bytes", "Payload retransmitted"},
    {"kvferry_spray_placed_bytes", "Payload sent by RDMA write"},
    {"kvferry_spray_lost_packets", "Data packets declared lost"},
    {"kvferry_spray_delay_ns", "The latest RTT"},
    {"kvferry_spray_usable", "Whether the path takes data"},
};

static void write_path_block(const struct series *series, size_t block, size_t part)
{
    for (size_t i = 0; i < PATHS_PER_BLOCK; i++) {
        const atomic_counter *figures = series->page->peers.paths[block][i];
        if (!figures[KVF_PATH_SENT_BYTES] && !figures[KVF_PATH_RTT_NS])
            continue;
        begin_sample(series, "");
        fprintf(series->out, ",path=\"%zu\"", part * PATHS_PER_BLOCK + i);
        end_sample(series, figures[series->metric]);
    }
}

static void write_peer_paths(const struct series *series)
{
    for (size_t part = 0; part < BLOCKS_PER_PEER; part++) {
        size_t block = series->peer->figures[PEER_PATH_BLOCKS + part];
        if (block && block < PATH_BLOCKS)
            write_path_block(series, block, part);
    }
}

static void write_paths(const struct series *series)
{
    struct series others = *series;
    others.peer = &(struct peer_row){.name.text = OTHER_PEERS};
    for (size_t part = 0; part < BLOCKS_PER_PEER; part++)
        write_path_block(&others, part, part);
    write_peers(*series, write_peer_paths);
}

static void write_drops(const struct series *series)
{
    static const char *const reasons[KVF_DROP_REASONS] = {NULL,    "stray",     "damaged",
                                                          "stale", "duplicate", "no_memory"};
    for (size_t i = KVF_DROP_NONE + 1; i < KVF_DROP_REASONS; i++) {
        if (series->page->drops[i])
            write_labelled(series, "reason", reasons[i], series->page->drops[i]);
    }
}

/* Two series must not have the same labels. Of agents that share a name, the oldest live one keeps
 * the plain labels. Returns false for a dead one that has a successor. */
static bool label(const struct counter_views *views, size_t index, struct series *series)
{
    const struct counter_view *view = &views->items[index];
    series->page = view->page;
    series->labels_process = view->page->head.labels_process;
    for (size_t i = 0; !view->page->head.labels_process && i < views->count; i++) {
        const struct counter_view *other = &views->items[i];
        if (i == index || other->page->head.labels_process ||
            strncmp(other->page->head.agent, view->page->head.agent, NAME_BYTES) != 0)
            continue;
        if (!view->alive && (other->alive || i > index))
            return false;
        series->labels_process |= other->alive && i < index;
    }
    return true;
}

struct family {
    const char *name, *suffix, *type, *help;
    enum event first, last;
    void (*write)(const struct series *series);
    enum kvf_path_metric metric;
    bool is_by_peer;
};

static void write_family(FILE *out, const struct counter_views *views, struct family family)
{
    struct series series = {.out = out, .metric = family.metric};
    snprintf(series.name, sizeof series.name, "%s%s", family.name, family.suffix);
    fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", series.name, family.help, series.name,
            family.type);
    for (size_t i = 0; i < views->count; i++) {
        if (!label(views, i, &series))
            continue;
        for (series.event = family.first; series.event <= family.last; series.event++) {
            if (!(series.page->head.enabled & 1U << series.event))
                continue;
            if (family.is_by_peer)
                write_peers(series, family.write);
            else
                family.write(&series);
        }
    }
}

static const struct {
    enum event event;
    bool is_by_peer;
    const char *suffix, *type, *help;
    void (*write)(const struct series *series);
} own_families[] = {
    {EVENT_SERVED_BYTES, false, "_total", "counter", "Bytes of peers' finished requests",
     write_served},
    {EVENT_SERVED_REQUESTS, false, "_total", "counter", "Peers' finished requests", write_served},
    {EVENT_PEER_SERVED_BYTES, true, "_total", "counter", "Bytes of the peer's finished requests",
     write_peer_bytes},
    {EVENT_PEER_BYTES, true, "_total", "counter", "Bytes of finished requests to the peer",
     write_peer_bytes},
    {EVENT_PEER_IN_FLIGHT, true, "", "gauge", "Requests that were posted and have not ended",
     write_peer_in_flight},
    {EVENT_PEER_CONNECTIONS, true, "", "gauge", "Established connections", write_peer_connections},
    {EVENT_PEER_XFER_TIME, true, "_us", "histogram",
     "Microseconds from a post to the request's end", write_peer_histogram},
    {EVENT_PEER_ERRORS, true, "_total", "counter", "Failed and cancelled requests",
     write_peer_errors},
};

void exposition_write(FILE *out, const struct counter_views *views)
{
    for (enum event event = EVENT_TX_BYTES; event < EVENTS; event++) {
        const struct event_info *info = &event_infos[event];
        if (info->help)
            write_family(out, views,
                         (struct family){info->name, "_total", "counter", info->help, event, event,
                                         write_counter, 0, false});
        if (info->gauge)
            write_family(out, views,
                         (struct family){info->gauge, "", "gauge", "The latest value", event, event,
                                         write_gauge, 0, false});
        if (event == EVENT_XFER_TIME || event == EVENT_POST_TIME)
            write_family(out, views,
                         (struct family){info->name, "_us", "histogram", info->help, event, event,
                                         write_histogram, 0, false});
    }
    write_family(out, views,
                 (struct family){"agent_errors", "_total", "counter", "Failed calls and requests",
                                 FIRST_ERROR_EVENT, LAST_ERROR_EVENT, write_errors, 0, false});
    for (size_t i = 0; i < COUNT_OF(own_families); i++) {
        enum event event = own_families[i].event;
        write_family(out, views,
                     (struct family){event_infos[event].name, own_families[i].suffix,
                                     own_families[i].type, own_families[i].help, event, event,
                                     own_families[i].write, 0, own_families[i].is_by_peer});
    }
    for (enum kvf_path_metric metric = 0; metric < KVF_PATH_METRICS; metric++) {
        bool counts = metric < KVF_PATH_RTT_NS;
        write_family(out, views,
                     (struct family){path_metrics[metric].name, counts ? "_total" : "",
                                     counts ? "counter" : "gauge", path_metrics[metric].help,
                                     EVENT_SPRAY, EVENT_SPRAY, write_paths, metric, false});
    }
    write_family(out, views,
                 (struct family){"kvferry_spray_dropped_packets", "_total", "counter",
                                 "Packets that arrived and were not used", EVENT_SPRAY, EVENT_SPRAY,
                                 write_drops, 0, false});
}
