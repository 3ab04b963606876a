/* Path selection. A path whose packet met a short queue is used again, as in REPS (Bonato et al.,
 * 2024), so traffic settles on each route in proportion to its speed. */
#include "spray/engine.h"

#define EXPLORE_MIN (1.0 / 64)
#define EXPLORE_GAIN 0.5
#define PROMPT 1.5 /* times the usual queue */
#define CLEAN_RUN_TO_RESET 8
#define LATE_LOSS_COUNT 3
#define MAX_LOSS_COUNT 12
#define MAX_PATH_BACKOFF_NS (500 * MS)

static uint64_t random_number(struct spray_conn *conn)
{
    return mix_u64(conn->config.seed + ++conn->steering.draws);
}

/* Returns the first path from `start` on whose state is no worse than `worst`, or else `start`. */
static unsigned find(const struct spray_conn *conn, unsigned start, enum path_state worst,
                     const uint64_t *among)
{
    for (unsigned i = 0; i < conn->config.paths; i++) {
        unsigned index = (start + i) % conn->config.paths;
        if (conn->paths[index].state <= worst && path_is_among(among, index))
            return index;
    }
    return start;
}

unsigned spray_path_rotate(struct spray_conn *conn)
{
    struct steering *steering = &conn->steering;
    steering->last = find(conn, (steering->last + 1) % conn->config.paths, PATH_PROBING, NULL);
    return steering->last;
}

static unsigned explore(struct spray_conn *conn, const uint64_t *among)
{
    struct path *paths = conn->paths;
    unsigned one =
        find(conn, (unsigned)(random_number(conn) % conn->config.paths), PATH_GOOD, among);
    unsigned other =
        find(conn, (unsigned)(random_number(conn) % conn->config.paths), PATH_GOOD, among);
    if (paths[one].state != PATH_GOOD)
        return spray_path_rotate(conn);
    bool other_wins = paths[other].queue_ns < paths[one].queue_ns;
    /* The loser's estimate decays, so that a path that has healed is tried again. */
    paths[other_wins ? one : other].queue_ns /= 2;
    return other_wins ? other : one;
}

unsigned path_choose(struct spray_conn *conn, const uint64_t *preferred)
{
    struct steering *steering = &conn->steering;
    unsigned first = preferred ? find(conn, 0, PATH_GOOD, preferred) : 0;
    if (conn->paths[first].state != PATH_GOOD || !path_is_among(preferred, first))
        preferred = NULL;
    while (steering->recycled_out < steering->recycled_in) {
        unsigned index = steering->recycled[steering->recycled_out++ % MAX_RECYCLED_PATHS];
        if (conn->paths[index].state == PATH_GOOD && path_is_among(preferred, index))
            return index;
    }
    return explore(conn, preferred);
}

/* A path that is dead only on the way back loses no data, and so stays PATH_GOOD. The first probes
 * therefore take paths that have lately brought an ACK. */
unsigned path_for_probe(struct spray_conn *conn, unsigned unanswered)
{
    const struct steering *steering = &conn->steering;
    if (unanswered < COUNT_OF(steering->answered) &&
        conn->paths[steering->answered[unanswered]].state == PATH_GOOD)
        return steering->answered[unanswered];
    return spray_path_rotate(conn);
}

void path_answered(struct spray_conn *conn, unsigned index)
{
    uint8_t *answered = conn->steering.answered;
    if (index == answered[0])
        return;
    answered[1] = answered[0];
    answered[0] = (uint8_t)index;
}

void path_sampled(struct spray_conn *conn, unsigned index, uint64_t rtt, uint64_t queue_ns,
                  bool has_data)
{
    struct steering *steering = &conn->steering;
    const struct spray_signals *signals = &conn->sender.signals;
    struct path *path = &conn->paths[index];
    path->traffic.figures[KVF_PATH_RTT_NS] = rtt;
    path->changed = true;
    path->queue_ns = (uint32_t)min_u64((path->queue_ns + queue_ns) / 2, UINT32_MAX);
    if (!has_data ||
        (double)queue_ns > PROMPT * max_double(signals->target_delay, signals->queue_delay))
        return;
    if (++path->clean_run == CLEAN_RUN_TO_RESET)
        path->loss_count = 0;
    /* The longer a path's queue, the likelier that another would do better. */
    double share = (double)queue_ns / max_double(signals->target_delay, signals->queue_delay);
    if ((double)(random_number(conn) % 1024) < 1024 * (EXPLORE_MIN + EXPLORE_GAIN * share * share))
        return;
    steering->recycled[steering->recycled_in++ % MAX_RECYCLED_PATHS] = (uint8_t)index;
    /* Keep no more paths than cwnd can use, since further ones would be stale when their turn
     * came. */
    uint64_t useful = (uint64_t)conn->sender.limits.cwnd / sender_burst_bytes(conn);
    if (steering->recycled_in - steering->recycled_out > min_u64(useful + 1, MAX_RECYCLED_PATHS))
        steering->recycled_out++;
}

