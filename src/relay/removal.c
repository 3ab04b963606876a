/* Fencing what a peer has in flight to us as we remove it, without harm to one that is alive.
 *
 * Each of its links gets a new generation, and WRITE frames of an older one are rejected. Only a
 * live initiator learns the new one, and sends them again. Hardware knows no generations, so there
 * the initiator must answer a PROBE, or lose its connection. */
#include "relay/link.h"

/* ---- The target ---- */

bool relay_fence_initiator(struct relay *relay, const char *name)
{
    bool any = false;
    LIST_FOR_EACH (node, &relay->links) {
        kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (!link_is_from(link, name) || !link->in.is_admitted)
            continue;
        link->in.generation++;
        link_activate(link);
        any = true;
    }
    return any;
}

bool probe_send(kvf_link *link)
{
    struct target *in = &link->in;
    if (in->probed_generation == in->generation || in->reply_count)
        return false;
    in->probed_generation = in->generation;
    target_reply(link, (struct header){.kind = MESSAGE_PROBE, .value = in->generation});
    return true;
}

static bool gpu_may_write(const kvf_link *link)
{
    return link_has_lent(link) || link->batch_counts[QUEUE_STAGE_IN];
}

static bool may_be_dead(const kvf_link *link, const char *name)
{
    return link_is_from(link, name) && (link_has_hardware(link) || gpu_may_write(link)) &&
           link->in.alive_generation != link->in.generation;
}

bool relay_awaits_initiator(struct relay *relay, const char *name)
{
    LIST_FOR_EACH (node, &relay->links) {
        if (may_be_dead(CONTAINER_OF(node, kvf_link, node), name))
            return true;
    }
    return false;
}

bool relay_abandon_initiator(struct relay *relay, const char *name)
{
    bool may_still_write = false;
    LIST_FOR_EACH (node, &relay->links) {
        kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (!may_be_dead(link, name))
            continue;
        if (gpu_may_write(link)) {
            may_still_write = true;
            continue;
        }
        kvf_port *port = link->port;
        kvf_link_break(link, KVF_ERR_STALLED, "it was removed, and does not answer");
        link->failure = KVF_ERR_STALLED; /* even if it broke before, so that it is abandoned */
        link->other_side_is_gone = true;
        link_progress(link);
        /* UCX destroys its queue pairs only there. */
        if (port->carrier.port_progress)
            port->carrier.port_progress(port->state);
    }
    return may_still_write;
}

/* ---- The initiator ---- */

void probe_take(kvf_link *link, const struct header *probe)
{
    link->out.generation = max_u64(link->out.generation, probe->value);
    link->out.owes_alive = true;
}

bool probe_answer(kvf_link *link)
{
    struct initiator *out = &link->out;
    struct header alive = {.kind = MESSAGE_ALIVE, .value = out->generation};
    if (!out->owes_alive || !link_send_message(link, &alive, NULL, 0))
        return false;
    out->owes_alive = false;
    return true;
}
