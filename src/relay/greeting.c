/* Both sides of a link's greeting.
 *
 * HELLO names the target's instance, which only its metadata tells. A target with a secret sends
 * CHALLENGE before WELCOME. The initiator proves itself first, so that a stranger gets nothing
 * to test guesses against. */
#include "relay/link.h"

static struct header header_with_token(enum message_kind kind, const struct token *token)
{
    return (struct header){.kind = kind,
                           .tag = load_u64(token->bytes),
                           .epoch = load_u64(token->bytes + 8),
                           .value = load_u64(token->bytes + 16)};
}

static struct token token_of(const struct header *header)
{
    struct token token;
    store_u64(token.bytes, header->tag);
    store_u64(token.bytes + 8, header->epoch);
    store_u64(token.bytes + 16, header->value);
    return token;
}

/* Binds a proof to both agents. `subject` holds the claim's bytes. */
struct link_claim {
    struct claim claim;
    char subject[2 * sizeof(uint64_t) + KVF_MAX_NAME_BYTES];
};

static const struct claim *claim_of(const kvf_link *link, bool by_target, struct link_claim *room)
{
    const struct relay_agent *agent = link->relay->agent;
    const char *name = link->inbound ? link->in.name : agent->name;
    store_u64(room->subject, link->inbound ? agent->instance : link->out.peer->instance);
    store_u64(room->subject + 8, link->inbound ? link->in.hello.tag : agent->alias);
    char *end = room->subject + 16;
    keep_bytes(&end, (struct kvf_bytes){name, strlen(name)});
    room->claim = (struct claim){by_target ? "kvferry target" : "kvferry initiator",
                                 link->challenge,
                                 link->response,
                                 {room->subject, (size_t)(end - room->subject)}};
    return &room->claim;
}

static kvf_status prove(const kvf_link *link, struct token *proof_out)
{
    struct link_claim room;
    return secret_prove(link->relay->agent->secret, claim_of(link, link->inbound, &room),
                        proof_out);
}

static kvf_status verify(const kvf_link *link, struct token proof)
{
    struct link_claim room;
    return secret_verify(link->relay->agent->secret, claim_of(link, !link->inbound, &room), &proof);
}

static kvf_status fail_version(const char *whose, unsigned version)
{
    return KVF_FAIL(KVF_ERR_MISMATCH,
                    "%s relay version %u is too %s for version %d; run one release of kvferry on "
                    "both sides",
                    whose, version, version < RELAY_VERSION ? "old" : "new", RELAY_VERSION);
}

/* ---- The initiator ---- */

static bool send_hello(kvf_link *link)
{
    const struct relay_agent *agent = link->relay->agent;
    /* The target would take a later link, to the peer as it was added again, for our predecessor.
     */
    bool is_first_lane = link->is_first_lane && !(link->out.retired && outbox_is_resuming(link));
    struct header hello = {.kind = MESSAGE_HELLO,
                           .flags = (is_first_lane ? FLAG_FIRST_LANE : 0) |
                                    (link->direct_threshold != UINT64_MAX ? FLAG_HARDWARE : 0),
                           .code = RELAY_VERSION,
                           .count = link->payload_bytes,
                           .tag = agent->alias,
                           .epoch = atomic_load(&link->out.peer->epoch),
                           .value = link->out.peer->instance};
    if (!link_send_message(link, &hello, agent->name, strlen(agent->name)))
        return false;
    link->out.fence.announced_epoch = hello.epoch;
    link->out.has_proved = false;
    return true;
}

static bool send_proof(kvf_link *link)
{
    struct token proof;
    kvf_status status = nonce_draw(&link->response);
    if (!status)
        status = prove(link, &proof);
    if (status) {
        kvf_link_break(link, status, "%s", kvf_last_error());
        return true;
    }
    struct header header = header_with_token(MESSAGE_PROOF, &proof);
    link->out.has_proved = link_send_message(link, &header, &link->response, sizeof link->response);
    return link->out.has_proved;
}

bool greeting_progress(kvf_link *link)
{
    if (!link_owes_greeting(link) ||
        !(link->state == LINK_GREETING ? send_hello(link) : send_proof(link)))
        return false;
    if (link->state != LINK_BROKEN)
        link->state = LINK_GREETED;
    return true;
}

void greeting_mark_answered(kvf_link *link)
{
    LIST_FOR_EACH (node, &link->out.jobs)
        CONTAINER_OF(node, struct job, node)->was_answered = true;
}

