/* The target's count of the notifications that each link has delivered. It outlives the link, so
 * that the initiator can send the others again and repeat none. See outbox.c for the initiator. */
#include "relay/link.h"

#include "sys/clock.h"
#include "sys/identity.h"

/* Notifications that follow each other more closely share a report. */
#define REPORT_INTERVAL_NS MILLISECOND

static uint64_t name_hash(const char *name)
{
    return checksum(name, strlen(name));
}

struct header tally_header(const struct tally *tally)
{
    return (struct header){.kind = MESSAGE_TALLY,
                           .flags = tally->is_final ? FLAG_FINAL : 0,
                           .tag = tally->ticket,
                           .value = tally->count};
}

kvf_status tally_begin(kvf_link *link)
{
    struct target *in = &link->in;
    in->tally = (struct tally){.name_hash = name_hash(in->name)};
    return random_id(&in->tally.ticket);
}

void tally_count(kvf_link *link)
{
    link->in.tally.count++;
    if (link->relay->now_ns - link->in.reported_ns >= REPORT_INTERVAL_NS)
        tally_report(link);
    else
        link->relay->tick_wanted = true;
}

void tally_report(kvf_link *link)
{
    struct target *in = &link->in;
    if (in->reported_count == in->tally.count)
        return;
    if (in->reply_count >= MESSAGES_PER_FRAME) {
        link->relay->tick_wanted = true;
        return;
    }
    in->reported_ns = link->relay->now_ns;
    in->reported_count = in->tally.count;
    target_reply(link, tally_header(&in->tally));
}

void tally_keep(kvf_link *link)
{
    struct relay *relay = link->relay;
    if (link->in.tally.ticket)
        relay->past_tallies[relay->past_tally_count++ % KEPT_TALLIES] = link->in.tally;
}

static size_t kept_count(const struct relay *relay)
{
    return min_u64(relay->past_tally_count, KEPT_TALLIES);
}

void tallies_finalise(struct relay *relay, const char *name)
{
    uint64_t hash = name_hash(name);
    for (size_t i = 0; i < kept_count(relay); i++)
        relay->past_tallies[i].is_final |= relay->past_tallies[i].name_hash == hash;
}

/* The earlier link may not know that it has broken. It delivers no more, so that its count holds.
 */
static struct tally close_tally(struct relay *relay, uint64_t ticket)
{
    LIST_FOR_EACH (node, &relay->links) {
        kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (link->inbound && link->in.tally.ticket == ticket) {
            link_supersede(link);
            return link->in.tally;
        }
    }
    for (size_t i = 0; i < kept_count(relay); i++) {
        if (relay->past_tallies[i].ticket == ticket)
            return relay->past_tallies[i];
    }
    return (struct tally){.ticket = ticket, .is_final = true};
}

void tally_take_request(kvf_link *link, const struct header *resume)
{
    if (link->in.has_resumed || !resume->tag || resume->tag == link->in.tally.ticket) {
        link_malformed(link, "a request to resume notifications is out of turn");
        return;
    }
    link->in.has_resumed = true;
    struct tally earlier = close_tally(link->relay, resume->tag);
    target_reply(link, tally_header(&earlier));
}
