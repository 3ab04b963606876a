/* Whether a path works: PINGs, errors and silence. */
#include "backends/libfabric/backend.h"
#include "base/backoff.h"

/* Ticks in which another path answered and this one did not. A new one must first connect. */
#define MISSED_TICKS 10
#define MISSED_TICKS_IF_NEW 40
#define MAX_ERRORS 2 /* in a row; a provider that lost its connection makes another */
#define MAX_HELD_SENDS 4
#define RECONNECT_TIMEOUT_NS SECOND
#define UNREACHABLE_NS (30 * SECOND)
#define NO_RAIL MAX_NICS /* in place of the peer's NIC, where ours opens no rail */

struct path *path_find(const struct channel *channel, unsigned local_nic, unsigned remote_nic)
{
    LIST_FOR_EACH (node, &channel->paths) {
        struct path *path = PATH_OF(node);
        if (path->rail->index == local_nic && path->remote_nic == remote_nic)
            return path;
    }
    return NULL;
}

static bool was_unreachable(const struct channel *channel, unsigned local_nic, unsigned remote_nic)
{
    const struct port *port = channel->port;
    for (size_t i = 0; i < COUNT_OF(port->unreachable); i++) {
        const struct unreachable *entry = &port->unreachable[i];
        if (entry->peer == channel->peer_token && entry->local == local_nic &&
            entry->remote == remote_nic && now_of(port) < entry->until_ns)
            return true;
    }
    return false;
}

static void remember_unreachable(const struct channel *channel, unsigned local_nic,
                                 unsigned remote_nic)
{
    struct port *port = channel->port;
    if (!was_unreachable(channel, local_nic, remote_nic))
        port->unreachable[port->unreachable_turn++ % COUNT_OF(port->unreachable)] =
            (struct unreachable){channel->peer_token, now_of(port) + UNREACHABLE_NS,
                                 (uint8_t)local_nic, (uint8_t)remote_nic};
}

struct path *path_new(struct channel *channel, struct rail *rail, unsigned remote_nic)
{
    struct path *path = malloc(sizeof *path);
    if (!path)
        return NULL;
    *path = (struct path){.channel = channel, .rail = rail, .remote_nic = (uint8_t)remote_nic};
    path->state = was_unreachable(channel, rail->index, remote_nic) ? PATH_DOWN : PATH_NEW;
    list_append(&channel->paths, &path->node);
    return path;
}

struct path *path_get(struct channel *channel, unsigned local_nic, unsigned remote_nic)
{
    struct path *path = path_find(channel, local_nic, remote_nic);
    /* Ticks would not, if each request is over before the next tick. */
    if (path && path->state != PATH_UP && now_of(channel->port) >= path->next_ping_ns)
        path_ping(path);
    if (path || was_unreachable(channel, local_nic, NO_RAIL))
        return path;
    struct rail *rail = rail_get(channel->port, local_nic, false);
    if (!rail) {
        kvf_log(KVF_LOG_WARN, "%s. The other NICs carry its share", kvf_last_error());
        remember_unreachable(channel, local_nic, NO_RAIL);
        return NULL;
    }
    path = path_new(channel, rail, remote_nic);
    if (path)
        path_ping(path);
    else
        channel_end(channel, KVF_ERR_NO_MEMORY, "out of memory for a path");
    return path;
}

static struct destination destination_named(struct kvf_bytes name)
{
    struct destination destination = {.name.length = name.length};
    memcpy(destination.name.bytes, name.data, name.length);
    return destination;
}

void path_set_name(struct path *path, struct kvf_bytes name)
{
    if (!path->receiver.name.length && rail_fits_name(path->rail, name))
        path->receiver = destination_named(name);
}

static void set_put_target(struct path *path, struct kvf_bytes name)
{
    const struct endpoint_name *known = &path->put_target.name;
    if (!rail_fits_name(path->rail, name) ||
        (known->length && memcmp(known->bytes, name.data, name.length) == 0))
        return;
    /* On EFA, puts that await the closed endpoint's handshake would never end. */
    path->rail->must_reset |= known->length && path->rma_operations;
    path->put_target = destination_named(name);
    channel_wake(path->channel);
}

bool path_knows_put_target(struct path *path)
{
    if (!path->wants_to_put)
        path_ping(path);
    path->wants_to_put = true;
    return path->put_target.name.length;
}

