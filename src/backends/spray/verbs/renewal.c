/* Replaces a queue pair that has failed, or that must be fenced. Each side destroys its old one
 * before it names the new, so hearing the peer's name proves that nothing can land by the old.
 *
 * RENEW  u32 path, u32 generation, u32 our pair's number or 0, u32 whether this is the answer.
 *        It is repeated until it is answered. Two sides that begin at once pick the same
 * generation. */
#include "backends/spray/verbs/hardware.h"

#define FIRST_RETRY_NS (2 * SECOND)
#define MOST_DOUBLINGS 5
#define STUCK_NS (2 * SECOND)
#define RENEWALS_PER_TURN 8

static void set_state(struct pair *pair, enum pair_state state)
{
    struct verbs_channel *verbs = pair->channel->verbs;
    verbs->troubled += (unsigned)(state != PAIR_CONNECTED) - (pair->state != PAIR_CONNECTED);
    pair->state = state;
}

static struct card_outage *outage_of(const struct pair *pair)
{
    struct verbs_channel *verbs = pair->channel->verbs;
    unsigned ours = pair->path % pair->channel->port->verbs->count;
    return &verbs->outages[ours][pair->path % verbs->peer_card_count];
}

/* Connecting to a neighbour that is gone can block for a second, so two cards that have failed at
 * it are tried ever more rarely. */
bool pair_try_to_connect(struct pair *pair, uint32_t peer_number)
{
    struct card_outage *outage = outage_of(pair);
    bool may_try = clock_ns() >= outage->retry_ns;
    if (may_try && pair_connect(pair, peer_number) == KVF_OK) {
        outage->failures = 0;
        set_state(pair, PAIR_CONNECTED);
        return true;
    }
    if (may_try)
        outage->retry_ns =
            clock_ns() + (FIRST_RETRY_NS << min_u64(outage->failures++, MOST_DOUBLINGS));
    spray_path_set_open(pair->channel->connection, pair->path, false);
    set_state(pair, PAIR_ABSENT);
    return false;
}

void pair_doom(struct pair *pair)
{
    if (pair->state != PAIR_CONNECTED)
        return;
    set_state(pair, PAIR_DOOMED);
    pair->channel->verbs->has_doomed = true;
    channel_wake(pair->channel);
}

void verbs_fence(void *owner, unsigned path)
{
    pair_doom(&((struct spray_channel *)owner)->verbs->pairs[path]);
}

static void send_renew(const struct pair *pair, bool is_answer)
{
    uint8_t body[16];
    store_u32(body, pair->path);
    store_u32(body + 4, pair->generation);
    store_u32(body + 8, pair->qp ? pair->qp->qp_num : 0);
    store_u32(body + 12, is_answer);
    send_signal(pair->channel, PACKET_RENEW, body, sizeof body);
}

static void replace(struct pair *pair, uint32_t generation)
{
    spray_path_set_open(pair->channel->connection, pair->path, false);
    pair_replace(pair);
    pair->generation = generation;
    set_state(pair, PAIR_RENEWING);
}

static void begin_renewal(struct pair *pair)
{
    replace(pair, pair->generation + 1);
    send_renew(pair, false);
}

void renew_doomed_pairs(struct spray_channel *channel)
{
    struct verbs_channel *verbs = channel->verbs;
    while (verbs->has_doomed) {
        verbs->has_doomed = false;
        for (unsigned path = 0; path < channel->paths; path++) {
            if (verbs->pairs[path].state == PAIR_DOOMED)
                begin_renewal(&verbs->pairs[path]);
        }
    }
}

static enum drop_reason take_renew(struct spray_channel *channel, struct reader *body)
{
    uint32_t path = read_u32(body);
    uint32_t generation = read_u32(body);
    uint32_t number = read_u32(body);
    bool is_answer = read_u32(body);
    if (body->failed || path >= channel->paths)
        return DROP_DAMAGED;
    struct pair *pair = &channel->verbs->pairs[path];
    if (generation < pair->generation)
        return DROP_STALE;
    if (generation > pair->generation)
        replace(pair, generation);
    if (pair->state == PAIR_RENEWING) {
        spray_path_fenced(channel->connection, path);
        if (pair_try_to_connect(pair, number))
            spray_path_set_open(channel->connection, path, true);
    }
    if (!is_answer)
        send_renew(pair, true);
    return DROP_NONE;
}

enum drop_reason verbs_take_signal(struct spray_channel *channel, uint8_t kind, struct reader *body)
{
    if (kind == PACKET_RENEW)
        return take_renew(channel, body);
    if (kind == PACKET_CHECK_KEYS)
        transfers_take_key_check(channel, body);
    else if (kind == PACKET_DEAD_KEY)
        transfers_take_dead_key(channel, read_u64(body));
    else
        return DROP_DAMAGED;
    return DROP_NONE;
}

/* A card that has lost its link need not ever complete a send, and a request may wait for that. */
static bool is_stuck(const struct pair *pair, uint64_t now_ns)
{
    return !list_is_empty(&pair->sends) &&
           now_ns > CONTAINER_OF(pair->sends.next, struct send_slot, node)->posted_ns + STUCK_NS;
}

void verbs_keep_house(struct spray_channel *channel, uint64_t now_ns)
{
    struct verbs_channel *verbs = channel->verbs;
    transfers_check_keys(channel);
    unsigned repeated = 0;
    for (unsigned i = 0; (verbs->troubled || verbs->sends_out) && i < channel->paths; i++) {
        struct pair *pair = &verbs->pairs[i];
        if (is_stuck(pair, now_ns)) {
            pair_doom(pair);
        } else if (pair->state == PAIR_RENEWING && repeated++ < RENEWALS_PER_TURN) {
            send_renew(pair, false);
        } else if (pair->state == PAIR_ABSENT && now_ns >= outage_of(pair)->retry_ns &&
                   repeated++ < RENEWALS_PER_TURN) {
            begin_renewal(pair);
        }
    }
}

bool verbs_awaits_peer(const struct spray_channel *channel)
{
    const struct verbs_channel *verbs = channel->verbs;
    return !list_is_empty(&verbs->reads) || verbs_is_writing(channel);
}
