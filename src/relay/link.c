/* A link's life: opening, falling back to another carrier, breaking and closing. */
#include "relay/gpu.h"

#include "sys/clock.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPLAINING_NS (5 * SECOND)

static kvf_link *link_new(struct relay *relay, bool inbound)
{
    kvf_link *link = calloc(1, sizeof *link);
    if (!link)
        return NULL;
    link->relay = relay;
    link->inbound = inbound;
    link->direct_threshold = UINT64_MAX;
    list_init(&link->active_node);
    for (size_t i = 0; i < QUEUES; i++)
        list_init(&link->batches[i]);
    list_append(&relay->links, &link->node);
    relay->tick_wanted = true;
    return link;
}

static void link_free(kvf_link *link)
{
    list_remove(&link->node);
    list_remove(&link->active_node);
    free(link);
}

void link_activate(kvf_link *link)
{
    if (!list_is_linked(&link->active_node))
        list_append(&link->relay->active_links, &link->active_node);
    link->relay->tick_wanted |= !link->inbound;
}

bool link_is_ready(const kvf_link *link)
{
    return link->state == LINK_READY;
}

void link_set_reader_distant(kvf_link *link, bool distant)
{
    link->reader_is_distant = distant;
}

void link_set_direct_stoppable(kvf_link *link)
{
    link->direct_is_stoppable = true;
}

bool link_is_waiting(const kvf_link *link)
{
    return link->state != LINK_READY || (!link->inbound && !initiator_is_idle(link));
}

const char *link_peer_name(const kvf_link *link)
{
    return link->inbound ? link->in.name : link->out.peer->name;
}

uint64_t link_peer_instance(const kvf_link *link)
{
    return link->out.peer->instance;
}

static void connect_by(kvf_link *link, struct way way)
{
    link->port = way.port;
    link->state = LINK_CONNECTING;
    link->reader_is_distant = false;
    link->failure = KVF_OK;
    link->relay->tick_wanted = true; /* for the handshake's timeout */
    way.port->link_count++;
    kvf_status status =
        way.port->carrier.connect(way.port->state, way.address, link, &link->channel);
    if (status)
        kvf_link_break(link, status, "%s", kvf_last_error());
}

static void disconnect(kvf_link *link, bool abandon)
{
    if (link->channel)
        link->port->carrier.disconnect(link->channel, abandon);
    link->channel = NULL;
}

static void leave_port(kvf_link *link)
{
    disconnect(link, false);
    if (link->port)
        link->port->link_count--;
}

kvf_link *link_new_outbound(struct relay *relay, struct relay_peer *peer,
                            const struct itinerary *itinerary, kvf_link **slot)
{
    kvf_link *link = link_new(relay, false);
    if (!link)
        return NULL;

    struct initiator *out = &link->out;
    struct list *lists[] = {&out->jobs,      &out->notes,       &out->short_jobs,
                            &out->bulk_jobs, &out->direct_jobs, &out->direct_done,
                            &out->copy_jobs, &out->fence.node};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    for (unsigned i = 0; i < KVF_MAX_WINDOW; i++)
        out->free_flights[i] = (uint8_t)i;
    relay_peer_hold(peer);
    out->peer = peer;
    out->slot = slot;
    out->itinerary = *itinerary;
    link->is_first_lane = itinerary->is_first_lane;
    link->follows_another = itinerary->is_first_lane;
    if (slot)
        *slot = link;
    return link;
}

void link_connect(kvf_link *link)
{
    struct initiator *out = &link->out;
    const struct itinerary *itinerary = &out->itinerary;
    leave_port(link);
    out->may_fall_back = itinerary->fallback.port;
    out->fell_back = out->owes_alive = false;
    out->generation = 0;
    out->retry.connect_ns = clock_ns();
    out->reason[0] = '\0';
    if (itinerary->why_not_shared)
        snprintf(out->reason, sizeof out->reason, "%s; ", itinerary->why_not_shared);
    if (itinerary->first.port) {
        connect_by(link, itinerary->first);
    } else {
        snprintf(out->reason, sizeof out->reason, "the peer is this agent");
        link->state = LINK_READY;
    }
}

kvf_status link_open(struct relay *relay, struct relay_peer *peer,
                     const struct itinerary *itinerary, kvf_link **slot)
{
    kvf_link *link = link_new_outbound(relay, peer, itinerary, slot);
    if (!link)
        return FAIL_NO_MEMORY("a connection");
    link_connect(link);
    return KVF_OK;
}

