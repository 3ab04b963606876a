/* Which path a burst takes. One whose packet came through promptly is used again, as in REPS
 * (Bonato et al., 2024), so traffic settles on each route in proportion to its speed. */
#include "spray/engine.h"

#define EXPLORE_LEAST (1.0 / 64)
#define EXPLORE_GAIN 0.5
#define PROMPT 1.5 /* times the usual queue */
#define FORGIVING_RUN 8
#define LATE_STRIKES 3
#define MOST_STRIKES 12
#define LONGEST_REST_NS (500 * MS)

static uint64_t random_number(struct spray_connection *connection)
{
    return mix_u64(connection->config.seed + ++connection->steering.draws);
}

static unsigned draw(struct spray_connection *connection)
{
    return (unsigned)(random_number(connection) % connection->config.paths);
}

/* The first from `start` on that is no worse than that. `start` itself where there is none. */
static unsigned find(const struct spray_connection *connection, unsigned start,
                     enum path_state worst)
{
    for (unsigned i = 0; i < connection->config.paths; i++) {
        unsigned index = (start + i) % connection->config.paths;
        if (connection->steering.paths[index].state <= worst)
            return index;
    }
    return start;
}

unsigned path_rotate(struct spray_connection *connection)
{
    struct steering *steering = &connection->steering;
    steering->last = find(connection, (steering->last + 1) % connection->config.paths, PATH_PINGED);
    return steering->last;
}

static unsigned explore(struct spray_connection *connection)
{
    struct path *paths = connection->steering.paths;
    unsigned one = find(connection, draw(connection), PATH_GOOD);
    unsigned other = find(connection, draw(connection), PATH_GOOD);
    if (paths[one].state != PATH_GOOD)
        return path_rotate(connection);
    bool other_wins = paths[other].queue_ns < paths[one].queue_ns;
    paths[other_wins ? one : other].queue_ns /=
        2; /* or it would never get to show that it has healed */
    return other_wins ? other : one;
}

unsigned path_choose(struct spray_connection *connection)
{
    struct steering *steering = &connection->steering;
    while (steering->recycled_out < steering->recycled_in) {
        unsigned index = steering->recycled[steering->recycled_out++ % RECYCLED];
        if (steering->paths[index].state == PATH_GOOD)
            return index;
    }
    return explore(connection);
}

/* A path that is dead only on the way back loses no data, so it stays among the good ones. */
unsigned path_for_probe(struct spray_connection *connection, unsigned unanswered)
{
    const struct steering *steering = &connection->steering;
    if (unanswered < COUNT_OF(steering->answered) &&
        steering->paths[steering->answered[unanswered]].state == PATH_GOOD)
        return steering->answered[unanswered];
    return path_rotate(connection);
}

void path_answered(struct spray_connection *connection, unsigned index)
{
    uint8_t *answered = connection->steering.answered;
    if (index == answered[0])
        return;
    answered[1] = answered[0];
    answered[0] = (uint8_t)index;
}

void path_sampled(struct spray_connection *connection, unsigned index, uint64_t round_trip,
                  uint64_t queue_ns, bool carried_data)
{
    struct steering *steering = &connection->steering;
    const struct spray_signals *signals = &connection->sender.signals;
    struct path *path = &steering->paths[index];
    path->traffic.figures[PATH_DELAY_NS] = round_trip;
    path->changed = true;
    path->queue_ns = (uint32_t)min_u64((path->queue_ns + queue_ns) / 2, UINT32_MAX);
    if (!carried_data || (double)queue_ns > PROMPT * greater(signals->target, signals->queue))
        return;
    if (++path->clean_run == FORGIVING_RUN)
        path->strikes = 0;
    /* The longer its queue, the likelier that another path would do better. */
    double share = (double)queue_ns / greater(signals->target, signals->queue);
    if ((double)(random_number(connection) % 1024) <
        1024 * (EXPLORE_LEAST + EXPLORE_GAIN * share * share))
        return;
    steering->recycled[steering->recycled_in++ % RECYCLED] = (uint8_t)index;
    /* No more are kept than the window can use, or they would speak of the past. */
    uint64_t useful = (uint64_t)connection->sender.limits.window / sender_burst_bytes(connection);
    if (steering->recycled_in - steering->recycled_out > min_u64(useful + 1, RECYCLED))
        steering->recycled_out++;
}

static void lift_fence(struct spray_connection *connection, struct path *path)
{
    connection->steering.unfenced_count -= path->unfenced != 0;
    path->unfenced = 0;
    path->fence_asked = false;
}

