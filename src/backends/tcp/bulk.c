/* Opens a channel's bulk streams once large frames move, over all paths that are as good as the
 * first stream's. */
#include "backends/tcp/tcp.h"

#include "sys/spare_fds.h"

#include <limits.h>
#include <stdatomic.h>

#define REVIEW_NS (20 * MILLISECOND)
#define PATH_BACKOFF_NS (3 * SECOND)
#define MAX_UNSENT_BYTES (512 * KIB)
/* Linux's default limits on socket buffers let a stream keep about 3 MiB in flight. That is a
 * millisecond of what one worker can move. */
#define RTT_PER_STREAM_US 1000
/* One worker cannot fill a NIC this fast, so one on another NUMA node would only slow it. */
#define FAST_MBIT 25000

kvf_status bulk_admit(struct stream *stream)
{
    static atomic_bool warned;
    kvf_status status = spare_fds_take(1, stream->watch.fd);
    stream->is_spare = !status;
    if (status && !atomic_exchange(&warned, true))
        kvf_log(KVF_LOG_WARN, "TCP goes on with fewer streams to some peers: %s", kvf_last_error());
    return status;
}

void bulk_dial_failed(struct tcp_channel *channel, struct path *path)
{
    char text[PAIR_TEXT_BYTES];
    kvf_log(KVF_LOG_DEBUG, "no bulk stream to %s for now: %s", pair_text(&path->pair, text),
            kvf_last_error());
    path->retry_ns = kvf_port_now_ns(channel->port->host) + PATH_BACKOFF_NS;
}

/* The paths of the bulk streams that are open or opening. */
struct usage {
    unsigned count;
    unsigned others; /* streams that are closing, or whose path is slow to answer */
    const struct path *paths[MAX_STREAMS];
};

static struct usage usage_of(const struct tcp_channel *channel, uint64_t now_ns)
{
    struct usage usage = {.others = channel->stream_count - channel->open_count};
    uint64_t patience_ns = REVIEW_NS + 2 * MICROSECOND * channel->rtt_us;
    for (unsigned i = 1; i < channel->open_count; i++)
        usage.paths[usage.count++] = channel->streams[i]->path;
    LIST_FOR_EACH (node, &channel->handshakes) {
        const struct stream *stream = STREAM_OF(node);
        if (stream->role != STREAM_BULK)
            continue;
        if (stream_has_sent_hello(stream) || now_ns < stream->dialed_ns + patience_ns) {
            usage.paths[usage.count++] = stream->path;
        } else {
            stream->path->retry_ns = max_u64(stream->path->retry_ns, now_ns + REVIEW_NS);
            usage.others++;
        }
    }
    return usage;
}

/* The streams on each of its two NICs. */
static unsigned load_of(const struct path *path, const struct usage *usage)
{
    unsigned load = 0;
    for (unsigned i = 0; i < usage->count; i++)
        load += (path->pair.local_nic == usage->paths[i]->pair.local_nic) +
                (path->pair.remote_nic == usage->paths[i]->pair.remote_nic);
    return load;
}

/* The near path with the least load, or NULL. */
static struct path *choose_path(const struct tcp_channel *channel, const struct usage *usage,
                                uint64_t now_ns)
{
    const struct address_pair *first = &channel->streams[0]->path->pair;
    int node = first->speed_mbit >= FAST_MBIT ? current_node() : NO_NODE;
    struct path *best = NULL;
    unsigned lowest = UINT_MAX;
    for (struct path *path = channel->paths; path < channel->paths + channel->path_count; path++) {
        if (pair_compare(&path->pair, first) || path->retry_ns > now_ns ||
            path->pair.remote.any.sa_family != first->remote.any.sa_family)
            continue;
        unsigned cost =
            load_of(path, usage) + (pair_is_distant(&path->pair, node) ? 2 * MAX_STREAMS : 0);
        if (cost < lowest) {
            best = path;
            lowest = cost;
        }
    }
    return best;
}

/* Frames go to the streams in turn, so equal NICs should have equally many. */
static bool has_less_load_than_another(const struct path *path, const struct usage *usage)
{
    for (unsigned i = 0; i < usage->count; i++) {
        if (load_of(path, usage) < load_of(usage->paths[i], usage))
            return true;
    }
    return false;
}

void bulk_open(struct tcp_channel *channel)
{
    uint64_t now_ns = kvf_port_now_ns(channel->port->host);
    uint64_t wanted = max_u64(channel->port->backend->streams, channel->rtt_us / RTT_PER_STREAM_US);
    struct usage usage = usage_of(channel, now_ns);
    channel->review_ns = now_ns + REVIEW_NS;
    while (usage.count + usage.others < MAX_STREAMS - 1) {
        struct path *path = choose_path(channel, &usage, now_ns);
        if (!path || (usage.count >= wanted && !has_less_load_than_another(path, &usage)))
            break;
        if (channel_dial(channel, path, STREAM_BULK) == KVF_OK)
            usage.paths[usage.count++] = path;
        else
            bulk_dial_failed(channel, path);
    }
    failover_look_for_faster_path(channel);
}

struct ends {
    union ip_address ours, theirs;
};

static struct ends ends_of(const struct stream *stream)
{
    struct ends ends = {0};
    getsockname(stream->watch.fd, &ends.ours.any, &(socklen_t){sizeof ends.ours});
    getpeername(stream->watch.fd, &ends.theirs.any, &(socklen_t){sizeof ends.theirs});
    return ends;
}

static void limit_backlog(const struct stream *stream)
{
    setsockopt(stream->watch.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){MAX_UNSENT_BYTES},
               sizeof(int));
}

/* A stream with a backlog takes no more frames, so each gets what it can carry, and the first one
 * little before the others have joined. Where all are alike that would only cost CPU time. */
void bulk_balance(struct tcp_channel *channel, const struct stream *joined)
{
    struct ends first = ends_of(channel->streams[0]);
    struct ends ends = ends_of(joined);
    if (address_is_loopback(&first.ours))
        return;
    channel->has_unequal_streams |= channel->rtt_us >= RTT_PER_STREAM_US ||
                                    !address_same_host(&ends.ours, &first.ours) ||
                                    !address_same_host(&ends.theirs, &first.theirs);
    for (unsigned i = 0; i < (channel->has_unequal_streams ? channel->open_count : 1); i++)
        limit_backlog(channel->streams[i]);
}