kvf_status kvf_port_accept(kvf_port *port, void *channel, kvf_link **link_out)
{
    kvf_link *link = link_new(port->relay, true);
    if (!link)
        return FAIL_NO_MEMORY("a connection");
    link->state = LINK_CONNECTING;
    list_init(&link->in.waiting);
    list_init(&link->in.held_notes);
    for (size_t i = 0; i < LEASE_STATES; i++)
        list_init(&link->in.leases[i]);
    link->port = port;
    link->channel = channel;
    port->link_count++;
    link_arrive(link);
    *link_out = link;
    return KVF_OK;
}

kvf_status kvf_port_watch(kvf_port *port, struct kvf_watch *watch, uint32_t epoll_events)
{
    return poller_watch(&port->relay->poller, watch, epoll_events);
}

void kvf_port_request_tick(kvf_port *port)
{
    port->tick_wanted = true;
    port->relay->tick_wanted = true;
}

void kvf_link_ready(kvf_link *link, const struct kvf_channel_traits *traits)
{
    if (link->state != LINK_CONNECTING)
        return;
    link->payload_bytes =
        (uint32_t)min_u64(max_u64(traits->payload_bytes, KVF_MIN_PAYLOAD), KVF_MAX_PAYLOAD);
    link->window = (uint32_t)min_u64(max_u64(traits->window, 1), KVF_MAX_WINDOW);
    const struct kvf_carrier_ops *carrier = &link->port->carrier;
    bool direct = traits->direct_threshold && carrier->direct_post && carrier->direct_flush;
    link->direct_threshold = direct ? traits->direct_threshold : UINT64_MAX;
    link->direct_gpu_only = traits->direct_gpu_only;
    if (traits->size > offsetof(struct kvf_channel_traits, direct_mapped_types))
        link->direct_mapped_types = traits->direct_mapped_types;
    link->state = LINK_GREETING;
    if (!link->inbound) {
        size_t used = strlen(link->out.reason);
        snprintf(link->out.reason + used, sizeof link->out.reason - used, "%s%s",
                 traits->description, link->port->remark ? link->port->remark : "");
        link_activate(link);
    }
}

void kvf_link_break(kvf_link *link, kvf_status status, const char *format, ...)
{
    link->other_side_is_gone |= status == KVF_ERR_DISCONNECTED || status == KVF_ERR_CLOSED;
    if (link->state == LINK_BROKEN)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(link->error, sizeof link->error, format, arguments);
    va_end(arguments);
    link->failure = status;
    link->state = LINK_BROKEN;
    link_activate(link);
}

void link_malformed(kvf_link *link, const char *what)
{
    kvf_link_break(link, KVF_ERR_MISMATCH, "the other side broke the relay's protocol: %s", what);
}

void kvf_link_receive(kvf_link *link, const void *frame, size_t length)
{
    if (link->state == LINK_BROKEN)
        leases_receive_while_broken(link, frame, length);
    struct reader reader = {.data = frame, .left = length};
    while (reader.left && link->state != LINK_BROKEN) {
        const uint8_t *encoded = read_raw(&reader, HEADER_BYTES);
        if (!encoded || link->state == LINK_CONNECTING) {
            link_malformed(link, "a message is cut short or comes too early");
            return;
        }
        struct header header = header_load((const char *)encoded);
        if (link->inbound)
            target_receive(link, &header, &reader);
        else
            initiator_receive(link, &header, &reader);
    }
}

bool link_send_message(kvf_link *link, const struct header *header, const void *body,
                       size_t body_length)
{
    char *frame = link_frame_begin(link, HEADER_BYTES + body_length, true);
    if (!frame)
        return false;
    header_store(frame, header);
    if (body_length)
        memcpy(frame + HEADER_BYTES, body, body_length);
    link_frame_send(link, HEADER_BYTES + body_length);
    return true;
}

void link_retire(kvf_link *link, kvf_status status, const char *reason)
{
    if (link->out.slot)
        *link->out.slot = NULL;
    link->out.slot = NULL;
    link->out.retired = true;
    link_fail_jobs(link, status, reason);
    link_activate(link);
}