void path_delivered(struct spray_connection *connection, unsigned index, uint64_t number,
                    bool is_ping)
{
    struct path *path = &connection->steering.paths[index];
    path->newest_acked = max_u64(path->newest_acked, number);
    if (path->unfenced && number >= path->unfenced)
        lift_fence(connection, path);
    if (is_ping && path->state == PATH_PINGED) {
        path->state = PATH_GOOD;
        path->changed = true;
    }
}

static void doubt(struct spray_connection *connection, struct path *path, uint64_t ping_due_ns)
{
    path->state = PATH_DOUBTED;
    path->ping_due_ns = ping_due_ns;
    connection->steering.next_ping_ns = min_u64(connection->steering.next_ping_ns, ping_due_ns);
}

static bool most_are_good(const struct spray_connection *connection)
{
    unsigned good = 0;
    for (unsigned i = 0; i < connection->config.paths; i++)
        good += connection->steering.paths[i].state == PATH_GOOD;
    return 2 * good > connection->config.paths;
}

/* Trouble on most paths at once is seldom theirs, and a long rest could leave only the bad ones. */
static void strike(struct spray_connection *connection, struct path *path, uint64_t now_ns)
{
    unsigned strikes = most_are_good(connection) ? path->strikes : path->strikes != 0;
    uint64_t rest = strikes ? delay_limit(connection) << (2 * strikes) : 0;
    path->strikes += path->strikes < MOST_STRIKES;
    doubt(connection, path, now_ns + min_u64(rest, LONGEST_REST_NS));
}

/* That was no chance, and a ping would not show it: an idle path is quick however narrow it is. */
void path_was_late(struct spray_connection *connection, unsigned index, uint64_t now_ns)
{
    struct path *path = &connection->steering.paths[index];
    path->strikes = (uint8_t)max_u64(path->strikes, LATE_STRIKES);
    if (path->state != PATH_CLOSED && !path->unfenced)
        strike(connection, path, now_ns);
}

/* Chance loses a packet now and then, so the first strike costs only a ping. */
void path_lost(struct spray_connection *connection, unsigned index, bool is_ping, uint64_t now_ns)
{
    struct path *path = &connection->steering.paths[index];
    path->traffic.figures[PATH_LOST_PACKETS] += !is_ping;
    path->changed = true;
    path->clean_run = 0;
    if (path->state == PATH_GOOD || (path->state == PATH_PINGED && is_ping))
        strike(connection, path, now_ns);
    /* A request waits for the ping that fences this path. */
    if (path->unfenced && path->state == PATH_DOUBTED)
        doubt(connection, path, now_ns);
}

bool path_take_due(struct spray_connection *connection, uint64_t now_ns, unsigned *path_out)
{
    struct steering *steering = &connection->steering;
    if (now_ns < steering->next_ping_ns)
        return false;
    uint64_t next_ns = SPRAY_NEVER;
    for (unsigned i = 0; i < connection->config.paths; i++) {
        struct path *path = &steering->paths[i];
        if (path->state != PATH_DOUBTED)
            continue;
        if (path->ping_due_ns <= now_ns) {
            path->state = PATH_PINGED;
            *path_out = i;
            return true;
        }
        next_ns = min_u64(next_ns, path->ping_due_ns);
    }
    steering->next_ping_ns = next_ns;
    return false;
}

void spray_path_set_open(struct spray_connection *connection, unsigned index, bool open)
{
    struct path *path = &connection->steering.paths[index];
    path->changed = true;
    if (open) {
        doubt(connection, path, 0);
        return;
    }
    path->state = PATH_CLOSED;
    LIST_FOR_EACH (node, &connection->sender.out) {
        struct flight *flight = CONTAINER_OF(node, struct flight, node);
        if (flight->path == index)
            recovery_give_up(connection, flight, (uint64_t)connection->sender.signals.now);
    }
}

void spray_path_fenced(struct spray_connection *connection, unsigned index)
{
    lift_fence(connection, &connection->steering.paths[index]);
    parcels_settle(connection);
}

bool spray_take_traffic(struct spray_connection *connection, unsigned index,
                        struct path_traffic *traffic_out)
{
    struct path *path = &connection->steering.paths[index];
    if (!path->changed)
        return false;
    path->changed = false;
    path->traffic.figures[PATH_USABLE] = path->state == PATH_GOOD;
    *traffic_out = path->traffic;
    memset(path->traffic.figures, 0, PATH_DELAY_NS * sizeof path->traffic.figures[0]);
    return true;
}
