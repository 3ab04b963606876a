/* A worker's port: it hands packets to their channels, and keeps their deadlines. */
#include "backends/spray/transport.h"
#include "sys/identity.h"
#include "sys/poller.h"

#include <stdlib.h>
#include <sys/timerfd.h>

#define SPARSE_NS (150 * MICROSECOND)
#define IDLE_TICK_NS (5 * SECOND)

static enum kvf_drop_reason give_to_channel(struct spray_channel *channel, struct prefix prefix,
                                            struct reader *body, const struct arrival *arrival)
{
    if (prefix.kind == PACKET_ACCEPT)
        return handshake_on_accept(channel, body);
    if (prefix.kind == PACKET_REFUSE)
        return liveness_on_refuse(channel, prefix.path);
    if (channel->state == CHANNEL_CONNECTING)
        return prefix.kind == PACKET_KEEPALIVE ? KVF_DROP_NONE : KVF_DROP_STRAY;

    channel->heard_ns = arrival->now_ns;
    if (prefix.kind == PACKET_KEEPALIVE)
        return KVF_DROP_NONE;
    channel_wake(channel);
    if (prefix.kind == PACKET_PATH_CHALLENGE || prefix.kind == PACKET_PATH_RESPONSE)
        return validation_on_packet(channel, prefix, arrival->from != NULL);
    if (prefix.kind >= PACKET_FIRST_OF_WIRE && channel->wire->ops->on_control)
        return channel->wire->ops->on_control(channel, prefix.kind, body);
    if (arrival->from && prefix.kind != PACKET_ACK)
        channel->heard_rail = channel_find_rail(channel, arrival->from);
    if (channel->conn && prefix.kind == PACKET_DATA)
        kvf_link_count_wait(channel->conn, arrival->at_ns);
    return spray_receive(channel->engine, arrival->packet, arrival->length, arrival->at_ns,
                         arrival->now_ns);
}

static enum kvf_drop_reason dispatch(struct spray_port *port, const struct arrival *arrival)
{
    struct prefix prefix;
    if (!prefix_load(arrival->packet, arrival->length, &prefix))
        return KVF_DROP_STRAY;
    struct reader body = {.data = arrival->packet + PREFIX_BYTES,
                          .left = arrival->length - PREFIX_BYTES};
    if (prefix.kind == PACKET_CONNECT)
        return arrival->from ? handshake_on_connect(port, prefix.id, arrival->from, &body)
                             : KVF_DROP_STRAY;
    struct spray_channel *channel = id_table_find(&port->ids, prefix.id);
    if (prefix.kind == PACKET_CLOSE)
        return channel ? liveness_on_close(channel, &body) : KVF_DROP_NONE;
    if (channel && !channel_has_ended(channel))
        return give_to_channel(channel, prefix, &body, arrival);
    /* The CLOSE is shorter than the KEEPALIVE, so it is of no use for flooding a third party. */
    if (prefix.kind == PACKET_KEEPALIVE && arrival->from && body.left == KEEPALIVE_BYTES) {
        struct rail rail = *arrival->from;
        address_set_port(&rail.remote, (uint16_t)load_u32(body.data + 8));
        control_send_close(port, &rail, load_u64(body.data), KVF_ERR_DISCONNECTED, "");
    }
    return KVF_DROP_STALE;
}

static uint64_t read_until(const struct spray_port *port, uint64_t now_ns)
{
    const struct spray_wire_ops *wire = port->backend->wire->ops;
    now_ns = port->backend->udp->ops->read_until(port, now_ns);
    return port->wire_state && wire->read_until ? wire->read_until(port, now_ns) : now_ns;
}

/* A deadline counts only up to the time that has been read, since its answer may lie unread. */
static bool progress_due_channels(struct spray_port *port)
{
    uint64_t now_ns = clock_ns();
    for (struct spray_channel *granted; (granted = spray_host_grant(port->engine, now_ns));)
        channel_wake(granted);
    bool worked = false;
    uint64_t read_until_ns = read_until(port, now_ns);
    LIST_FOR_EACH (node, &port->busy) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, busy_node);
        if (channel->due_ns <= read_until_ns)
            worked |= channel_progress(channel);
    }
    return worked;
}

static void receive(struct spray_port *port, const struct arrival *arrival)
{
    port->is_receiving = arrival != NULL;
    if (arrival)
        port_count_drop(port, dispatch(port, arrival));
    else
        progress_due_channels(port);
}

static void tick(struct spray_port *port, uint64_t now_ns)
{
    LIST_FOR_EACH (node, &port->channels) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        channel_report_metrics(channel);
        channel->due_ns = 0; /* so that it leaves the busy list if it has stopped waiting */
        if (channel->state == CHANNEL_OPEN)
            liveness_tick(channel, now_ns);
        if (channel->state == CHANNEL_OPEN && channel->wire->ops->tick)
            channel->wire->ops->tick(channel, now_ns);
        if (channel->state == CHANNEL_OPEN && channel->validation.is_running)
            validation_tick(channel);
    }
    if (port->backend->wire->ops->port_tick)
        port->backend->wire->ops->port_tick(port);
    kvf_port_count_drops(port->host, port->drops, KVF_DROP_REASONS);
    memset(port->drops, 0, sizeof port->drops);
    uint64_t interval = list_is_empty(&port->busy) ? IDLE_TICK_NS : TICK_NS;
    port->tick_ns = list_is_empty(&port->channels) ? NEVER : now_ns + interval;
}