static bool fall_back(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (out->welcomed || !out->may_fall_back || link->failure == KVF_ERR_STALLED ||
        link->failure == KVF_ERR_CLOSED || link->relay->is_closing)
        return false;

    snprintf(out->reason, sizeof out->reason, "shared memory failed (%.70s); ", link->error);
    out->may_fall_back = false;
    out->fell_back = true;
    leave_port(link);
    connect_by(link, out->itinerary.fallback);
    return true;
}

/* False while hardware has not let go of a job. */
static bool drain_and_disconnect(kvf_link *link)
{
    struct initiator *out = &link->out;
    staging_progress(link);
    /* Leases first, since the target takes the connection's end as proof of their end. */
    if (link_has_batches(link) || !loans_close(link))
        return false;
    disconnect(link, link->failure == KVF_ERR_STALLED || out->batches_out);
    direct_reap(link);
    return !out->batches_out;
}

/* Returns whether the link is gone. */
static bool close_outbound(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (!link->closing) {
        link->closing = true;
        if (out->dismissed)
            link_fail_jobs(link, link->failure, link->error);
        else
            link_hand_over(link, link->failure, link->error);
    }
    if (!drain_and_disconnect(link))
        return false;
    free(out->direct);
    relay_peer_drop(out->peer);
    return true;
}

/* Where the fault is not in its frames, the initiator gets time to read why, and to close first. */
static bool is_explaining(kvf_link *link)
{
    bool is_owed = link->in.is_owed_reason || link->failure == KVF_ERR_BACKEND ||
                   link->failure == KVF_ERR_NO_MEMORY;
    if (!is_owed || link->other_side_is_gone ||
        clock_ns() - link->closing_since_ns >= EXPLAINING_NS)
        return false;
    link->relay->tick_wanted = true;
    return true;
}

/* Likewise. It also stays while the initiator may have our memory mapped, or put into it. */
static bool close_inbound(kvf_link *link)
{
    if (!link->closing) {
        link->closing = true;
        link->closing_since_ns = clock_ns();
        bool ordinary = link->failure == KVF_ERR_DISCONNECTED || link->failure == KVF_ERR_CLOSED;
        bool is_stray = !link->in.name[0] &&
                        (link->failure == KVF_ERR_STALLED || link->failure == KVF_ERR_LIMIT);
        kvf_log(ordinary || is_stray ? KVF_LOG_DEBUG : KVF_LOG_WARN,
                "dropped the connection from '%s': %s", link->in.name, link->error);
    }
    link->said_goodbye = link->said_goodbye || target_say_goodbye(link);
    staging_progress(link);
    if (is_explaining(link) || link_has_batches(link) || leases_outlast_connection(link) ||
        (link_is_within_reach(link) && !link->other_side_is_gone))
        return false;
    target_close(link);
    disconnect(link, link->in.is_admitted && link->failure == KVF_ERR_STALLED);
    return true;
}

static bool close_broken(kvf_link *link)
{
    if (!link->inbound && fall_back(link))
        return true;
    if (!(link->inbound ? close_inbound(link) : close_outbound(link)))
        return false;
    leave_port(link);
    link_free(link);
    return true;
}

bool link_progress(kvf_link *link)
{
    if (link->state == LINK_BROKEN)
        return close_broken(link);
    bool worked = link_has_batches(link) && staging_progress(link);
    if (link->state != LINK_BROKEN)
        worked |= link->inbound ? target_progress(link) : initiator_progress(link);
    if (link->state == LINK_BROKEN)
        return true;
    if (!link_has_batches(link) && (link->inbound ? target_is_idle(link) : initiator_is_idle(link)))
        list_remove(&link->active_node);
    return worked;
}

bool relay_progress(struct relay *relay)
{
    bool worked = false;
    LIST_FOR_EACH (node, &relay->active_links)
        worked |= link_progress(CONTAINER_OF(node, kvf_link, active_node));
    return worked;
}

bool relay_is_lingering(const struct relay *relay)
{
    LIST_FOR_EACH (node, &relay->links) {
        const kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (link->inbound
                ? link_has_lent(link)
                : link->out.retired && (link->out.welcomed || outbox_oldest_ns(link) != NEVER))
            return true;
    }
    return false;
}

void relay_break_all(struct relay *relay)
{
    relay->is_closing = true;
    LIST_FOR_EACH (node, &relay->links)
        kvf_link_break(CONTAINER_OF(node, kvf_link, node), KVF_ERR_CLOSED, "the agent was closed");
}