struct path *path_for_frames(const struct channel *channel)
{
    struct path *best = NULL;
    LIST_FOR_EACH (node, &channel->paths) {
        struct path *path = PATH_OF(node);
        if (path->takes_frames && path->state == PATH_UP &&
            (!best || path->operations < best->operations))
            best = path;
    }
    return best;
}

bool path_send_control(struct path *by, const struct path *about, struct header header)
{
    /* The target's PING may come before the PONG that names its endpoint. */
    struct operation *operation =
        by && by->receiver.name.length ? operation_begin(by, &by->receiver) : NULL;
    if (!operation)
        return false;
    const struct channel *channel = by->channel;
    const struct rail *rail = about->rail;
    size_t length = HEADER_BYTES;
    if (header.kind == MESSAGE_PING || header.kind == MESSAGE_PONG) {
        header.flags |= channel->port->backend->rma | (rail->takes_frames ? FLAG_FRAMES : 0);
        store_u64(operation->control + length, channel->peer_token);
        store_u64(operation->control + length + 8, channel->port->token);
        store_u64(operation->control + length + 16, channel->port->network);
        leases_store(channel, operation->control + length + 24);
        bool is_for_puts = header.kind == MESSAGE_PONG && (header.flags & FLAG_PUTS);
        const struct endpoint_name *name = is_for_puts ? &rail->put_name : &rail->name;
        memcpy(operation->control + length + PING_BYTES, name->bytes, name->length);
        length += PING_BYTES + name->length;
    }
    header_store(about, header, operation->control);
    if (!operation_posted(operation, fi_send(by->rail->sender.ep, operation->control, length,
                                             descriptor_of(by->rail->operations_region),
                                             by->receiver.address, &operation->context)))
        return false;
    frames_ack_sent(by->channel);
    return true;
}

/* A PING by another path asks the peer for the name of this one's endpoint. */
static bool send_ping(struct path *path)
{
    const struct channel *channel = path->channel;
    struct header header = {.kind = MESSAGE_PING, .flags = channel->is_ready ? 0 : FLAG_OPEN};
    /* A NIC delivers those that it holds if it recovers, and more would fill the rail. */
    if (path->state == PATH_DOWN && channel->port->backend->has_hardware &&
        path->operations - path->rma_operations >= MAX_HELD_SENDS)
        return false;
    header.flags |= path->wants_to_put ? FLAG_PUTS : 0;
    if (path->receiver.name.length)
        return path_send_control(path, path, header);
    header.flags |= FLAG_INDIRECT;
    return path_send_control(path_for_frames(channel), path, header);
}

bool path_flush(struct path *path)
{
    /* The endpoint for puts may have been closed, or replaced, since the PING came. */
    if (!path->rail->put_target.ep)
        path->pong_flags &= (uint8_t)~FLAG_PUTS;
    if (path->owes_pong && (path->pong_flags & FLAG_PUTS))
        path->told_put_generation = path->rail->put_generation;
    if (path->owes_pong)
        path->owes_pong = !path_send_control(
            path, path, (struct header){.kind = MESSAGE_PONG, .flags = path->pong_flags});
    if (path->owes_ping)
        path->owes_ping = !send_ping(path);
    /* The next tick tries again on a path that is down, which is no reason to go on polling. */
    return path->state == PATH_DOWN || !(path->owes_pong || path->owes_ping);
}

void path_ping(struct path *path)
{
    path->owes_ping = true;
    path->next_ping_ns =
        now_of(path->channel->port) + backoff_ns(TICK_NS / 2, SECOND, path->unanswered_pings++);
    channel_wake(path->channel);
}

static void report(const struct path *path, kvf_log_level level, const char *news)
{
    struct kvf_link_info info = {.size = sizeof info};
    if (path->channel->link && kvf_link_describe(path->channel->link, &info) == KVF_OK)
        kvf_log(level, "LIBFABRIC's path from %s to NIC %u of '%s' %s", path->rail->nic->name,
                path->remote_nic, info.peer_name, news);
}

void path_take_pong(struct path *path, const struct header *header, struct kvf_bytes name)
{
    if (header->flags & FLAG_PUTS)
        set_put_target(path, name);
    else
        path_set_name(path, name);
    path->channel->got_pong = true;
    if (header->flags & FLAG_INDIRECT) {
        /* EFA gets only after the peer's endpoint has heard from ours, and answered. */
        if (path->receiver.name.length && path->state != PATH_UP)
            path_ping(path);
        return;
    }
    if (path->state == PATH_DOWN)
        report(path, KVF_LOG_INFO, "works again");
    if (path->state != PATH_UP)
        channel_wake(path->channel);
    path->state = PATH_UP;
    path->next_ping_ns = 0;
    path->unanswered_pings = path->missed_ticks = path->errors = 0;
}

