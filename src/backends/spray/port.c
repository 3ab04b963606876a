/* A worker's port: it hands packets to their channels, and keeps their deadlines. */
#include "backends/spray/carrier.h"

#include "backends/builtin.h"
#include "backends/spray/verbs/verbs.h"
#include "sys/identity.h"

#include <stdlib.h>
#include <sys/timerfd.h>

#define SPARSE_NS (150 * MICROSECOND)
#define IDLE_HOUSEKEEPING_NS (5 * SECOND)

static enum drop_reason give_to_channel(struct spray_channel *channel, struct prefix prefix,
                                        const struct arrival *arrival)
{
    struct reader body = {.data = arrival->packet + PREFIX_BYTES,
                          .left = arrival->length - PREFIX_BYTES};
    if (prefix.kind == PACKET_ACCEPT)
        return handshake_take_accept(channel, prefix.flags, &body);
    if (prefix.kind == PACKET_CLOSE)
        return channel_take_close(channel, &body);
    if (channel->state == CHANNEL_CONNECTING)
        return prefix.kind == PACKET_KNOCK ? DROP_NONE : DROP_STRAY;

    channel->heard_ns = arrival->now_ns;
    if (prefix.kind == PACKET_KNOCK)
        return DROP_NONE;
    channel_wake(channel);
    if (prefix.kind == PACKET_ECHO || prefix.kind == PACKET_ECHOED)
        return trial_take_echo(channel, prefix, arrival->from != NULL);
    if (prefix.kind >= PACKET_OF_THE_WIRE)
        return channel->verbs ? verbs_take_signal(channel, prefix.kind, &body) : DROP_DAMAGED;
    if (arrival->from && prefix.kind != PACKET_ACK)
        channel->heard_rail = channel_find_rail(channel, arrival->from);
    return spray_receive(channel->connection, arrival->packet, arrival->length, arrival->at_ns,
                         arrival->now_ns);
}

static void count_drop(void *owner, enum drop_reason reason)
{
    struct spray_port *port = owner;
    port->drops[reason]++;
    if (reason)
        port->housekeeping_ns = min_u64(port->housekeeping_ns, clock_ns() + HOUSEKEEPING_NS);
}

static enum drop_reason route_packet(struct spray_port *port, const struct arrival *arrival)
{
    struct prefix prefix;
    if (!prefix_load(arrival->packet, arrival->length, &prefix))
        return DROP_STRAY;
    if (prefix.kind == PACKET_CONNECT)
        return prefix.id == port->token && arrival->from
                   ? handshake_take_connect(port, prefix.flags, arrival)
                   : DROP_STRAY;
    struct spray_channel *channel = id_table_find(&port->ids, prefix.id);
    if (channel && channel->state != CHANNEL_ENDED)
        return give_to_channel(channel, prefix, arrival);
    if (channel && prefix.kind == PACKET_CLOSE)
        channel_note_shut(channel);
    if (prefix.kind == PACKET_KNOCK && arrival->from)
        answer_stale_knock(port, arrival);
    return prefix.kind == PACKET_CLOSE ? DROP_NONE : DROP_STALE;
}

/* Nothing is repeated or asked after while its answer may be lying unread. */
static bool pump_due_channels(struct spray_port *port)
{
    uint64_t now_ns = clock_ns();
    for (struct spray_connection *granted; (granted = spray_host_grant(port->engine, now_ns));)
        channel_wake(spray_owner(granted));
    bool worked = false;
    uint64_t read_until_ns = udp_read_until(&port->udp, now_ns);
    LIST_FOR_EACH (node, &port->busy) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, busy_node);
        if (channel->due_ns <= read_until_ns)
            worked |= channel_pump(channel);
    }
    return worked;
}

void port_take_packet(void *owner, const struct arrival *arrival)
{
    struct spray_port *port = owner;
    port->is_receiving = arrival != NULL;
    if (arrival)
        count_drop(port, route_packet(port, arrival));
    else
        pump_due_channels(port);
}

