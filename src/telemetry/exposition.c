#include "telemetry/exposition.h"

#include "base/util.h"

#include <inttypes.h>
#include <string.h>

struct series {
    FILE *out;
    const struct counters_page *page;
    bool labels_process;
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

static void write_counter(const struct series *series)
{
    begin_sample(series, "");
    if (series->event >= FIRST_ERROR_EVENT && series->event <= LAST_ERROR_EVENT)
        fprintf(series->out, ",status=\"%s\"",
                event_infos[series->event].name + strlen(ERROR_EVENT_PREFIX));
    end_sample(series, series->page->totals[series->event]);
}

static void write_histogram(const struct series *series)
{
    const struct counters_header *head = &series->page->head;
    size_t bounds = min_u64(head->bound_count, MAX_BOUNDS);
    uint64_t count = 0;
    for (size_t i = 0; i <= bounds; i++) {
        count += series->page->buckets[series->event - EVENT_XFER_TIME][i];
        begin_sample(series, "_bucket");
        write_label(series->out, ",le", i < bounds ? head->bounds[i].text : "+Inf",
                    i < bounds ? sizeof head->bounds->text : sizeof "+Inf");
        end_sample(series, count);
    }
    begin_sample(series, "_sum");
    end_sample(series, series->page->totals[series->event]);
    begin_sample(series, "_count");
    end_sample(series, count);
}

static void write_peers(const struct series *series)
{
    size_t count = min_u64(series->page->peer_count, MAX_COUNTED_PEERS);
    for (const struct counters_peer *peer = series->page->peers; count--; peer++) {
        for (unsigned way = 0; way < 2 * MAX_COUNTED_ROUTES; way++) {
            uint64_t bytes = peer->bytes[way / 2][way % 2];
            if (!bytes)
                continue;
            begin_sample(series, "");
            write_label(series->out, ",peer", peer->name, sizeof peer->name);
            fprintf(series->out, ",route=\"%s\",direction=\"%s\"",
                    kvf_route_name((kvf_route)(way / 2)), way % 2 == KVF_WRITE ? "tx" : "rx");
            end_sample(series, bytes);
        }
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

static void write_path_block(const struct series *series, const char *peer, size_t block,
                             size_t first_path)
{
    for (size_t i = 0; i < PATHS_PER_BLOCK; i++) {
        const atomic_counter *figures = series->page->paths[block][i];
        if (!figures[KVF_PATH_SENT_BYTES] && !figures[KVF_PATH_RTT_NS])
            continue;
        begin_sample(series, "");
        write_label(series->out, ",peer", peer, NAME_BYTES);
        fprintf(series->out, ",path=\"%zu\"", first_path + i);
        end_sample(series, figures[series->metric]);
    }
}

static void write_paths(const struct series *series)
{
    static const char others[NAME_BYTES] = OTHER_PEERS;
    size_t count = min_u64(series->page->peer_count, MAX_COUNTED_PEERS);
    for (size_t part = 0; part < BLOCKS_PER_PEER; part++) {
        write_path_block(series, others, part, part * PATHS_PER_BLOCK);
        for (const struct counters_peer *peer = series->page->peers;
             peer < series->page->peers + count; peer++) {
            size_t block = peer->path_blocks[part];
            if (block && block < PATH_BLOCKS)
                write_path_block(series, peer->name, block, part * PATHS_PER_BLOCK);
        }
    }
}

static void write_drops(const struct series *series)
{
    static const char *const reasons[KVF_DROP_REASONS] = {NULL,    "stray",     "damaged",
                                                          "stale", "duplicate", "no_memory"};
    for (size_t i = KVF_DROP_NONE + 1; i < KVF_DROP_REASONS; i++) {
        if (!series->page->drops[i])
            continue;
        begin_sample(series, "");
        fprintf(series->out, ",reason=\"%s\"", reasons[i]);
        end_sample(series, series->page->drops[i]);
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
            if (series.page->head.enabled & 1U << series.event)
                family.write(&series);
        }
    }
}

void exposition_write(FILE *out, const struct counter_views *views)
{
    for (enum event event = EVENT_TX_BYTES; event < EVENTS; event++) {
        const struct event_info *info = &event_infos[event];
        if (info->help)
            write_family(out, views,
                         (struct family){info->name, "_total", "counter", info->help, event, event,
                                         event == EVENT_PEER_BYTES ? write_peers : write_counter,
                                         0});
        if (info->gauge)
            write_family(out, views,
                         (struct family){info->gauge, "", "gauge", "The latest value", event, event,
                                         write_gauge, 0});
        if (event == EVENT_XFER_TIME || event == EVENT_POST_TIME)
            write_family(out, views,
                         (struct family){info->name, "_us", "histogram", info->help, event, event,
                                         write_histogram, 0});
    }
    write_family(out, views,
                 (struct family){"agent_errors", "_total", "counter", "Failed calls and requests",
                                 FIRST_ERROR_EVENT, LAST_ERROR_EVENT, write_counter, 0});
    for (enum kvf_path_metric metric = 0; metric < KVF_PATH_METRICS; metric++) {
        bool counts = metric < KVF_PATH_RTT_NS;
        write_family(out, views,
                     (struct family){path_metrics[metric].name, counts ? "_total" : "",
                                     counts ? "counter" : "gauge", path_metrics[metric].help,
                                     EVENT_SPRAY, EVENT_SPRAY, write_paths, metric});
    }
    write_family(out, views,
                 (struct family){"kvferry_spray_dropped_packets", "_total", "counter",
                                 "Packets that arrived and were not used", EVENT_SPRAY, EVENT_SPRAY,
                                 write_drops, 0});
}