/* A worker spins after work. Between sparse packets, that would only keep other threads from the
 * core. */
static bool is_worth_spinning(struct spray_port *port, uint64_t now_ns)
{
    uint64_t gap = min_u64(now_ns - port->worked_ns, 2 * SPARSE_NS);
    port->usual_gap_ns = (3 * port->usual_gap_ns + gap) / 4;
    port->worked_ns = now_ns;
    return port->usual_gap_ns < SPARSE_NS;
}

bool spray_port_progress(void *state)
{
    struct spray_port *port = state;
    uint64_t now_ns = kvf_port_now_ns(port->host);
    bool worked = port->backend->udp->ops->poll(port, now_ns);
    if (port->wire_state)
        worked |= port->backend->wire->ops->poll(port, now_ns);
    if (!list_is_empty(&port->busy) || spray_host_deadline(port->engine) <= now_ns)
        worked |= progress_due_channels(port);
    if (read_until(port, now_ns) >= port->tick_ns)
        tick(port, now_ns);
    return worked && is_worth_spinning(port, now_ns);
}

bool spray_port_arm(void *state)
{
    struct spray_port *port = state;
    const struct spray_wire_ops *wire = port->backend->wire->ops;
    uint64_t due_ns = min_u64(port->tick_ns, spray_host_deadline(port->engine));
    LIST_FOR_EACH (node, &port->busy)
        due_ns = min_u64(due_ns, CONTAINER_OF(node, struct spray_channel, busy_node)->due_ns);
    if (due_ns <= clock_ns() || (wire->arm && !wire->arm(port)))
        return false;
    if (due_ns < port->timer_ns) {
        struct itimerspec once = {.it_value = to_timespec(due_ns)};
        if (timerfd_settime(port->timer.fd, TFD_TIMER_ABSTIME, &once, NULL))
            return false;
        port->timer_ns = due_ns;
    }
    return true;
}

static bool timer_expired(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    event_clear(watch->fd);
    CONTAINER_OF(watch, struct spray_port, timer)->timer_ns = NEVER;
    return false;
}

/* Only the first call allocates, since the address never grows. */
static struct kvf_bytes confine_port(void *state)
{
    struct spray_port *port = state;
    struct address_record record = {.token = port->token, .network = port->backend->network};
    port->control->confine(port, &record);
    if (port->wire_state && port->backend->wire->ops->port_confine)
        port->backend->wire->ops->port_confine(port);
    advertised_apply(&port->backend->advertised, &record);
    port->address.length = 0;
    write_u32(&port->address, SPRAY_VERSION);
    write_name(&port->address, wire_to_peers(port->backend, port->backend->wire)->name);
    address_record_write(&port->address, &record);
    return (struct kvf_bytes){port->address.data, port->address.length};
}

static struct interfaces *interfaces_of(void *backend)
{
    return &((struct spray_backend *)backend)->interfaces;
}

const struct interface_ops spray_interface_ops = {interfaces_of, confine_port};

static kvf_status open_parts(struct spray_port *port)
{
    const struct spray_backend *backend = port->backend;
    port->engine = spray_host_open();
    if (!port->engine)
        return FAIL_NO_MEMORY("a port");
    port->timer.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (port->timer.fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create a timer");
    kvf_status status = kvf_port_watch(port->host, &port->timer, EPOLLIN);
    if (!status)
        status = random_id(&port->token);
    if (!status)
        status = random_id(&port->initiator_id);
    if (!status)
        status = backend->udp->ops->port_open(port);
    if (status)
        return status;
    confine_port(port);
    if (port->address.failed)
        return FAIL_NO_MEMORY("a port's address");
    return backend->wire == backend->udp ? KVF_OK : backend->wire->ops->port_open(port);
}

kvf_status spray_port_open(void *backend, kvf_port *host, void **state_out,
                           struct kvf_bytes *address_out)
{
    struct spray_port *port = calloc(1, sizeof *port);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    static const struct wire_events events = {receive, liveness_on_unreachable, channel_fail,
                                              control_send_twice};
    port->backend = backend;
    port->host = host;
    port->events = &events;
    port->control = port->backend->udp->ops->control;
    port->timer = (struct kvf_watch){.handle = timer_expired, .fd = -1};
    port->timer_ns = port->tick_ns = NEVER;
    list_init(&port->channels);
    list_init(&port->busy);
    kvf_status status = open_parts(port);
    if (status) {
        spray_port_close(port);
        return status;
    }
    *state_out = port;
    *address_out = (struct kvf_bytes){port->address.data, port->address.length};
    return KVF_OK;
}

void spray_port_close(void *state)
{
    struct spray_port *port = state;
    LIST_FOR_EACH (node, &port->channels)
        channel_free(CONTAINER_OF(node, struct spray_channel, node));
    if (port->wire_state)
        port->backend->wire->ops->port_close(port);
    if (port->udp)
        port->backend->udp->ops->port_close(port);
    spray_host_close(port->engine);
    kvf_port_watch(port->host, &port->timer, 0);
    close_fd(&port->timer.fd);
    free(port->ids.entries);
    free(port->address.data);
    free(port);
}