static void keep_house(struct spray_port *port, uint64_t now_ns)
{
    LIST_FOR_EACH (node, &port->channels) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        channel_report_traffic(channel);
        channel->due_ns = 0; /* to leave the busy list, if its link has stopped waiting */
        if (channel->state == CHANNEL_OPEN)
            channel_check_liveness(channel, now_ns);
        if (channel->state == CHANNEL_OPEN && channel->verbs)
            verbs_keep_house(channel, now_ns);
        if (channel->state == CHANNEL_OPEN && channel->trial.is_on)
            trial_keep_house(channel);
    }
    if (port->verbs)
        cards_report_events(port->backend->cards);
    struct traffic_sink *sink = port->host->relay->agent->traffic_sink;
    if (sink)
        sink->count_drops(sink, port->drops);
    memset(port->drops, 0, sizeof port->drops);
    uint64_t pause = list_is_empty(&port->busy) ? IDLE_HOUSEKEEPING_NS : HOUSEKEEPING_NS;
    port->housekeeping_ns = list_is_empty(&port->channels) ? NEVER : now_ns + pause;
}

/* A worker spins after work. Between sparse packets that would only keep others from the core. */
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
    uint64_t now_ns = port->host->relay->now_ns;
    bool worked = udp_receive(&port->udp, now_ns);
    if (port->verbs)
        worked |= verbs_port_poll(port->verbs);
    if (!list_is_empty(&port->busy) || spray_host_deadline(port->engine) <= now_ns)
        worked |= pump_due_channels(port);
    if (udp_read_until(&port->udp, now_ns) >= port->housekeeping_ns)
        keep_house(port, now_ns);
    return worked && is_worth_spinning(port, now_ns);
}

bool spray_port_arm(void *state)
{
    struct spray_port *port = state;
    uint64_t due_ns = min_u64(port->housekeeping_ns, spray_host_deadline(port->engine));
    LIST_FOR_EACH (node, &port->busy)
        due_ns = min_u64(due_ns, CONTAINER_OF(node, struct spray_channel, busy_node)->due_ns);
    if (due_ns <= clock_ns() || (port->verbs && !verbs_port_arm(port->verbs)))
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
    udp_confine(&port->udp, &port->backend->interfaces);
    struct port_card card = {.token = port->token, .network = port->backend->network};
    for (size_t i = 0; i < port->udp.listener_count; i++) {
        if (port->udp.listeners[i].watch.fd >= 0)
            card.addresses[card.count++] = port->udp.listeners[i].address;
    }
    port->address.length = 0;
    write_u32(&port->address, SPRAY_VERSION);
    write_u32(&port->address, port->backend->wire);
    card_write(&port->address, &card);
    return (struct kvf_bytes){port->address.data, port->address.length};
}

static struct interfaces *interfaces_of(void *backend)
{
    return &((struct spray_backend *)backend)->interfaces;
}

const struct interface_ops spray_interface_ops = {interfaces_of, confine_port};

static kvf_status open_parts(struct spray_port *port)
{
    static const struct udp_events events = {port_take_packet, count_drop, port_take_refusal};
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
        status = random_id(&port->origin);
    if (status)
        return status;
    port->udp = (struct udp){
        .host = port->host, .events = &events, .owner = port, .mtu = backend->settings.mtu};
    status = udp_open(&port->udp, &backend->interfaces, backend->settings.paths,
                      backend->settings.traffic_class);
    if (!status && backend->cards)
        status = verbs_port_open(port, &port->verbs);
    if (status)
        return status;
    confine_port(port);
    return port->address.failed ? FAIL_NO_MEMORY("a port's address") : KVF_OK;
}

kvf_status spray_port_open(void *backend, kvf_port *host, void **state_out,
                           struct kvf_bytes *address_out)
{
    struct spray_port *port = calloc(1, sizeof *port);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    port->backend = backend;
    port->host = host;
    port->timer = (struct kvf_watch){.handle = timer_expired, .fd = -1};
    port->timer_ns = port->housekeeping_ns = NEVER;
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

/* Nothing is received during this call, and the listeners go before what a packet would reach. */
void spray_port_close(void *state)
{
    struct spray_port *port = state;
    LIST_FOR_EACH (node, &port->channels) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        channel_send_close(channel, KVF_ERR_DISCONNECTED, "");
        channel_free(channel);
    }
    udp_close(&port->udp);
    verbs_port_close(port->verbs);
    spray_host_close(port->engine);
    kvf_port_watch(port->host, &port->timer, 0);
    close_fd(&port->timer.fd);
    free(port->ids.entries);
    free(port->address.data);
    free(port);
}