static void lift_fence(struct spray_conn *conn, struct path *path)
{
    conn->steering.unfenced_count -= path->unfenced != 0;
    path->unfenced = 0;
    path->fence_requested = false;
}

void path_delivered(struct spray_conn *conn, unsigned index, uint64_t number, bool is_ping)
{
    struct path *path = &conn->paths[index];
    path->newest_acked = max_u64(path->newest_acked, number);
    if (path->unfenced && number >= path->unfenced)
        lift_fence(conn, path);
    if (is_ping && path->state == PATH_PROBING) {
        path->state = PATH_GOOD;
        path->changed = true;
    }
}

static void mark_suspect(struct spray_conn *conn, struct path *path, uint64_t ping_due_ns)
{
    path->state = PATH_SUSPECT;
    path->ping_due_ns = ping_due_ns;
    conn->steering.next_ping_ns = min_u64(conn->steering.next_ping_ns, ping_due_ns);
}

static bool most_are_good(const struct spray_conn *conn)
{
    unsigned good = 0;
    for (unsigned i = 0; i < conn->config.paths; i++)
        good += conn->paths[i].state == PATH_GOOD;
    return 2 * good > conn->config.paths;
}

/* Takes a path out of use, with exponential backoff. Loss on most paths at once is seldom their
 * fault, and a long backoff could then leave only the bad ones. */
static void penalize(struct spray_conn *conn, struct path *path, uint64_t now_ns)
{
    unsigned loss_count = most_are_good(conn) ? path->loss_count : path->loss_count != 0;
    uint64_t backoff =
        backoff_ns(rtt_loss_delay(conn), MAX_PATH_BACKOFF_NS, 2 * (uint64_t)loss_count);
    path->loss_count += path->loss_count < MAX_LOSS_COUNT;
    mark_suspect(conn, path, now_ns + (loss_count ? backoff : 0));
}

/* A packet arrived after it was declared lost. That means a slow path, which a PING would not show:
 * an idle path is quick however narrow it is. So the backoff starts long. */
void path_was_late(struct spray_conn *conn, unsigned index, uint64_t now_ns)
{
    struct path *path = &conn->paths[index];
    path->loss_count = (uint8_t)max_u64(path->loss_count, LATE_LOSS_COUNT);
    if (path->state != PATH_CLOSED && !path->unfenced)
        penalize(conn, path, now_ns);
}

/* Random loss is normal, so a path's first loss costs only a PING. */
void path_lost(struct spray_conn *conn, unsigned index, bool is_ping, uint64_t now_ns)
{
    struct path *path = &conn->paths[index];
    path->traffic.figures[KVF_PATH_LOST_PACKETS] += !is_ping;
    path->changed = true;
    path->clean_run = 0;
    if (path->state == PATH_GOOD || (path->state == PATH_PROBING && is_ping))
        penalize(conn, path, now_ns);
    /* A request waits for the PING that fences this path, so there is no backoff. */
    if (path->unfenced && path->state == PATH_SUSPECT)
        mark_suspect(conn, path, now_ns);
}

bool path_take_due(struct spray_conn *conn, uint64_t now_ns, unsigned *path_out)
{
    struct steering *steering = &conn->steering;
    if (now_ns < steering->next_ping_ns)
        return false;
    uint64_t next_ns = SPRAY_NEVER;
    for (unsigned i = 0; i < conn->config.paths; i++) {
        struct path *path = &conn->paths[i];
        if (path->state != PATH_SUSPECT)
            continue;
        if (path->ping_due_ns <= now_ns) {
            path->state = PATH_PROBING;
            *path_out = i;
            return true;
        }
        next_ns = min_u64(next_ns, path->ping_due_ns);
    }
    steering->next_ping_ns = next_ns;
    return false;
}

void spray_path_set_open(struct spray_conn *conn, unsigned index, bool open)
{
    struct path *path = &conn->paths[index];
    path->changed = true;
    if (open) {
        mark_suspect(conn, path, 0);
        return;
    }
    path->state = PATH_CLOSED;
    LIST_FOR_EACH (node, &conn->sender.in_flight) {
        struct sent_packet *sent = CONTAINER_OF(node, struct sent_packet, node);
        if (sent->path == index)
            recovery_declare_lost(conn, sent, (uint64_t)conn->sender.signals.now);
    }
}

void spray_path_fenced(struct spray_conn *conn, unsigned index)
{
    lift_fence(conn, &conn->paths[index]);
    requests_complete_writes(conn);
}

bool spray_take_path_metrics(struct spray_conn *conn, unsigned index,
                             struct path_traffic *traffic_out)
{
    struct path *path = &conn->paths[index];
    if (!path->changed)
        return false;
    path->changed = false;
    path->traffic.figures[KVF_PATH_USABLE] = path->state == PATH_GOOD;
    *traffic_out = path->traffic;
    memset(path->traffic.figures, 0, KVF_PATH_RTT_NS * sizeof path->traffic.figures[0]);
    return true;
}