static void take_down(struct path *path)
{
    path->state = PATH_DOWN;
    frames_retransmit(path->channel, path);
    channel_wake(path->channel);
}

static void end_if_no_path_is_left(struct channel *channel, const char *reason)
{
    LIST_FOR_EACH (node, &channel->paths) {
        if (PATH_OF(node)->takes_frames && PATH_OF(node)->errors < MAX_ERRORS)
            return;
    }
    channel_end(channel, KVF_ERR_DISCONNECTED, "no path leads to the peer: %s", reason);
}

bool path_is_undecided(const struct path *path)
{
    return path->state == PATH_NEW ||
           (path->errors && path->errors < MAX_ERRORS && path->missed_ticks < MISSED_TICKS);
}

void path_give_up(struct path *path, const char *reason)
{
    path->errors = MAX_ERRORS;
    take_down(path);
    end_if_no_path_is_left(path->channel, reason);
}

void path_suspect(struct path *path)
{
    /* On verbs an error leaves the queue pair broken, and rxm would go on using it. */
    path->rail->must_reset |= provider_is(path->channel->port->backend, "verbs");
    if (path->state == PATH_DOWN)
        return;
    path->errors = 1;
    path->failed_ns = now_of(path->channel->port);
    path->owes_ping = true;
    take_down(path);
}

void path_fail(struct path *path, int error)
{
    /* All that was under way fails together, and counts once. */
    bool counts = path->state == PATH_DOWN && !path->operations && !path->owes_ping;
    /* A peer that deregisters leased memory may drop one connection after another. */
    counts &= !path->channel->port->backend->needs_leases ||
              now_of(path->channel->port) - path->failed_ns >= RECONNECT_TIMEOUT_NS;
    path_suspect(path);
    if (!counts)
        return;
    path->owes_ping = ++path->errors < MAX_ERRORS;
    if (path->errors == MAX_ERRORS && path->channel->port->backend->has_hardware)
        remember_unreachable(path->channel, path->rail->index, path->remote_nic);
    end_if_no_path_is_left(path->channel, libfabric.strerror(error));
}

static void time_out(struct path *path)
{
    remember_unreachable(path->channel, path->rail->index, path->remote_nic);
    /* Hosts often have NICs on networks that do not meet. */
    report(path, path->state == PATH_UP || !path->takes_frames ? KVF_LOG_WARN : KVF_LOG_INFO,
           "does not answer, so the others carry its share");
    take_down(path);
}

/* Providers with connections report one that was refused only by taking nothing. */
static bool cannot_reconnect(const struct path *path, uint64_t now_ns)
{
    uint32_t protocol = path->rail->nic->info->ep_attr->protocol;
    return (protocol == FI_PROTO_RXM || provider_is(path->channel->port->backend, "tcp")) &&
           path->has_sent && path->receiver.generation == path->rail->generation &&
           path->refused_ns && now_ns - path->refused_ns >= RECONNECT_TIMEOUT_NS;
}

void path_tick(struct path *path, uint64_t now_ns)
{
    unsigned limit = path->state == PATH_NEW ? MISSED_TICKS_IF_NEW : MISSED_TICKS;
    bool has_missed = path->unanswered_pings && path->channel->got_pong;
    path->missed_ticks += has_missed;
    /* Only now is it plain that the errors were not the peer's death. */
    if (has_missed && path->missed_ticks == limit && path->errors)
        report(path, KVF_LOG_WARN, "gives errors, so the others carry its share");
    if (path->state != PATH_DOWN && path->missed_ticks >= limit)
        time_out(path);
    /* Its puts must not land after their retransmission, and a later request's. After an error
     * too, some may never end. */
    path->rail->must_reset |= path->rma_operations && path->missed_ticks >= limit;
    if (path->unanswered_pings)
        domain_drain(path->rail->domain);
    if (!path->channel->is_local && cannot_reconnect(path, now_ns))
        path_give_up(path, "its connection was lost, and it accepts no other");
    if (path->unanswered_pings > 1)
        rail_suspect_receives(path->rail);
    if (now_ns >= path->next_ping_ns)
        path_ping(path);
}