static kvf_status take_challenge(kvf_link *link, const struct header *challenge)
{
    greeting_mark_answered(link);
    if (!link->relay->agent->secret)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer has a KVFERRY_SECRET, and this agent has none");
    link->challenge = token_of(challenge);
    link->state = LINK_CHALLENGED;
    return KVF_OK;
}

static kvf_status check_welcome(const kvf_link *link, const struct header *welcome)
{
    if (welcome->code != RELAY_VERSION)
        return fail_version("the peer's", welcome->code);
    if (welcome->count < KVF_MIN_PAYLOAD || welcome->count > link->payload_bytes)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's frame size is not one that we offered");
    if (!link->relay->agent->secret)
        return KVF_OK;
    if (link->out.has_proved)
        return verify(link, token_of(welcome));
    return KVF_FAIL(KVF_ERR_MISMATCH, "this agent has a KVFERRY_SECRET, and the peer has none");
}

static kvf_status take_welcome(kvf_link *link, const struct header *welcome)
{
    kvf_status status = check_welcome(link, welcome);
    if (!status && link->direct_threshold != UINT64_MAX)
        status = direct_open(link);
    if (status)
        return status;
    link->payload_bytes = welcome->count;
    link->out.allowance.bytes = welcome->flags & FLAG_ALLOWANCE ? NOTE_ALLOWANCE : 0;
    initiator_begin(link);
    return KVF_OK;
}

void greeting_take_answer(kvf_link *link, const struct header *answer)
{
    kvf_status status;
    if (answer->kind == MESSAGE_WELCOME)
        status = take_welcome(link, answer);
    else if (answer->kind == MESSAGE_CHALLENGE && !link->out.has_proved)
        status = take_challenge(link, answer);
    else
        status = KVF_FAIL(KVF_ERR_MISMATCH, "the peer's first message is no greeting");
    if (status)
        kvf_link_break(link, status, "%s", kvf_last_error());
}

/* ---- The target ---- */

static kvf_status welcome(kvf_link *link)
{
    struct token proof = {{0}};
    kvf_status status = link->relay->agent->secret ? prove(link, &proof) : KVF_OK;
    if (!status)
        status = link_admit(link);
    if (status)
        return status;
    link->payload_bytes = (uint32_t)min_u64(link->payload_bytes, link->in.hello.count);
    struct header answer = header_with_token(MESSAGE_WELCOME, &proof);
    answer.code = RELAY_VERSION;
    answer.count = link->payload_bytes;
    return target_begin(link, answer);
}

static kvf_status challenge(kvf_link *link)
{
    kvf_status status = nonce_draw(&link->challenge);
    if (status)
        return status;
    link->state = LINK_CHALLENGED;
    target_reply(link, header_with_token(MESSAGE_CHALLENGE, &link->challenge));
    return KVF_OK;
}

static kvf_status take_hello(kvf_link *link, const struct header *hello, struct reader *body)
{
    const struct relay_agent *agent = link->relay->agent;
    size_t name_length = body->left;
    if (hello->kind != MESSAGE_HELLO || !name_length || name_length > KVF_MAX_NAME_BYTES ||
        hello->count < KVF_MIN_PAYLOAD)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the initiator's first message is no greeting");
    memcpy(link->in.name, read_raw(body, name_length), name_length);
    if (hello->code != RELAY_VERSION)
        return fail_version("the initiator's", hello->code);
    if (hello->value != agent->instance)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "this is not the agent that the metadata names");
    link->in.hello = *hello;
    link->is_first_lane = hello->flags & FLAG_FIRST_LANE;
    return agent->secret ? challenge(link) : welcome(link);
}

static kvf_status take_proof(kvf_link *link, const struct header *proof, struct reader *body)
{
    if (proof->kind != MESSAGE_PROOF || body->left != sizeof link->response)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the initiator gave no proof of KVFERRY_SECRET");
    memcpy(&link->response, read_raw(body, body->left), sizeof link->response);
    kvf_status status = verify(link, token_of(proof));
    return status ? status : welcome(link);
}

void greeting_take_request(kvf_link *link, const struct header *request, struct reader *body)
{
    kvf_status status = link->state == LINK_CHALLENGED ? take_proof(link, request, body)
                                                       : take_hello(link, request, body);
    if (!status)
        return;
    link->in.is_owed_reason = link->in.name[0] != '\0';
    kvf_link_break(link, status, "%s", kvf_last_error());
}
